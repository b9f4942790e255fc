"""Benchmarks that ask about each pairing apart, and compare the probabilities of yes."""

import random
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import ClassVar

from mmicl.episodes.records import Sample, Template, mention
from mmicl.io.errors import UserError, shorten
from mmicl.io.files import to_json_lines
from mmicl.io.tables import TableRow
from mmicl.io.text import text_of
from mmicl.layouts import Layout
from mmicl.layouts.published import choices
from mmicl.layouts.splits import Split
from mmicl_eval.benchmarks import submissions
from mmicl_eval.benchmarks.official import Sizes
from mmicl_eval.benchmarks.published import ASK_YES_OR_NO, YES_NO, Published
from mmicl_eval.benchmarks.submissions import ReplyFile
from mmicl_eval.metrics import scores
from mmicl_eval.metrics.questions import Item, Prediction, Question

_PAIRINGS = [f"c{caption}_i{image}" for caption, image in product((0, 1), repeat=2)]


class Matching(Published):
    splits: ClassVar[tuple[Split, ...]] = ("test", "validation", "train")
    scored_only: ClassVar[bool] = True
    wording: ClassVar[Template | None] = ASK_YES_OR_NO

    @abstractmethod
    def pairings(self, sample: Sample) -> dict[str, Sample]:
        """The yes-or-no questions of an item, by name."""

    def parts(self, question: Question) -> list[Question]:
        """Demonstrations show one pairing each, with yes and no in turn."""
        episode, shown = question.episode, []
        for number, sample in enumerate(episode.demonstrations):
            pairs = list(self.pairings(sample).values())
            shown.append(next((s for s in pairs if s.answers[0] == YES_NO[number % 2]), pairs[0]))
        group = episode.query.group or episode.query.id
        return [
            Question(
                replace(episode, query=replace(query, group=group), demonstrations=tuple(shown)),
                YES_NO,
                name,
                question.repeat,
            )
            for name, query in self.pairings(episode.query).items()
        ]

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        lines = (
            {"id": submissions.plain_id(item[0].id)} | {p.part: p.margin_of_yes for p in item}
            for item in items
        )
        return {"scores.jsonl": to_json_lines(lines)}


class Winoground(Matching):
    """Winoground by the standard protocol: one caption and one image at a time."""

    kind: ClassVar[str] = "winoground"
    needs: ClassVar[str] = "examples.jsonl and images/"
    origin: ClassVar[str] = "huggingface.co/datasets/facebook/winoground"
    hub: ClassVar[str] = "facebook/winoground"
    published_sizes: ClassVar[Sizes] = {"test": {400: "test"}}
    rule: ClassVar[str] = "text, image and group scores of single pairs; ties lose"

    def pairings(self, sample: Sample) -> dict[str, Sample]:
        return {
            name: replace(self._ask(sample, caption, image), answers=(YES_NO[caption != image],))
            for name, (caption, image) in zip(_PAIRINGS, product((0, 1), repeat=2), strict=True)
        }

    def _ask(self, sample: Sample, caption: int, image: int) -> Sample:
        text = sample.question.split("\n")[caption]
        images = sample.images[image : image + 1]
        return replace(sample, images=images, question=f'Does the picture show "{text}"?')

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.winoground(items)

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        """Ours, a row for each item, or the authors', a `label` and a `score` for each pair."""
        if not (rows := file.rows(["label", *_PAIRINGS])):
            raise UserError(f"{file.path} is empty.")
        margins = _scores_by_pair(rows) if "c0_i0" not in rows[0].cells else _scores_by_item(rows)
        answers = {key: submissions.yes_scores(margin) for key, margin in margins.items()}
        names = dict.fromkeys(key.rpartition("/")[0] for key in answers)
        alone = [Prediction(name, ["yes"], part=p, group=name) for name in names for p in _PAIRINGS]
        if not self.data:
            self.check_size("test", len(names), file.path)
        return submissions.join(
            self.blank_predictions() if self.data else alone, answers, file.path
        )


def _scores_by_item(rows: list[TableRow]) -> dict[str, float]:
    return {
        f"{name}/{part}": submissions.number(row, part)
        for name, row in submissions.by_id(rows).items()
        for part in _PAIRINGS
    }


def _scores_by_pair(rows: list[TableRow]) -> dict[str, float]:
    """Read labels such as `7_c0_i1`: item 7, with its first caption and its second image."""
    margins = {}
    for row in rows:
        label = text_of(submissions.cell(row, ["label"]))
        if not (match := re.fullmatch(r"(.+)_(c[01]_i[01])", label)):
            raise UserError(f"{row.where}: the label {shorten(label)} is not like 7_c0_i1.")
        if (key := f"{match[1]}/{match[2]}") in margins:
            raise UserError(f"{row.where}: the label {shorten(label)} is there twice.")
        margins[key] = submissions.number(row, "score")
    return margins


class WinogroundMmicl(Winoground):
    """Winoground by MMICL's protocol, which shows both captions and both images."""

    rule: ClassVar[str] = "MMICL's protocol: not comparable with scores of single pairs"
    published_sizes: ClassVar[Sizes] = Winoground.published_sizes

    def _ask(self, sample: Sample, caption: int, image: int) -> Sample:
        rng = random.Random(f"{self.seed} {sample.id}")
        texts = sample.question.split("\n")
        captions, images = rng.sample((0, 1), 2), rng.sample((0, 1), 2)
        listed = " ".join(f'Caption {n}: "{texts[which]}".' for n, which in enumerate(captions))
        asked = f"Does caption {captions.index(caption)} match {mention(images.index(image))}?"
        if len(sample.images) < 2:  # A demonstration whose images an audit took away.
            return replace(sample, question=listed)
        shown = tuple(sample.images[which] for which in images)
        return replace(sample, images=shown, question=f"{listed} {asked}")


class Raven(Matching):
    """Raven's matrices: IQ-50, RAVEN and I-RAVEN."""

    kind: ClassVar[str] = "raven"
    needs: ClassVar[str] = "exp-N/ folders (IQ-50), or {configuration}/RAVEN_*.npz"
    origin: ClassVar[str] = "aka.ms/kosmos-iq50, or github.com/WellyZhang/RAVEN"
    published_sizes: ClassVar[Sizes] = {"test": {50: "IQ-50", 14_000: "RAVEN test"}}
    rule: ClassVar[str] = "the candidate with the likeliest yes; ties lose"

    def reader(self, path: str, split: Split) -> Layout:
        if any(Path(path).glob("exp-*")) or any(Path(path).glob("*/exp-*")):
            return self.read_as(choices.RavenIq, path, split)
        return super().reader(path, split)

    def pairings(self, sample: Sample) -> dict[str, Sample]:
        count = len(sample.images) - len(sample.options)
        if count < 1:  # A demonstration whose images an audit took away.
            return {"": replace(sample, options=(), answers=YES_NO[:1])}
        context = choices.panels_question(count).rsplit(".", 1)[0]
        return {
            f"option {number}": replace(
                sample,
                images=(*sample.images[:count], sample.images[count + number]),
                question=f"{context}. Does {mention(count)} come last?",
                options=(),
                answers=(YES_NO[option not in sample.answers],),
            )
            for number, option in enumerate(sample.options)
        }

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.likeliest_yes(items)

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        answers = {
            f"{name}/{key.replace('_', ' ')}": submissions.yes_scores(submissions.number(row, key))
            for name, row in submissions.by_id(file.rows()).items()
            for key in row.cells
            if key.startswith("option_")
        }
        return submissions.join(self.blank_predictions(), answers, file.path)
