"""Benchmarks that are rows of a layout."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, field_validator

from mmicl.config import as_list, suggest, validate
from mmicl.episodes.prompt import parse_template, suits
from mmicl.episodes.records import Episode, ImageRef, Sample, Template
from mmicl.episodes.selection import SelectionConfig
from mmicl.errors import UserError, note
from mmicl.io.bank import ImageBank
from mmicl.io.files import derive_seed
from mmicl.io.progress import track
from mmicl.layouts import BUILT_IN, Layout, find_layout
from mmicl.layouts.base import Rows, Split
from mmicl.layouts.containers import DataSet
from mmicl.layouts.embedded import Overflow
from mmicl.layouts.hub_form import is_hub_form, is_hub_name
from mmicl.layouts.questions import Questions
from mmicl.layouts.rows import Row, sound_rows
from mmicl_eval import submissions
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.official import Sizes, parts_of, size_warning
from mmicl_eval.demonstrations import Chooser
from mmicl_eval.questions import Prediction, Question, Trial

GIVEN = "given demonstrations"
"""The name of the one trial of data whose rows all name their own demonstrations."""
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
    hub_task: ClassVar[str] = ""
    """The task of that form's rows, where saved evaluations have another than the layout's."""
    official_parts: ClassVar[tuple[str, ...]] = ()
    """Patterns of parts' names. Where a split has several parts, the first to match chooses."""
    published_sizes: ClassVar[Sizes] = {}
    """They are not inherited, since a subclass is another data set."""

    images: str | None = None
    """Where the images are, if not in their usual place."""
    encoding: str | None = None
    """Of text files that are not Unicode, such as `cp1250`: the data, and predictions to score."""
    layout: dict[str, Any] = {}
    """More settings of the reader, such as `layout.columns.answer=label` or `layout.subset=en`."""
    split: Split | None = None
    """Default: the one that papers report, if the data has it."""
    categories: Annotated[list[str], BeforeValidator(as_list)] = []
    """Ask only the questions of these."""
    pictured: bool = False
    """Ask only the questions that have an image."""
    template: str | None = None
    """The wording of one example, with `{question}` and `{options}`."""
    after_image: str = "."
    """In the `mic` format: the text between a sample's images and its question."""
    show_options: bool = True
    """Off, the options are scored, but the prompt does not list them."""
    demonstrations: str | None = None
    """Other data of the same layout to draw them from. Default: the training split, or, where
    there is none, the other images' questions."""
    pool: int = Field(2000, ge=1)
    """How many random rows the demonstrations are chosen from."""
    selection: SelectionConfig = SelectionConfig()
    block: int | None = Field(None, ge=1)
    """Queries that share one draw of demonstrations, which is then read once."""

    @field_validator("template")
    @classmethod
    def _parses(cls, text: str | None) -> str | None:
        parse_template(text or "")
        return text

    def reader(self, path: str, split: Split) -> Layout:
        return self.read_as(find_layout(self.kind), path, split)

    def read_as(self, layout: type[Layout], path: str, split: Split | None, **more: Any) -> Layout:
        given = {"path": path, "images": self.images, "splits": split and [split]}
        more = {"unanswered": True, "encoding": self.encoding} | more
        return validate(layout, given | more | self.layout, "layout")

    def rows(self, path: str, split: Split) -> Rows:
        reader = self._any_reader(path, split)
        if isinstance(reader, DataSet):
            reader = reader.model_copy(
                update={"parts": parts_of(reader, split, self.official_parts)}
            )
        return reader.rows()

    def _any_reader(self, path: str, split: Split) -> Layout:
        """The benchmark's reader. For a hub form that it does not know, that of plain questions."""
        if not is_hub_form(path):
            return self.reader(path, split)
        named = is_hub_name(path)
        if not issubclass(BUILT_IN.get(getattr(self, "kind", ""), Layout), DataSet):
            plain = self.hub if named else Path(path).is_dir()
            return self.read_as(Questions, path, split) if plain else self.reader(path, split)
        if named and not self.hub:
            raise UserError(f"{path} does not exist.")
        reader = self.reader(path, split)
        return reader.model_copy(update={"task": reader.task or self.hub_task or None})

    def count_questions(self, rows: Sequence[Row]) -> int:
        """The number of questions, as the publisher counts them."""
        return len(rows)

    def size_advice(self) -> str:
        """How to get the published set, for the warning that the data is another."""
        return ""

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

    def trials(self, images: ImageBank) -> list[Trial]:
        split, everything = self._evaluated()
        facts = self.check_size(split, self.count_questions(everything), self.data)
        rows, queries = self._queries(self._eligible(everything), images)
        if not queries:
            raise UserError(f"{self.data} has no usable questions.")
        self._check_template(queries)
        given = {row.id: row.demonstrations for row in rows if row.demonstrations is not None}
        some_free = len(given) < len(rows)
        self._note_unused_shots(len(given), len(rows))
        draws = some_free and max(self.shots) > 0
        wanted = draws or any(given.values())
        others = self._sound(self.demonstrations or self.data, "train") if wanted else []
        if draws and not self.demonstrations and (not others or split == "train"):
            note("There is no other split: demonstrations are questions on other images.")
        fixed = self._named(given, [*others, *everything], images)
        answered = [row for row in others or everything if row.answers] if draws else []
        pool = [*self._open(self._subset(answered, self.pool), images).values()]
        choose = Chooser(
            self.selection if draws else None, queries, pool, fixed, images, self.block
        )
        return [
            Trial(
                f"{shots}-shot" if some_free else GIVEN,
                {
                    "split": split,
                    "demonstrations_from": "train" if others else split,
                    "shots": shots,
                    **facts,
                },
                [
                    replace(self.question(query, shown, repeat), draw=draw)
                    for repeat in range(self.seeds if shots else 1)
                    for query, shown, draw in choose(shots, self.seed + repeat)
                ],
            )
            for shots in (self.shots if some_free else self.shots[:1])
        ]

    def check_size(self, split: Split, size: int, where: object) -> dict[str, Any]:
        """Warn if the data is not a published set. Returns what the results say of that."""
        if not self._sizes:
            return {}
        if (name := self._sizes.get(split, {}).get(size)) is None:
            note(f"{size_warning(self._sizes, split, size, where)} {self.size_advice()}".rstrip())
        return {"split_size": size, "published_set": name}

    @property
    def _sizes(self) -> Sizes:
        return self.published_sizes if "published_sizes" in vars(type(self)) else {}

    def _queries(self, rows: list[Row], images: ImageBank) -> tuple[list[Row], list[Sample]]:
        """The rows to ask and their samples. Under a limit, others replace those left out."""
        drawn = self._subset(rows, self.limit)
        samples = self._open(drawn, images)
        asked = {self.unit(row) for row in drawn if row.id in samples}
        tried = set(map(self.unit, drawn))
        if len(asked) < len(tried):
            spare: dict[str, list[Row]] = {}
            for row in rows:
                if self.unit(row) not in tried:
                    spare.setdefault(self.unit(row), []).append(row)
            rng, missing = random.Random(derive_seed(self.seed, "spare")), len(tried) - len(asked)
            for unit in rng.sample(list(spare.values()), len(spare)):
                samples |= (found := dict(self._samples(unit, images)))
                if not (missing := missing - bool(found)):
                    break
        rows = [row for row in rows if row.id in samples]
        return rows, [samples[row.id] for row in rows]

    def _note_unused_shots(self, fixed: int, total: int) -> None:
        if fixed and "shots" in self.model_fields_set:
            rest = (
                f"applies only to the other {total - fixed:,}" if fixed < total else "is not used"
            )
            note(
                f"{fixed:,} of {total:,} questions name their own demonstrations, so "
                f"shots={','.join(map(str, self.shots))} {rest}."
            )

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
        self, given: Mapping[str, Sequence[str]], rows: list[Row], images: ImageBank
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
        split, everything = self._evaluated()
        self.check_size(split, self.count_questions(everything), self.data)
        samples = (
            row.sample(ImageRef(str(derive_seed(image))) for image in row.pictures)
            for row in self._subset(self._eligible(everything), self.limit)
        )
        return [*map(Prediction.blank, self.asked([self.question(s, ()) for s in samples]))]

    def read_submission(self, path: Path) -> list[Prediction]:
        found = submissions.join(self.blank_predictions(), submissions.read_answers(path), path)
        return submissions.with_numbered_options(found)

    def usual_splits(self) -> tuple[Split, ...]:
        """The splits to try, in order, where the settings name none."""
        return self.splits

    def _evaluated(self) -> tuple[Split, list[Row]]:
        splits = self._chosen_splits()
        for split in splits:
            if rows := self._sound(self.data, split):
                if split != splits[0] and splits[0] in self._sizes:
                    note(f"{self.data} has no {splits[0]} split: asking its {split} split.")
                return split, rows
        raise UserError(f"{self.data} has no {self.split or 'usable'} questions.")

    def _chosen_splits(self) -> tuple[Split, ...]:
        splits = (self.split,) if self.split else self.usual_splits()
        reader = self._any_reader(self.data, splits[0]) if self.layout.get("parts") else None
        if not isinstance(reader, DataSet):
            return splits
        own = {part.split for part in reader.named_parts(reader.parts or ())}
        if not (found := tuple(split for split in splits if split in own or None in own)):
            raise UserError(f"layout.parts names no part of the {self.split} split.")
        return found

    def _sound(self, path: str, split: Split) -> list[Row]:
        """A split's usable rows. They hold no image's bytes, since few of them may be asked."""
        rows = sound_rows(self.rows(path, split), self.problem, hidden_answers=split == "test")
        return list(map(Overflow().lighten, rows))

    def _eligible(self, rows: list[Row]) -> list[Row]:
        known = {row.category for row in rows}
        for name in sorted(set(self.categories) - known):
            raise UserError(f"{self.data} has no category '{name}'. {suggest(name, known)}")
        wanted = set(self.categories) or known
        return [r for r in rows if r.category in wanted and (r.pictures or not self.pictured)]

    def _subset(self, rows: list[Row], count: int | None) -> list[Row]:
        units = list(dict.fromkeys(map(self.unit, rows)))
        if count is None or count >= len(units):
            return rows
        chosen = set(random.Random(derive_seed(self.seed, "subset")).sample(units, count))
        return [row for row in rows if self.unit(row) in chosen]

    def _open(self, rows: list[Row], images: ImageBank) -> dict[str, Sample]:
        return dict(self._samples(track(rows, "Checking images", len(rows)), images))

    def _samples(self, rows: Iterable[Row], images: ImageBank) -> Iterator[tuple[str, Sample]]:
        for row in rows:
            try:
                yield row.id, row.sample(ImageRef(images.add(p)) for p in row.pictures)
            except UserError as error:
                self.problem(f"{row.where}: {error}")
