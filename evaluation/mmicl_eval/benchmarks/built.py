"""The rows that `mmicl build` held out, read back from its data set."""

from mmicl.errors import UserError
from mmicl.io.sources import ImageSource
from mmicl.layouts.base import Rows, Split
from mmicl.layouts.rows import Row
from mmicl.shards import Dataset


def built_rows(path: str, split: Split, most_training: int) -> Rows:
    """Each episode's query, once. Classes are left to `fewshot`, which draws its own episodes."""
    dataset, seen = Dataset(path), set[str]()
    if not dataset.count("test") and not dataset.count("validation"):
        raise UserError(f"{path} has only training episodes. Build it with holdout.test=0.2.")
    for episode in dataset.episodes(split) if dataset.count(split) else ():
        query = episode.query
        name = f"{episode.source}:{query.id}"
        if split == "train" and len(seen) >= most_training:
            return
        if name not in seen and query.task != "classification":
            seen.add(name)
            yield Row(
                f"{path}, the {split} query '{name}'",
                id=name,
                task=query.task,
                pictures=tuple(ImageSource(data=dataset.image_bytes(i.hash)) for i in query.images),
                answers=query.answers,
                question=query.question,
                options=query.options,
                category=query.category,
                group=query.group,
                split=split,
                links=query.links,
                turns=query.turns,
            )
