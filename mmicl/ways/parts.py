"""Queries and examples as Python's callers write them: lists of strings and images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmicl.episodes.records import ImageRef, Sample, escape_mentions, mention
from mmicl.episodes.schemas import canonical
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.io.text import is_missing, text_of
from mmicl.models.embedding import Encoding
from mmicl.ways.examples import ExampleSet
from mmicl.ways.folder import open_example_set
from mmicl.ways.way import Way


def samples_of(prompts: Sequence[Any], images: ImageBank) -> list[Sample]:
    return [sample_of(parts, f"number {number}", images) for number, parts in enumerate(prompts)]


def sample_of(parts: Sequence[Any], name: str, images: ImageBank) -> Sample:
    """An image that follows some text keeps its place. The images go into `images`."""
    if not isinstance(parts, list | tuple) or not parts:
        raise UserError("Give a list of prompts, each a list of strings and images.")
    refs = tuple(ImageRef(images.add(part)) for part in parts if not isinstance(part, str))
    texts = [part for part in parts if isinstance(part, str)]
    task = "plain" if texts else "caption"
    if all(isinstance(part, str) for part in parts[len(refs) :]):
        return Sample(name, task, refs, " ".join(texts))
    numbers = iter(range(len(refs)))
    pieces = (escape_mentions(p) if isinstance(p, str) else mention(next(numbers)) for p in parts)
    return Sample(name, task, refs, " ".join(pieces), links="placed")


def way_with(examples: Any, own: Way | None, encoding: Encoding | None) -> Way:
    """`examples` are a path, or pairs that are all shown, in their order."""
    if isinstance(examples, str | Path):
        chosen, settings = open_example_set(examples), {}
    else:
        chosen = example_pairs(examples)
        settings = {"shots": len(chosen), "selection": "fixed"}
    if own and own.method != "model":
        raise UserError(f"The way {own.method} answers from its own examples. Leave out examples.")
    way = (own or Way()).changed(settings, chosen)
    return way.by_own_features(encoding) if encoding and not (own and own.shots) else way


def example_pairs(pairs: Any) -> ExampleSet:
    """From pairs of a prompt, or its one image, and the answer: text, a dict or a list."""
    is_list = isinstance(pairs, list | tuple) and pairs
    if not is_list or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise UserError("examples must be a path, or a list of one or more (prompt, answer) pairs.")
    images, samples = ImageBank(), []
    for number, (prompt, answer) in enumerate(pairs):
        parts = prompt if isinstance(prompt, list | tuple) else [prompt]
        sample = sample_of(parts, f"number {number}", images)
        if isinstance(answer, dict | list):
            task, text = "fields" if isinstance(answer, dict) else "list", canonical(answer)
        else:
            task, text = "plain", "" if is_missing(answer) else text_of(answer)
        if not text:
            raise UserError(f"examples[{number}] has no answer.")
        text = text if sample.links == "none" else escape_mentions(text)
        samples.append(replace(sample, task=task, answers=(text,)))
    return ExampleSet(samples, images)
