"""Answering a stream of queries in one way. A bad one gets its error, and the rest go on."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from mmicl.api.arguments import Settings
from mmicl.api.shared.inputs import Input, rows_or_files, written_name
from mmicl.api.shared.predictions import PredictionFile
from mmicl.classifier.examples import AnyImage, add_image
from mmicl.episodes.records import ImageRef, Sample
from mmicl.episodes.replies import CutReply, Decoding
from mmicl.episodes.schemas import canonical, json_in
from mmicl.io.errors import UserError
from mmicl.io.files import fingerprint
from mmicl.io.images.bank import ImageBank
from mmicl.io.jsonfiles import parse_json
from mmicl.layouts.rows import BadRow, Row, at_place
from mmicl.predictors.base import Predictor
from mmicl.ways.asking import Posed, answer_all, pose
from mmicl.ways.way import Way
from mmicl_eval.metrics.replies import goes_on_to_next_question, own_turn

CPU_CHUNK, GPU_CHUNK = 32, 128
"""Queries that a model is handed at once. Their answers are saved together."""


@dataclass(frozen=True)
class Query:
    columns: dict[str, Any]
    """What its row says of it."""
    images: Sequence[AnyImage] = ()
    sample: Sample = Sample("", task="caption")  # noqa: RUF009 - it is frozen
    """Its texts. The images are not opened yet."""
    error: str = ""


class Answer(NamedTuple):
    """What the journal keeps."""

    reply: str | None
    examples: Sequence[str] = ()
    cut: bool = False
    error: str = ""


def queries_of(inputs: Sequence[Input], reader: Settings) -> Iterator[Query]:
    for given in inputs:
        if not given.source:
            yield Query({"image": given.name}, [given.content])
            continue
        number = -1
        for number, item in enumerate(rows_or_files(given.source, reader)):
            if isinstance(item, Path):
                yield Query({"image": str(item)}, [item])
            elif isinstance(item, BadRow):
                yield Query({"image": None}, error=at_place(item.where, item.reason))
            else:
                yield _of_row(item, [written_name(i, item) for i in item.pictures], given, number)
        if number < 0:
            raise UserError(f"{given.name} has no images.")


def _of_row(row: Row, written: list[str], given: Input, number: int) -> Query:
    if row.demonstrations:
        raise UserError(
            f"{row.where} names its own demonstrations, and --examples are chosen for every row. "
            "Remove that column, or ask the table with mmicl eval table."
        )
    names = [given.name_of(name, number) for name in written]
    columns = {"id": row.id, "image": names if len(names) > 1 else next(iter(names), None)}
    if row.question:
        columns["question"] = row.question
    try:
        replace(row, answers=("?",)).check()
    except UserError as error:
        return Query(columns, error=at_place(row.where, error))
    return Query(columns, row.pictures, replace(row.sample(), answers=()))


class Answerer:
    """One model, answering in one way."""

    def __init__(self, predictor: Predictor, way: Way, decoding: Decoding) -> None:
        self._predictor, self._way, self._decoding = predictor, way, decoding
        self._has_answered = False
        self.schema = decoding.schema or way.schema
        self.shortened = 0
        """How many prompts lost examples, to fit the model."""
        self.unused: set[str] = set()
        """The keys of saved answers that no query has had."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever an answer could. It is empty if the model has none."""
        model = self._predictor.fingerprint
        return model and fingerprint([model, self._way.fingerprint, repr(self._decoding)])

    def rows(
        self, queries: Iterable[Query], file: PredictionFile | None
    ) -> Iterator[dict[str, Any]]:
        """A row for each query, in their order. `file` has earlier answers, and saves new ones."""
        is_gpu = self._predictor.settings.get("device") == "cuda"
        size = (GPU_CHUNK if is_gpu else CPU_CHUNK) * self._predictor.copies
        self.unused, waiting = set(file.saved if file else ()), iter(queries)
        self._has_answered = bool(self.unused)
        while chunk := list(islice(waiting, size)):
            for query, answer in zip(chunk, self._answer_chunk(chunk, file), strict=True):
                yield query.columns | self._columns(answer)

    def _answer_chunk(self, chunk: Sequence[Query], file: PredictionFile | None) -> list[Answer]:
        bank, saved = ImageBank(), file.saved if file else {}
        keys, answers, new = list[str](), dict[str, Answer](), dict[str, Sample]()
        for number, query in enumerate(chunk):
            try:
                sample = _opened(query, bank)
            except UserError as error:
                keys.append(str(number))
                answers[str(number)] = Answer(None, error=str(error))
                continue
            keys.append(key := fingerprint(replace(sample, id="").to_dict()))
            if len(saved.get(key, ())) == len(Answer._fields):
                answers[key] = Answer(*saved[key])
            else:
                new[key] = sample
        asked = dict(zip(new, self._ask(list(new.values()), bank), strict=True))
        if file:
            file.add({key: answer for key, answer in asked.items() if not answer.error})
        self.unused.difference_update(keys)
        answers |= asked
        return [answers[key] for key in keys]

    def _ask(self, samples: list[Sample], bank: ImageBank) -> list[Answer]:
        posed, answers = dict[int, Posed](), dict[int, Answer]()
        for row, episode in enumerate(self._way.episodes(samples, bank)):
            try:
                posed[row] = pose(self._predictor, self._way, episode, bank, self._decoding)
            except UserError as error:
                answers[row] = Answer(None, error=str(error))
        if samples and not self._has_answered:
            if not posed:  # The model's limits are to blame, and not one row.
                raise UserError(answers[0].error)
            _refuse_if_emptied(list(posed.values()))
            self._has_answered = True
        self.shortened += sum(each.dropped > 0 for each in posed.values())
        replies = answer_all(self._predictor, list(posed.values()), bank, self._decoding)
        for (row, each), reply in zip(posed.items(), replies, strict=True):
            text, is_cut = str(reply), isinstance(reply, CutReply)
            if is_cut and not each.prompt.has_turns and goes_on_to_next_question(text):
                text, is_cut = own_turn(text), False
            answers[row] = Answer(text.strip(), each.examples, is_cut)
        return [answers[row] for row in range(len(samples))]

    def _columns(self, answer: Answer) -> dict[str, Any]:
        prediction: Any = answer.reply
        error = answer.error
        if answer.reply is not None and self.schema is not None:
            try:
                prediction = _value_in(answer.reply, self.schema)
            except UserError:
                error = "the reply is not the JSON that was asked for"
        examples = list(answer.examples)
        return {"prediction": prediction, "examples": examples, "cut": answer.cut, "error": error}


def _opened(query: Query, bank: ImageBank) -> Sample:
    if query.error:
        raise UserError(query.error)
    name = str(query.columns["image"])
    images = tuple(ImageRef(add_image(bank, image, name)) for image in query.images)
    return replace(query.sample, id=query.sample.id or name, images=images)


def _refuse_if_emptied(posed: Sequence[Posed]) -> None:
    """The first queries stand for all."""
    count = len(posed)
    emptied = sum(each.dropped > 0 and not each.examples for each in posed)
    if emptied > count / 2:
        raise UserError(
            f"{emptied:,} of the first {count:,} prompts are too long for the model with even one "
            "example. Raise model.max_tokens or model.max_images."
        )


def _value_in(reply: str, schema: Mapping[str, Any]) -> Any:
    """The JSON of a reply, which a model that was not held to it may have wrapped in words."""
    if wanted := {"object": dict, "array": list}.get(str(schema.get("type"))):
        if (value := json_in(reply, wanted)) is None:
            raise UserError("the reply holds no JSON")
        return json.loads(canonical(value))
    return json.loads(canonical(parse_json(reply, "the reply", numbers_as_text=True)))
