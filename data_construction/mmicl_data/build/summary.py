"""What a build says at its end: its sources, classes, splits, one whole episode, and warnings."""

from dataclasses import dataclass
from typing import Any

from mmicl.episodes.prompt import render
from mmicl.io.errors import shorten
from mmicl.io.ledger import listed
from mmicl.shards.reader import Dataset

CLASSES_SHOWN = 12
EPISODE_CHARACTERS = 4000


@dataclass(frozen=True)
class Report:
    """What reading one source showed."""

    unread: list[str]
    warnings: list[str]
    labels: list[str]
    """Its answers, where they could be classes but were not read as such."""


def summary(dataset: Dataset, reports: dict[str, Report], remarks: list[str]) -> str:
    manifest = dataset.manifest
    counts = {split: dataset.count(split) for split in manifest.episodes}
    dropped = ""
    if manifest.dropped:
        dropped = f" {manifest.dropped:,} rows were dropped: see dropped.jsonl."
    lines = [
        *_episode(dataset),
        *(_source(name, source) for name, source in manifest.sources.items()),
        *(
            f"{split.capitalize()} classes ({len(names):,}): {_some(names)}"
            for split, names in manifest.classes.items()
        ),
        f"{dataset.folder}: {_by_split(counts)} episodes, and {manifest.pictures:,} images."
        + dropped,
        *remarks,
    ]
    for name, report in reports.items():
        if report.labels:
            lines.append(
                f"The answers of '{name}' look like {len(report.labels):,} classes: "
                f"{_some(report.labels)}. classes=true makes N-way episodes of them."
            )
        if report.unread:
            lines.append(f"Not read in '{name}': {listed(report.unread)}.")
        lines += [f"Warning for '{name}': {warning}" for warning in report.warnings]
    return "\n".join(lines)


def _by_split(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {split}" for split, count in counts.items() if count) or "no"


def _some(names: list[str]) -> str:
    return listed([shorten(name, 40) for name in names], CLASSES_SHOWN)


def _source(name: str, source: dict[str, Any]) -> str:
    causes = "".join(f"; dropped {n:,}: {cause}" for cause, n in source["dropped"].items())
    return (
        f"Source '{name}' (kind={source['kind']}): {source['rows']:,} rows, "
        f"{_by_split(source['episodes'])} episodes{causes}"
    )


def _episode(dataset: Dataset) -> list[str]:
    """The first episode, set off by bars so that its text cannot pass for ours."""
    split = next(iter(dataset.manifest.episodes))
    prompt = render(next(iter(dataset.episodes(split))))
    text = f"{prompt.text}\n→ {prompt.target}"
    if (extra := len(text) - EPISODE_CHARACTERS) > 0:
        half = EPISODE_CHARACTERS // 2
        text = f"{text[:half]}\n[{extra:,} more characters]\n{text[-half:]}"
    return [f"The first {split} episode (图 is an image):", *(f"  | {x}" for x in text.split("\n"))]
