"""SugarCrepe: telling an image's caption from a slightly changed one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mmicl.episodes.records import Sample
from mmicl.io.errors import UserError, note
from mmicl.io.files import to_json
from mmicl.io.jsonfiles import json_items
from mmicl.io.text import text_of
from mmicl.layouts import Layout
from mmicl.layouts.published import sugarcrepe
from mmicl.layouts.splits import Split
from mmicl_eval.benchmarks import submissions
from mmicl_eval.benchmarks.matching import Matching
from mmicl_eval.benchmarks.published import YES_NO, Published
from mmicl_eval.benchmarks.submissions import ReplyFile
from mmicl_eval.metrics import scores
from mmicl_eval.metrics.choosing import find_choice
from mmicl_eval.metrics.in_context import as_said, of_values, with_means
from mmicl_eval.metrics.questions import Item, Prediction, Question

_NUMBERS = ("1", "2")
_ORDERS = {"true_first": "positive-first", "true_second": "negative-first"}
"""Each order of the captions, and the folder of its published answers."""
_SHORTER = "shorter_caption"


def _true_and_false(sample: Sample) -> list[str]:
    return sorted(sample.options, key=lambda caption: caption not in sample.answers)


def _shorter_wins(true: str, false: str) -> float:
    """The credit for choosing the caption of fewer words, unseen. A tie counts half."""
    return float(np.sign(len(false.split()) - len(true.split())) + 1) / 2


def _numbered(question: str, captions: Sequence[str]) -> str:
    return f"{question} Give its number.\n(1) {captions[0]}\n(2) {captions[1]}"


def _captions_in(prediction: Prediction) -> list[str]:
    """The true caption and the false one, read back from `_numbered`."""
    listed = [line[len("(1) ") :] for line in prediction.question.split("\n")[-2:]]
    return listed if prediction.part == "true_first" else listed[::-1]


class _SugarCrepe(Published):
    kind: ClassVar[str] = "sugarcrepe"
    needs: ClassVar[str] = "data/{kind}.json and COCO's val2017/"
    origin: ClassVar[str] = "github.com/RAIVNLab/sugar-crepe"
    splits: ClassVar[tuple[Split, ...]] = ("test",)

    def reader(self, path: str, split: Split) -> Layout:
        return self.read_as(sugarcrepe.SugarCrepe, path, split, kinds=self.categories)


class SugarCrepe(_SugarCrepe):
    """SugarCrepe as GPT-4V was asked: both captions, numbered, in each order."""

    rule: ClassVar[str] = f"mean accuracy of the two orders; {_SHORTER} is a blind baseline"
    template: str | None = "{question}\nAnswer:"

    def parts(self, question: Question) -> list[Question]:
        def listing(sample: Sample, captions: Sequence[str]) -> Sample:
            answers = tuple(
                n for n, c in zip(_NUMBERS, captions, strict=True) if c in sample.answers
            )
            text = _numbered(sample.question, captions)
            return replace(sample, question=text, options=(), answers=answers)

        episode, captions = question.episode, _true_and_false(question.episode.query)
        shown = tuple(listing(sample, sample.options) for sample in episode.demonstrations)
        return [
            replace(
                question,
                episode=replace(episode, query=listing(episode.query, order), demonstrations=shown),
                candidates=_NUMBERS,
                part=part,
            )
            for part, order in zip(_ORDERS, (captions, captions[::-1]), strict=True)
        ]

    def score(self, items: Sequence[Item]) -> scores.Scores:
        right = [{p.part: p.answer in p.truths for p in item} for item in items]
        credits = [sum(row.values()) / len(row) for row in right]
        base = of_values(credits, scores.accuracy(items).answers)
        columns: dict[str, Any] = {
            part: [row.get(part, np.nan) for row in right] for part in _ORDERS
        }
        columns["both_orders"] = [all(row.values()) if len(row) > 1 else np.nan for row in right]
        columns[_SHORTER] = [_shorter_wins(*_captions_in(item[0])) for item in items]
        given = {name: values for name, values in columns.items() if not np.isnan(values).all()}
        chances = np.full(len(items), 0.5)
        return with_means(replace(base, chances=chances, chance={"accuracy": 50.0}), given)

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        files: dict[str, dict[str, Any]] = {}
        for p in (prediction for item in items for prediction in item):
            true, false = _captions_in(p)
            if p.answer in p.truths:
                chosen = true
            elif p.answer in _NUMBERS:
                chosen = false
            else:
                chosen = ""
            records = files.setdefault(f"{_ORDERS[p.part]}/{p.category}.json", {})
            records[p.id.removeprefix(f"{p.category}-")] = {
                "answer": {"free_form_answer": as_said(p), "multiple_choice_answer": chosen},
                "caption": true,
                "negative_caption": false,
                "filename": p.group,
            }
        return {name: to_json(records) for name, records in files.items()}

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        """A file like those of GPT-4V's answers, or a folder with one for each order and kind."""
        path = file.path
        if self.data:
            note(f"{path} holds its own captions, so {self.data} is not read.")
        answers: dict[tuple[str, str], Prediction] = {}
        for each in sorted(path.rglob("*.json")) if path.is_dir() else [path]:
            for p in _answers_in(each, file.encoding):
                if answers.setdefault((p.id, p.part), p) is not p:
                    raise UserError(f"{each}: '{p.id}' is answered twice in the order {p.part}.")
        if not answers:
            raise UserError(f"{path} holds no answers.")
        orders = {part for _, part in answers}
        for name, part in (
            (n, part) for n, _ in answers for part in orders if (n, part) not in answers
        ):
            raise UserError(
                f"{path} lacks '{name}' in the order {part}. A partial file is not scored."
            )
        return [answers[key] for key in sorted(answers)]


