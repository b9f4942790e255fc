"""Controls: changes to episodes after which a model that learns from its context must fail."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from mmicl.episode import Episode
from mmicl.errors import UserError

Control = Callable[[Sequence[Episode], random.Random], list[Episode]]


def shuffle_labels(episodes: Sequence[Episode], rng: random.Random) -> list[Episode]:
    """Deal the demonstrations' answers out again, uniformly: a perfect learner lands at chance."""
    changed = []
    for episode in episodes:
        shown = episode.demonstrations
        donors = rng.sample(shown, len(shown))
        relabelled = (replace(s, answers=d.answers) for s, d in zip(shown, donors, strict=True))
        changed.append(replace(episode, demonstrations=tuple(relabelled)))
    return changed


def shuffle_images(episodes: Sequence[Episode], rng: random.Random) -> list[Episode]:
    """Give each query the pictures of another episode's query.

    The donor ignores the classes, so a perfect learner lands at chance. It may show the same
    class, but never the same picture.
    """
    donors = [episode.query.images for episode in episodes]
    if len(set(donors)) < 2:
        raise UserError("There are too few distinct query pictures to shuffle them.")
    changed = []
    for episode in episodes:
        while (images := rng.choice(donors)) == episode.query.images:
            pass
        changed.append(replace(episode, query=replace(episode.query, images=images)))
    return changed


CONTROLS: dict[str, Control] = {
    "shuffled_labels": shuffle_labels,
    "shuffled_images": shuffle_images,
}
