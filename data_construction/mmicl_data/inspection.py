"""Looking at a data set: its counts, and a page of episodes with their images."""

from collections import Counter
from itertools import islice
from typing import Any

from mmicl.episodes.prompt import render
from mmicl.episodes.views import prompt_view
from mmicl.outputs.pages import render_page
from mmicl.shards.reader import Dataset

EPISODES_SEARCHED = 20_000
EPISODES_SHOWN = 24


def counts(dataset: Dataset) -> dict[str, Any]:
    manifest = dataset.manifest
    splits = {split: dataset.count(split) for split in manifest.episodes}
    return {
        "version": manifest.version,
        "fingerprint": manifest.fingerprint,
        "episodes": sum(splits.values()),
        "splits": splits,
        "images": manifest.pictures,
        "bytes": manifest.size,
        "dropped": manifest.dropped,
        "classes": {split: len(names) for split, names in manifest.classes.items()},
        "sources": manifest.sources,
    }


def preview(dataset: Dataset) -> bytes:
    """A few episodes of each source and task, as the renderer words them for training."""
    manifest, shown = dataset.manifest, []
    each = max(1, EPISODES_SHOWN // len(manifest.sources))
    for split in manifest.episodes:
        seen = Counter[tuple[str, str]]()
        for episode in islice(dataset.episodes(split), EPISODES_SEARCHED):
            seen[kind := (episode.source, episode.query.task)] += 1
            if seen[kind] <= (each if split == "train" else max(1, each // 6)):
                prompt = render(episode)
                title = f"{episode.source} · {split} · {episode.query.task} · {episode.query.id}"
                shown.append(
                    (episode.source, title, prompt_view(prompt, dataset.image), prompt.target)
                )
    values = {
        "title": "Data set preview",
        "counts": counts(dataset),
        "episodes": sorted(shown, key=lambda e: e[0]),
    }
    return render_page("mmicl_data", "preview.html", values)


def counts_text(figures: dict[str, Any]) -> str:
    splits = ", ".join(f"{count:,} {split}" for split, count in figures["splits"].items())
    lines = [
        f"{figures['episodes']:,} episodes ({splits}), {figures['images']:,} images, "
        f"{figures['bytes'] / 1e6:,.1f} MB"
    ]
    for name, source in figures["sources"].items():
        dropped = "".join(f"; dropped {n:,}: {cause}" for cause, n in source["dropped"].items())
        lines.append(
            f"  {name}: {sum(source['episodes'].values()):,} episodes "
            f"from {source['rows']:,} rows{dropped}"
        )
    if figures["classes"]:
        lines.append(
            "Classes: " + ", ".join(f"{n} {split}" for split, n in figures["classes"].items())
        )
    if figures.get("problems") == []:
        lines.append("Every shard is whole.")
    return "\n".join(lines)