def _answers_in(path: Path, encoding: str | None) -> Iterator[Prediction]:
    """The replies of one file, to be parsed afresh. Its own verdicts are not used."""
    records = {}
    for key, record in json_items(path, pairs=True, encoding=encoding):
        try:
            if key != "accuracy":
                answer, captions = record["answer"], sugarcrepe.captions_of(record)
                chosen = " ".join(text_of(answer["multiple_choice_answer"]).split())
                records[key] = text_of(answer["free_form_answer"]), chosen, captions, record
        except (KeyError, TypeError):
            raise UserError(
                f"{path}, id {key} needs caption, negative_caption, and an answer with "
                "free_form_answer and multiple_choice_answer."
            ) from None
    # The file does not state its order, but a reply's number and its caption show it.
    firsts = {
        (number == "1") == (chosen == captions[0])
        for reply, chosen, captions, _ in records.values()
        if chosen in captions and len({*captions}) > 1 and (number := find_choice(reply, _NUMBERS))
    } or {name == "positive-first" for name in [path.parent.name] if name in _ORDERS.values()}
    if len(firsts) != 1:
        raise UserError(f"{path}: its answers do not show one order of the captions.")
    place = 0 if firsts.pop() else 1
    kind = next((kind for kind in sugarcrepe.KINDS if kind in path.name), path.stem)
    for key, (reply, _, captions, record) in records.items():
        yield Prediction(
            f"{kind}-{key}",
            [_NUMBERS[place]],
            reply,
            list(_NUMBERS),
            part=list(_ORDERS)[place],
            category=kind,
            group=text_of(record.get("filename")),
            question=_numbered("", captions[::-1] if place else captions),
        )


class SugarCrepeSingle(Matching, _SugarCrepe):
    """SugarCrepe as CLIP is asked: one caption at a time."""

    rule: ClassVar[str] = "the true caption has the likelier yes; ties lose"

    def pairings(self, sample: Sample) -> dict[str, Sample]:
        return {
            name: replace(sample, question=f'Does it show "{text}"?', options=(), answers=(answer,))
            for name, text, answer in zip(
                ("caption", "negative_caption"), _true_and_false(sample), YES_NO, strict=True
            )
        }

    def score(self, items: Sequence[Item]) -> scores.Scores:
        shorter = [_shorter_wins(true.question, false.question) for true, false in items]
        return with_means(scores.likeliest_yes(items), {_SHORTER: shorter})

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        """A table of `id`, and the scores `caption` and `negative_caption`."""
        answers = {
            f"{name}/{part}": submissions.yes_scores(submissions.number(row, part))
            for name, row in submissions.by_id(file.rows()).items()
            for part in ("caption", "negative_caption")
        }
        return submissions.join(self.blank_predictions(), answers, file.path)
