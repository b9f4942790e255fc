"""One build: read, check, split, plan, write. The result depends on the data and settings alone."""

import hashlib
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from mmicl.episodes.own_selector import code_digest
from mmicl.episodes.records import Episode
from mmicl.episodes.selection import Guard
from mmicl.episodes.templates import Templates, load_templates
from mmicl.io.errors import UserError, note
from mmicl.io.files import Folder, to_json
from mmicl.layouts import Layout
from mmicl.models.hub import fetch_base
from mmicl.outputs.identity import of_templates
from mmicl.outputs.owning import OutputFolder
from mmicl.shards import format as fmt
from mmicl.shards.reader import Dataset
from mmicl_data.build import card
from mmicl_data.build.alphabet import load_alphabet
from mmicl_data.build.catalog import Catalog, read_sources
from mmicl_data.build.config import DataConfig, SettledSource
from mmicl_data.build.drops import Drops
from mmicl_data.build.executors import open_executor
from mmicl_data.build.images import Findings, examine
from mmicl_data.build.leaks import make_guard, split_guard
from mmicl_data.build.planning import TRIED_QUERIES, Planner
from mmicl_data.build.screening import Screening, examine_excluded
from mmicl_data.build.storing import Store, Storing
from mmicl_data.build.summary import Report, summary

KIND = "data set"


def build(config: DataConfig, out: str | Path) -> fmt.Manifest:
    """Build a data set, or finish or repair the same one."""
    folder = OutputFolder(out)
    folder.check_owner(KIND)
    templates = load_templates(map(Path, config.templates))
    layouts = {name: source.layout for name, source in config.sources.items()}
    _check_paths(layouts)
    sources = config.settled_sources()
    selectors = _selector_versions(sources)
    alphabet = load_alphabet(config.tokenizer) if config.tokenizer else None
    with ExitStack() as stack:
        executor = stack.enter_context(
            open_executor(config.executor, _workers(config, folder), config.ray_address)
        )
        drops = Drops(layouts, skip=config.on_error == "skip")
        stack.callback(drops.spool.close)
        catalog = read_sources(layouts, templates, drops, interconnected=config.interconnected)
        stack.callback(catalog.close)
        excluded = examine_excluded(config.exclude, executor)
        findings = examine(catalog.images, executor, perceptual=excluded is not None)
        guard = make_guard(catalog, findings)
        apart = split_guard(catalog, guard, [source.own.leaks_by_row for source in sources])
        screening = Screening(catalog, findings, apart, drops)
        screening.run(sources, excluded, config.exclude_distance, alphabet)
        if config.in_context:
            screening.resolve_fixed_demonstrations(guard)
        splits = _assign_splits(config, catalog, apart, screening, drops)
        planner = Planner(sources, catalog, findings, guard, splits, screening.fixed)
        queries = {
            name: planner.queries(split, config.mix, config.episodes, config.seed)
            for split, name in enumerate(fmt.SPLITS)
        }
        planner.check(queries)
        reports = _reports(config, catalog, planner, queries)

        identity = config.settings() | _contents(catalog, findings, splits, templates) | selectors
        stack.enter_context(folder.claim(KIND, identity))
        storing = Storing(*(getattr(config, field.name) for field in fields(Storing)))
        store = Store(folder, storing, catalog, findings, executor)
        episodes, media = store.write(planner, queries, templates)
        manifest = fmt.Manifest(
            fingerprint=fmt.fingerprint_of(episodes, media),
            episodes=episodes,
            media=media,
            indexes=store.indexes,
            sources=_describe_sources(config, catalog, splits, queries, drops),
            settings=config.settings(),
            classes=_classes(config, catalog, splits),
            made_up_labels=any(
                config.in_context and e.labels for _, e in _whole(config, catalog, splits)
            )
            or any(s.own.labels == "made_up" and s.own.is_n_way and any(s.shots) for s in sources),
        )
        card.write_card(folder, manifest, drops, reports)
        folder.write(fmt.MANIFEST, to_json(manifest.model_dump()))
    note(summary(Dataset(folder.url), reports, card.remarks(manifest)))
    return manifest


def _workers(config: DataConfig, folder: Folder) -> int | None:
    return 1 if folder.url.startswith("memory://") else config.workers  # No other process sees it.


def _check_paths(layouts: Mapping[str, Layout]) -> None:
    """All missing sources are named at once, before the first is read."""
    missing = [
        f"{name}: {path}"
        for name, layout in layouts.items()
        for path in (layout.path, layout.images)
        if path
        and Path(path).is_absolute()
        and not Path(path).exists()
        and not set("{*") & set(path)
    ]
    if missing:
        raise UserError(
            "These paths do not exist. Set root=FOLDER or sources.NAME.path=…, or leave a source "
            "out with sources.NAME=null.\n  " + "\n  ".join(missing)
        )


def _selector_versions(sources: Sequence[SettledSource]) -> dict[str, Any]:
    """Fetch the encoders and load the user's selectors. Their versions identify the build too."""
    used = [source.selection for source in sources if source.uses_selector]
    encoders = dict.fromkeys(name for selection in used for name in selection.encoders)
    versions = {
        "encoders": [fetch_base(name).revision for name in encoders],
        "the digest of selectors' code": [code_digest(s.method) for s in used if s.is_own],
    }
    return {key: value for key, value in versions.items() if value}


