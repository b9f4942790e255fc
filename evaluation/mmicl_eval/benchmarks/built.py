"""The rows that `mmicl build` held out, read back from its data set."""

from collections.abc import Iterator
from itertools import chain

from mmicl.episodes.records import Episode, Sample
from mmicl.io.errors import UserError
from mmicl.io.images.sources import ImageSource
from mmicl.layouts.base import Rows
from mmicl.layouts.rows import Row
from mmicl.layouts.splits import Split
from mmicl.shards.reader import Dataset


def built_rows(path: str, split: Split, most_training: int) -> Rows:
    """Each episode's query, once. Made-up labels are left to `fewshot`, which draws its own.

    The training rows also hold the demonstrations that held-out queries name.
    """
    dataset, seen = Dataset(path), set[str]()
    if not dataset.count("test") and not dataset.count("validation"):
        raise UserError(f"{path} has only training episodes. Build it with holdout.test=0.2.")

    def episodes(split: str) -> Iterator[Episode]:
        stored = dataset.episodes(split) if dataset.count(split) else ()
        return (episode for episode in stored if not episode.labels)

    def unseen(episode: Episode, sample: Sample, named: tuple[str, ...] | None = None) -> Rows:
        if (name := f"{episode.source}:{sample.id}") in seen:
            return
        seen.add(name)
        yield Row(
            f"{path}, the {split} query '{name}'",
            id=name,
            task=sample.task,
            pictures=tuple(ImageSource(data=dataset.image_bytes(i.hash)) for i in sample.images),
            answers=sample.answers,
            question=sample.question,
            options=sample.options,
            category=sample.category,
            group=sample.group,
            split=split,
            links=sample.links,
            demonstrations=named,
            turns=sample.turns,
        )

    for episode in episodes(split):
        if split == "train" and len(seen) >= most_training:
            break
        shown = tuple(f"{episode.source}:{sample.id}" for sample in episode.demonstrations)
        yield from unseen(episode, episode.query, shown if episode.fixed else None)
    naming = (episodes("validation"), episodes("test")) if split == "train" else ()
    for episode in (each for each in chain(*naming) if each.fixed):
        for sample in episode.demonstrations:
            yield from unseen(episode, sample)
