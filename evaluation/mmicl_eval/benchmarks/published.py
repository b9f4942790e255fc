"""Benchmarks that are rows of a layout, or of that data set's Hugging Face form."""

import base64
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, field_validator

from mmicl.config import as_list, suggest, validate
from mmicl.episode import Episode, ImageRef, Sample, Template
from mmicl.errors import UserError, note
from mmicl.files import derive_seed
from mmicl.layouts import Layout, find_layout
from mmicl.layouts.base import Rows, Split, commonest_first
from mmicl.layouts.hugging_face import FOLDER_SIGNS, Datasets
from mmicl.layouts.pictures import PictureBank
from mmicl.layouts.rows import BadRow, Picture, Row, convert, text_of
from mmicl.layouts.table import picture_from
from mmicl.progress import track
from mmicl.prompt import parse_template, suits
from mmicl.selection import SelectionConfig
from mmicl_eval import submissions
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.demonstrations import Chooser
from mmicl_eval.questions import Prediction, Question, Trial

YES_NO = ("yes", "no")
_WORDINGS = {
    "caption": "Describe it in one sentence. Caption:",
    "video_caption": "Describe the clip in one sentence. Caption:",
    "multiple_choice": "{question} {options} Answer:",
    "statement": "{question} Is this true? Answer yes or no. Answer:",
    "vqa": "{question} Answer in a word or phrase. Answer:",
}


