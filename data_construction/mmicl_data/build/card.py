"""The data card: sources, licences, counts, and every dropped row with its reason."""

from itertools import islice

import yaml

from mmicl.outputs.owning import OutputFolder
from mmicl.outputs.pages import markdown_text
from mmicl.shards.format import MANIFEST, SPLITS, Manifest
from mmicl_data.build.drops import Drops
from mmicl_data.build.summary import Report

CARD = "README.md"
DROPPED = "dropped.jsonl"
ROWS_IN_CARD = 1000


def remarks(manifest: Manifest) -> list[str]:
    """How the data was divided, where a user could be surprised."""
    lines = []
    if "train" not in manifest.episodes:
        lines.append("No training episodes: all rows are held out. as_split=train trains on them.")
    counts = ", ".join(f"{len(names)} {split}" for split, names in manifest.classes.items())
    held_out = {n for split, names in manifest.classes.items() if split != "train" for n in names}
    if seen := held_out.intersection(manifest.classes.get("train", ())):
        lines.append(
            f"Classes: {counts}. Of the held-out ones, {len(seen)} are trained on too, with other "
            "images. class_split.always=true holds out whole classes."
        )
    elif len(manifest.classes) > 1:
        lines.append(f"Classes: {counts}. class_split divides them, and {MANIFEST} lists them.")
    return lines


def _table(header: list[str], rows: list[list[object]]) -> list[str]:
    def line(cells: list[object] | list[str]) -> str:
        return f"| {' | '.join(map(markdown_text, cells))} |"

    return [line(header), "|---" * len(header) + "|", *map(line, rows), ""]


def write_card(
    folder: OutputFolder, manifest: Manifest, drops: Drops, reports: dict[str, Report]
) -> None:
    with folder.publishing(DROPPED) as stream:
        stream.writelines(record + b"\n" for record in drops.spool)
    sources = [
        [
            name,
            s["kind"],
            s["licence"],
            s["rows"],
            *(s["episodes"][split] for split in SPLITS),
            sum(s["dropped"].values()),
        ]
        for name, s in manifest.sources.items()
    ]
    lines = [
        "# Data card",
        "",
        f"In-context episodes in webdataset shards, built with mmicl (format {manifest.version}): "
        f"{manifest.pictures:,} distinct images, {manifest.size / 1e6:,.1f} MB.",
        "Labels are the work of each source's authors, and each source keeps its own terms: check "
        "them with the publisher before you pass this on. The built-in instruction templates and "
        "made-up labels are model-written.",
        "",
        *(f"{remark}\n" for remark in remarks(manifest)),
        *(
            f"Warning for '{markdown_text(name)}': {markdown_text(warning)}\n"
            for name, report in reports.items()
            for warning in report.warnings
        ),
        "## Sources",
        "",
        *_table(
            ["Source", "Layout", "Licence", "Rows", *(f"{s} episodes" for s in SPLITS), "Dropped"],
            sources,
        ),
        "## Settings",
        "",
        *(
            f"    {line}"
            for line in yaml.safe_dump(manifest.settings, sort_keys=False).splitlines()
        ),
        "",
        "## Dropped rows",
        "",
    ]
    if len(drops.spool):
        causes = [
            [name, *item] for name, s in manifest.sources.items() for item in s["dropped"].items()
        ]
        listed: list[list[object]] = [
            [d["source"], d["row"], d["reason"]] for d in islice(drops, ROWS_IN_CARD)
        ]
        lines += _table(["Source", "Cause", "Rows"], causes)
        lines += [f"{len(listed):,} of {len(drops.spool):,} follow. `{DROPPED}` has them all.", ""]
        lines += _table(["Source", "Row", "Reason"], listed)
    else:
        lines += ["None.", ""]
    unread: list[list[object]] = [[n, part] for n, r in reports.items() for part in r.unread]
    if unread:
        lines += ["## Not read", "", *_table(["Source", "Part"], unread[:ROWS_IN_CARD])]
        if len(unread) > ROWS_IN_CARD:
            lines += [f"{len(unread) - ROWS_IN_CARD:,} more are not listed.", ""]
    folder.publish(CARD, "\n".join(lines).encode(errors="replace"))
