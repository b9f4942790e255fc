"""Questions on real photographs, whose answers follow from their class folders."""

from collections.abc import Iterator, Mapping, Sequence

from mmicl.episodes.records import escape_mentions
from mmicl_data.generators.wording import Asking, Record

CHOICES = 4
Classes = Mapping[str, Sequence[str]]
"""The paths of each class's images, by its name."""


def _names(ask: Asking, classes: Classes, count: int) -> list[str]:
    return ask.rng.sample(list(classes), min(count, len(classes)))


def which(ask: Asking, classes: Classes) -> Record:
    names = _names(ask, classes, ask.count(2, CHOICES))
    right, *others = (ask.rng.choice(classes[name]) for name in names)
    return ask.pick(right, others, ask.words("which", thing=escape_mentions(names[0])))


def same(ask: Asking, classes: Classes) -> Record:
    (name, other), holds = _names(ask, classes, 2), ask.rng.random() < 0.5
    first, second = ask.rng.sample(classes[name], 2)
    images = first, second if holds else ask.rng.choice(classes[other])
    return ask.yes_no(images, ask.words("same"), holds)


def odd(ask: Asking, classes: Classes) -> Record:
    name, other = _names(ask, classes, 2)
    alike = ask.rng.sample(classes[name], ask.count(3, CHOICES) - 1)
    return ask.pick(ask.rng.choice(classes[other]), alike, ask.words("odd"))


def naming(ask: Asking, classes: Classes) -> Iterator[Record]:
    """One row for each image. The build or the benchmark chooses its demonstrations."""
    names = [escape_mentions(name) for name in classes]
    for name, paths in zip(names, classes.values(), strict=True):
        for path in paths:
            yield ask.row([path], ask.words("naming"), name, names)