class Published(Benchmark):
    """A subclass names its layout, and changes what differs from plain questions."""

    kind: ClassVar[str]
    splits: ClassVar[tuple[Split, ...]] = ("validation", "test", "train")
    """The first of these that the data has is evaluated."""
    candidates: ClassVar[tuple[str, ...]] = ()
    """The same for every question, where it has no options of its own."""
    hub: ClassVar[str] = ""
    """Its Hugging Face form, if it has one."""

    images: str | None = None
    """Where the pictures are, if not in their usual place."""
    layout: dict[str, Any] = {}
    """More settings of the reader, such as `layout.columns.answer=label` or `layout.subset=en`."""
    split: Split | None = None
    """Default: the one that papers report, if the data has it."""
    categories: Annotated[list[str], BeforeValidator(as_list)] = []
    """Ask only the questions of these."""
    pictured: bool = False
    """Ask only the questions that have a picture."""
    template: str | None = None
    """The wording of one example, with `{question}` and `{options}`."""
    after_image: str = "."
    show_options: bool = True
    """Off, the options are scored, but the prompt does not list them."""
    demonstrations: str | None = None
    """Other data of the same layout to draw them from. Default: the training split, or, where
    there is none, the other pictures' questions."""
    pool: int = Field(2000, ge=1)
    """How many random rows the demonstrations are chosen from."""
    selection: SelectionConfig = SelectionConfig()

    @field_validator("template")
    @classmethod
    def _parses(cls, text: str | None) -> str | None:
        parse_template(text or "")
        return text

    def reader(self, path: str, split: Split) -> Layout:
        return self.read_as(find_layout(self.kind), path, split)

    def read_as(self, layout: type[Layout], path: str, split: Split | None, **more: Any) -> Layout:
        given = {"path": path, "images": self.images, "splits": split and [split]}
        return validate(layout, given | {"unanswered": True} | more | self.layout, "layout")

    def hub_row(self, where: str, record: Any, number: int) -> Row:
        """One record of the Hugging Face form."""
        answers = record.get("answers", record.get("answer"))
        return Row(
            where,
            id=text_of(record.get("question_id", record.get("id", number))),
            task="vqa",
            pictures=(hub_picture(record["image"]),),
            answers=commonest_first(answers if isinstance(answers, list) else [answers]),
            question=text_of(record["question"]),
            category=text_of(record.get("category", record.get("answer_type"))),
        )

    def rows(self, path: str, split: Split) -> Rows:
        local = any(any(Path(path).glob(sign)) for sign in FOLDER_SIGNS)
        named = self.hub and path.count("/") == 1 and not path.startswith((".", "/"))
        if not local and (not named or Path(path).exists() or Path(path).parent.exists()):
            yield from self.reader(path, split).rows()
            return
        given = {"path": path, "splits": [split]} | self.layout
        for _, _, records in validate(Datasets, given, "layout").parts():
            numbered = ((where, (record, n)) for n, (where, record) in enumerate(records))
            yield from convert(numbered, lambda where, pair: [self.hub_row(where, *pair)])

    def unit(self, row: Row) -> str:
        """Rows with the same value stay together under a limit."""
        return row.id

    def question(self, sample: Sample, shown: Sequence[Sample], repeat: int = 0) -> Question:
        candidates = sample.options or self.candidates
        if not self.show_options:
            sample, *shown = (replace(each, options=()) for each in (sample, *shown))
        task = "multiple_choice" if sample.options else sample.task
        usual = _WORDINGS.get(task if self.show_options else "vqa", _WORDINGS["vqa"])
        episode = Episode(sample, tuple(shown), Template(self.template or usual, self.after_image))
        return Question(episode, candidates, repeat=repeat)

    def trials(self, images: PictureBank) -> list[Trial]:
        split, everything = self._evaluated()
        rows = self._chosen(everything)
        queries = [*self._open(rows, images).values()]
        if not queries:
            raise UserError(f"{self.data} has no usable questions.")
        self._check_template(queries)
        given = {row.id: row.demonstrations for row in rows if row.demonstrations is not None}
        some_free = len(given) < len(rows)
        draws = some_free and max(self.shots) > 0
        wanted = draws or any(given.values())
        others = self._sound(self.demonstrations or self.data, "train") if wanted else []
        if draws and not self.demonstrations and (not others or split == "train"):
            note("There is no other split: demonstrations are questions on other pictures.")
        fixed = self._named(given, [*others, *everything], images)
        answered = [row for row in others or everything if row.answers] if draws else []
        pool = [*self._open(self._subset(answered, self.pool), images).values()]
        choose = Chooser(self.selection if draws else None, queries, pool, fixed, images)
        return [
            Trial(
                f"{shots}-shot" if some_free else "given demonstrations",
                {
                    "split": split,
                    "demonstrations_from": "train" if others else split,
                    "shots": shots,
                },
                [
                    self.question(query, shown, repeat)
                    for repeat in range(self.seeds if shots else 1)
                    for query, shown in zip(queries, choose(shots, self.seed + repeat), strict=True)
                ],
            )
            for shots in (self.shots if some_free else self.shots[:1])
        ]

    def _check_template(self, queries: list[Sample]) -> None:
        """One that does not suit a question gives way to a plain wording, but not for all."""
        if self.template and "template" in self.model_fields_set:
            episodes = [p.episode for s in queries for p in self.parts(self.question(s, ()))]
            if not any(suits(episode.template, episode.query) for episode in episodes):
                raise UserError(
                    "The template suits no question. It needs {question} and {options} just where "
                    "the questions have them; show_options=false leaves the options out."
                )

    def _named(
        self, given: Mapping[str, Sequence[str]], rows: list[Row], images: PictureBank
    ) -> dict[str, list[Sample]]:
        """The demonstrations of the questions that name their own."""
        named = {name for names in given.values() for name in names}
        found = self._open([row for row in rows if row.id in named], images)
        for name in sorted(named - found.keys()):
            raise UserError(
                f"{self.data}: the demonstration '{name}' is not the id of a usable row."
            )
        return {query: [found[name] for name in names] for query, names in given.items()}

    def blank_predictions(self) -> list[Prediction]:
        """Every question's record, from the annotations alone."""
        if not self.data:
            raise UserError("A file in the official format has no answers in it. Give --data.")
        samples = (
            row.sample(ImageRef(str(derive_seed(picture))) for picture in row.pictures)
            for row in self._chosen(self._evaluated()[1])
        )
        return [*map(Prediction.blank, self.asked([self.question(s, ()) for s in samples]))]

    def read_submission(self, path: Path) -> list[Prediction]:
        found = submissions.join(self.blank_predictions(), submissions.read_answers(path), path)
        return submissions.with_numbered_options(found)

    def _evaluated(self) -> tuple[Split, list[Row]]:
        for split in (self.split,) if self.split else self.splits:
            if rows := self._sound(self.data, split):
                return split, rows
        raise UserError(f"{self.data} has no {self.split or 'usable'} questions.")

    def _sound(self, path: str, split: Split) -> list[Row]:
        rows: dict[str, Row] = {}
        for row in self.rows(path, split):
            try:
                if isinstance(row, Row):
                    hidden = split == "test" and not row.answers
                    replace(row, answers=("?",) if hidden else row.answers).check()
                    if (first := rows.setdefault(row.id, row)) is not row:
                        raise UserError(f"its id '{row.id}' is also that of {first.where}")
            except UserError as error:
                row = BadRow(row.where, str(error))
            if isinstance(row, BadRow) and row.fault:
                self.problem(f"{row.where}: {row.reason}")
        return list(rows.values())

    def _chosen(self, rows: list[Row]) -> list[Row]:
        known = {row.category for row in rows}
        for name in sorted(set(self.categories) - known):
            raise UserError(f"{self.data} has no category '{name}'. {suggest(name, known)}")
        wanted = set(self.categories) or known
        rows = [r for r in rows if r.category in wanted and (r.pictures or not self.pictured)]
        return self._subset(rows, self.limit)

    def _subset(self, rows: list[Row], count: int | None) -> list[Row]:
        units = list(dict.fromkeys(map(self.unit, rows)))
        if count is None or count >= len(units):
            return rows
        chosen = set(random.Random(derive_seed(self.seed, "subset")).sample(units, count))
        return [row for row in rows if self.unit(row) in chosen]

    def _open(self, rows: list[Row], images: PictureBank) -> dict[str, Sample]:
        samples = {}
        for row in track(rows, "Checking pictures", len(rows)):
            try:
                samples[row.id] = row.sample(ImageRef(images.add(p)) for p in row.pictures)
            except UserError as error:
                self.problem(f"{row.where}: {error}")
        return samples


def hub_picture(value: Any) -> Picture:
    """Embedded, or as base64 text."""
    return picture_from(base64.b64decode(value) if isinstance(value, str) else value, Path())