def _assign_splits(
    config: DataConfig, catalog: Catalog, guard: Guard, screening: Screening, drops: Drops
) -> np.ndarray:
    """Each row's split number, or -1 for one that is not used."""
    sources, usable = catalog.rows["source"], screening.usable
    for number, name in enumerate(config.sources):
        if not (usable & (sources == number)).any():
            example = f" For one, {drops.first_fault}." if drops.counts[name] else ""
            raise UserError(f"The source '{name}' has no usable rows.{example}")
    by_class = np.array([source.layout.by_class for source in config.sources.values()])
    return config.holdout.assign(guard, screening.fixed, screening.splits, by_class[sources])


def _whole(
    config: DataConfig, catalog: Catalog, splits: np.ndarray
) -> Iterator[tuple[int, Episode]]:
    """The rows in use that are whole episodes."""
    given = np.array([source.kind == "episodes" for source in config.sources.values()])
    for row in np.flatnonzero(given[catalog.rows["source"]] & (splits >= 0)).tolist():
        if episode := catalog.whole_episode(row):
            yield row, episode


def _contents(
    catalog: Catalog, findings: Findings, splits: np.ndarray, templates: Templates
) -> dict[str, Any]:
    """The part of a build's identity that comes from its data."""
    digest = hashlib.sha256(catalog.fingerprint.encode())
    for values in (findings.hashes, catalog.image_numbers, splits):
        digest.update(np.ascontiguousarray(values).data)
    used = [catalog.tasks[code] for code in np.unique(catalog.rows["task"])]
    return {
        "the number of rows": int((splits >= 0).sum()),
        "the digest of rows and pictures": digest.hexdigest()[:16],
        "the digest of templates": of_templates(templates[task] for task in used)[:16],
    }


def _describe_sources(
    config: DataConfig,
    catalog: Catalog,
    splits: np.ndarray,
    queries: dict[str, np.ndarray],
    drops: Drops,
) -> dict[str, dict[str, Any]]:
    owner = catalog.rows["source"]
    return {
        name: {
            "kind": source.kind,
            "licence": source.licence or source.layout.licence,
            "rows": int(((owner == number) & (splits >= 0)).sum()),
            "episodes": {
                split: int((owner[rows] == number).sum()) for split, rows in queries.items()
            },
            "dropped": dict(sorted(drops.counts[name].items())),
        }
        for number, (name, source) in enumerate(config.sources.items())
    }


def _reports(
    config: DataConfig, catalog: Catalog, planner: Planner, queries: dict[str, np.ndarray]
) -> dict[str, Report]:
    """Raises `UserError` where shots were asked for, and no episode can have any."""
    reports, lacking = {}, {}
    sources = config.settled_sources()
    for number, source in enumerate(sources):
        noticed = catalog.warnings[source.name]
        warnings = list(noticed.messages())
        if source.uses_selector:
            free = (catalog.rows["source"] == number) & (catalog.rows["fixed"] == 0)
            if splits := _without_demonstrations(planner, queries, free):
                lacking[source.name] = (
                    f"No demonstrations were found for its {' or '.join(splits)} episodes: "
                    "they must be training rows with another image and group than the query's."
                )
                warnings.append(lacking[source.name])
        reports[source.name] = Report(
            catalog.unread[source.name], warnings, noticed.likely_classes()
        )
    none_has_any = all(source.name in lacking for source in sources if any(source.shots))
    for name, problem in lacking.items():
        if config.sources[name].shots or (config.shots and none_has_any):
            raise UserError(f"The source '{name}' asks for shots. {problem} Set its shots=0.")
    return reports


def _without_demonstrations(
    planner: Planner, queries: dict[str, np.ndarray], free: np.ndarray
) -> list[str]:
    """The splits in which trying the `free` rows finds them no demonstration."""
    names = []
    for split, (name, rows) in enumerate(queries.items()):
        # Where 0 is among the shots, it takes several tries to be sure that others were drawn.
        tried = np.resize(rows[free[rows]], TRIED_QUERIES if free[rows].any() else 0)
        rng = random.Random(0)
        batches = (planner.plan(part, split, rng) for part in np.split(tried, [8]))
        if len(tried) and not any(plan.demonstrations for plans in batches for plan in plans):
            names.append(name)
    return names


def _classes(config: DataConfig, catalog: Catalog, splits: np.ndarray) -> dict[str, list[str]]:
    by_class = np.array([source.layout.by_class for source in config.sources.values()])
    classes: dict[str, set[str]] = {name: set() for name in fmt.SPLITS}
    for split, name in enumerate(fmt.SPLITS):
        rows = np.flatnonzero(by_class[catalog.rows["source"]] & (splits == split))
        _, first = np.unique(catalog.rows["label"][rows], return_index=True)
        classes[name].update(catalog.sample(row).answers[0] for row in rows[first].tolist())
    for row, episode in _whole(config, catalog, splits):
        if episode.query.task == "classification":
            shown = (sample.answers[0] for sample in (episode.query, *episode.demonstrations))
            classes[fmt.SPLITS[splits[row]]].update(shown)
    return {split: sorted(names) for split, names in classes.items() if names}
