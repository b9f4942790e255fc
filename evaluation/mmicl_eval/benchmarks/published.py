"""Benchmarks that are rows of a layout."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, field_validator

from mmicl.episodes.prompt import parse_template, suits
from mmicl.episodes.records import Episode, ImageRef, Sample, Template
from mmicl.episodes.schemas import ROWS_FOR_SCHEMA, Schema, json_type, schema_of
from mmicl.episodes.selection import SelectionConfig
from mmicl.episodes.templates import usual_template
from mmicl.io.config import as_list, suggest, validate
from mmicl.io.errors import UserError, note
from mmicl.io.files import derive_seed
from mmicl.io.images.bank import ImageBank
from mmicl.io.progress import track
from mmicl.layouts import BUILT_IN, Layout, find_layout
from mmicl.layouts.base import Rows
from mmicl.layouts.embedded import Overflow
from mmicl.layouts.hub.containers import DataSet
from mmicl.layouts.hub.hub_form import is_hub_form, is_hub_name
from mmicl.layouts.published.questions import Questions
from mmicl.layouts.rows import Row, sound_rows
from mmicl.layouts.source import nest_reader_settings
from mmicl.layouts.splits import Split
from mmicl.models.embedding import Encoding
from mmicl_eval.benchmarks import submissions
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.demonstrations import Chooser, apart_from_queries
from mmicl_eval.benchmarks.leaks import report_left_out, was_trained_on
from mmicl_eval.benchmarks.official import Sizes, parts_of, size_warning
from mmicl_eval.benchmarks.submissions import ReplyFile
from mmicl_eval.metrics.questions import Prediction, Question, Trial

GIVEN = "given demonstrations"
"""The name of the one trial of data whose rows all name their own demonstrations."""
YES_NO = ("yes", "no")
ASK_YES_OR_NO = Template("{question} Answer yes or no. Answer:", kind="yes_no")
_MOST_UNASKED_SHOTS = 16
_SET_ASIDE = 5
"""Of rows without a training split, one in so many is set aside for demonstrations."""


class Published(Benchmark):
    """A subclass names its layout, and changes what differs from plain questions."""

    kind: ClassVar[str]
    splits: ClassVar[tuple[Split, ...]] = ("validation", "test", "train")
    """The first of these that the data has is evaluated."""
    candidates: ClassVar[tuple[str, ...]] = ()
    """The same for every question, where it has no options of its own."""
    hub: ClassVar[str] = ""
    """Its Hugging Face form, if it has one."""
    wording: ClassVar[Template | None] = None
    """Its own, where that of its rows' task will not do. A chat model has a phrase of its kind."""
    official_parts: ClassVar[tuple[str, ...]] = ()
    """Patterns of parts' names. Where a split has several parts, the first to match chooses."""
    published_sizes: ClassVar[Sizes] = {}
    """They are not inherited, since a subclass is another data set."""

    images: str | None = None
    """Where the images are, if not in their usual place."""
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
    """Other data of the same layout to draw them from; naming `--data` itself draws them from the
    other queries. Default: the training split, or else rows that are not asked. For your own data,
    it makes the default of `shots` all its rows, up to 16."""
    pool: int = Field(2000, ge=1)
    """How many random rows the demonstrations are chosen from."""
    selection: SelectionConfig = SelectionConfig()
    block: int | None = Field(None, ge=1)
    """Queries that share one draw of demonstrations, which is then read once."""

    @classmethod
    def expand(cls, values: Any) -> Any:
        return nest_reader_settings(values, cls.model_fields)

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
        return self.reader(path, split)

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
        worded_as = sample if self.show_options else replace(sample, task="vqa")
        usual = self.wording or usual_template(worded_as)
        template = Template(self.template) if self.template else usual
        episode = Episode(sample, tuple(shown), replace(template, after_image=self.after_image))
        return Question(episode, candidates, repeat=repeat)

    def labels(self, rows: Sequence[Row]) -> tuple[str, ...]:
        """The candidates of those of these rows that are only an image and its label."""
        return ()

    def trials(self, images: ImageBank) -> list[Trial]:
        split, everything = self._evaluated()
        facts = self.check_size(split, self.count_questions(everything), self.data)
        rows, samples, left_out = self._queries(self._eligible(everything), images)
        facts |= report_left_out(self.data, left_out, enough_remain=bool(rows))
        if not rows:
            raise UserError(f"{self.data} has no usable questions.")
        given = {row.id: row.demonstrations for row in rows if row.demonstrations is not None}
        some_free = len(given) < len(rows)
        draws = some_free and self._wants_demonstrations
        if draws and given:
            note(
                f"{len(given):,} of {len(rows):,} questions name their own demonstrations, so "
                f"--shots applies only to the other {len(rows) - len(given):,}."
            )
        others = self._other_rows(split) if draws or any(given.values()) else []
        rows, shown_rows = self._divide(rows, everything, others) if draws else (rows, [])
        queries = [samples[row.id] for row in rows]
        self._check_template(queries)
        pool = self._pool(shown_rows, queries, images)
        fixed = self._named(given, [*others, *everything], images)
        encoding = Encoding(self.device, self.precision)
        choose = Chooser(
            self.selection if draws else None, queries, pool, fixed, images, self.block, encoding
        )
        labels = self.labels([*everything, *others])
        usual_schema = self._schema(split, everything, others)

        def question(query: Sample, shown: Sequence[Sample], draw: str, repeat: int) -> Question:
            asked = self.question(query, shown, repeat)
            schema = usual_schema
            if usual_schema and given.get(query.id):
                schema = schema_of(sample.answers[0] for sample in shown)
            episode = replace(asked.episode, fixed=query.id in fixed, schema=schema)
            is_label = query.task == "classification" and not asked.candidates
            candidates = labels if is_label else asked.candidates
            return replace(asked, episode=episode, candidates=candidates, draw=draw)

        counts = self.shots or [max(1, min(len(pool), _MOST_UNASKED_SHOTS))]
        source = others[0].split if others else split
        return [
            Trial(
                f"{shots}-shot" if some_free else GIVEN,
                {"split": split, "demonstrations_from": source, "shots": shots, **facts},
                [
                    question(*chosen, repeat)
                    for repeat in range(self.seeds if shots else 1)
                    for chosen in choose(shots, self.seed + repeat)
                ],
            )
            for shots in (counts if draws else [0])
        ]

    def _schema(self, split: Split, rows: list[Row], others: list[Row]) -> Schema | None:
        """That of JSON answers: of the training rows or demonstrations, or else of `rows`."""
        asked = [row for row in rows if row.answers]
        if self.origin or not (asked or others):
            return None
        wanted = _json_type(first := (asked or others)[0])
        odd = [row for row in asked if _json_type(row) is not wanted]
        if odd:
            note(f"{odd[0].where}: only some of the answers are JSON, so all are scored as text.")
        if odd or not wanted:
            return None
        others = [row for row in others or self._other_rows(split) if row.answers]
        for row in others if self.layout.get("answer_form") != "text" else ():
            if _json_type(row) is not wanted and not row.turns:  # A chat may hold any answer.
                raise UserError(
                    f"{row.where}: its answer is not of the same form as the JSON of "
                    f"{first.where}. To read every answer as text, set answer_form=text."
                )
        alike = [row for row in others if _json_type(row) is wanted] or asked
        return schema_of(row.answers[0] for row in alike[:ROWS_FOR_SCHEMA])

    def without_effect(self, trials: Sequence[Trial]) -> dict[str, str]:
        reasons, questions = super().without_effect(trials), trials[-1].questions
        if not trials[-1].setting["shots"]:
            names = ["pool", "selection", "block"]
            if not any(question.episode.demonstrations for question in questions):
                names.append("demonstrations")
            reasons |= dict.fromkeys(
                names, "no demonstrations are drawn. Set --shots, or leave it out"
            )
        if trials[-1].name == GIVEN:
            reasons["shots"] = (
                "every question names its own demonstrations, so --shots cannot apply. Leave out "
                "--shots, or the demonstrations column"
            )
        if not self.show_options and not any(
            q.candidates not in ((), self.candidates) for q in questions
        ):
            reasons["show_options"] = "no question has options. Leave it out"
        return reasons

    @property
    def _wants_demonstrations(self) -> bool:
        if self.shots is None:
            return bool(self.demonstrations and not self.origin)
        return max(self.shots) > 0

    @property
    def _draws_from_queries(self) -> bool:
        """Whether the user has named the evaluated data as that of the demonstrations too."""
        named = self.demonstrations
        return bool(named) and Path(named or "").resolve() == Path(self.data).resolve()

    def _other_rows(self, split: Split) -> list[Row]:
        """The rows that are meant as demonstrations, if there are any."""
        if not self.demonstrations:
            return [] if split == "train" else self._sound(self.data, "train")
        splits: list[Split] = ["train", split, "validation", "test"]
        for other in dict.fromkeys(splits):
            if rows := self._sound(self.demonstrations, other):
                return rows
        raise UserError(f"demonstrations: {self.demonstrations} has no usable rows.")

    def _divide(
        self, asked: list[Row], everything: list[Row], others: list[Row]
    ) -> tuple[list[Row], list[Row]]:
        """The rows to ask, and the rows to draw their demonstrations from.

        Without `others`, those are the split's unasked rows. Where these are too few, some of the
        user's own rows are set aside. A published benchmark stays whole.
        """
        if others:
            return asked, others
        shots, spare = max(self.shot_counts), _apart_from(asked, everything)
        is_subset = self.limit is not None and len(asked) >= self.limit
        wanted = shots if is_subset else max(shots, min(len(everything) // _SET_ASIDE, self.pool))
        if len(spare) >= (shots if self.origin else wanted):
            return asked, spare
        clusters: dict[object, list[Row]] = {}
        for row in [] if self.origin else asked:
            if row.demonstrations is None:
                clusters.setdefault(row.group or row.pictures or self.unit(row), []).append(row)
        rng, aside = random.Random(derive_seed(self.seed, "aside")), set[str]()
        for cluster in rng.sample(list(clusters.values()), len(clusters)):
            if len(spare) + len(aside) < wanted:
                aside.update(row.id for row in cluster)
        kept = [row for row in asked if row.id not in aside]
        if not kept or len(spare := _apart_from(kept, everything)) < shots:
            raise UserError(
                f"{self.data} has no training split, and no {shots} rows to spare as "
                "demonstrations. Give them with demonstrations=PATH. To draw them from the other "
                f"queries, set demonstrations={self.data}"
            )
        note(
            f"{self.data} has no training split, so {len(aside):,} of its rows are set aside as "
            "demonstrations, and not asked."
        )
        return kept, spare

    def _pool(self, rows: list[Row], queries: list[Sample], images: ImageBank) -> list[Sample]:
        """What demonstrations are drawn from. It has no query's image, unless the user asks."""
        answered = self._subset([row for row in rows if row.answers], self.pool)
        pool = list(self._open(answered, images).values())
        if not pool or self._draws_from_queries:
            return pool
        if not (apart := apart_from_queries(pool, queries, images)):
            raise UserError(
                f"Every demonstration from {self.demonstrations or self.data} repeats a query or "
                "its image. Give others with demonstrations=PATH. To draw them from the other "
                f"queries, set demonstrations={self.data}"
            )
        return apart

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

    def _queries(
        self, rows: list[Row], images: ImageBank
    ) -> tuple[list[Row], dict[str, Sample], int]:
        """The rows to ask, their samples by id, and how many others had a training image.

        Under a limit, others replace those that are left out.
        """
        trained = []

        def unseen(opened: Iterable[tuple[str, Sample]]) -> Iterator[tuple[str, Sample]]:
            for name, sample in opened:
                if was_trained_on(sample, images, self._left_out):
                    trained.append(name)
                else:
                    yield name, sample

        drawn = self._subset(rows, self.limit)
        samples = dict(unseen(self._samples(track(drawn, "Checking images", len(drawn)), images)))
        asked = {self.unit(row) for row in drawn if row.id in samples}
        tried = set(map(self.unit, drawn))
        if missing := len(tried) - len(asked):
            spare: dict[str, list[Row]] = {}
            for row in rows:
                if self.unit(row) not in tried:
                    spare.setdefault(self.unit(row), []).append(row)
            rng = random.Random(derive_seed(self.seed, "spare"))
            for unit in rng.sample(list(spare.values()), len(spare)):
                if usable := dict(unseen(self._samples(unit, images))):
                    samples |= usable
                    missing -= 1
                if not missing:
                    break
        return [row for row in rows if row.id in samples], samples, len(trained)

    def _check_template(self, queries: list[Sample]) -> None:
        """One that does not suit a question gives way to a plain wording, but not for all."""
        if self.template:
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
        samples = self._open([row for row in rows if row.id in named], images)
        for name in sorted(named - samples.keys()):
            raise UserError(
                f"{self.data}: the demonstration '{name}' is not the id of a usable row."
            )
        return {query: [samples[name] for name in names] for query, names in given.items()}

    def blank_predictions(self) -> list[Prediction]:
        """Every question's record, from the annotations alone."""
        if not self.data:
            raise UserError("A file in the official format has no answers in it. Give --data.")
        split, everything = self._evaluated()
        self.check_size(split, self.count_questions(everything), self.data)
        if self._left_out:
            rows, _, left_out = self._queries(self._eligible(everything), ImageBank())
            report_left_out(self.data, left_out, enough_remain=bool(rows))
        else:
            rows = self._subset(self._eligible(everything), self.limit)
        if max(self.shot_counts) and any(row.demonstrations is None for row in rows):
            rows, _ = self._divide(rows, everything, self._other_rows(split))
        samples = (
            row.sample(ImageRef(str(derive_seed(image))) for image in row.pictures) for row in rows
        )
        return [*map(Prediction.blank, self.asked([self.question(s, ()) for s in samples]))]

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        return submissions.join(self.blank_predictions(), file.answers(), file.path)

    def usual_splits(self) -> tuple[Split, ...]:
        """The splits to try, in order, where the settings name none."""
        return self.splits

    def _evaluated(self) -> tuple[Split, list[Row]]:
        splits = self._chosen_splits()
        for split in splits:
            if rows := self._answerable(self._sound(self.data, split)):
                if split != splits[0] and splits[0] in self._sizes:
                    note(f"{self.data} has no {splits[0]} split: asking its {split} split.")
                return split, rows
        raise UserError(f"{self.data} has no {self.split or 'usable'} questions.")

    def _answerable(self, rows: list[Row]) -> list[Row]:
        """Those whose replies can be judged. A test split may hide all answers, but not some."""
        has_answers, kept = any(row.answers for row in rows), []
        for row in rows:
            if has_answers and not row.answers:
                self.problem(f"{row.where}: '{row.id}' has no answer, though other rows have one")
            elif len(row.options) > 1 and len(set(row.options)) == 1:
                self.problem(
                    f"{row.where}: its options are all '{row.options[0]}', so any would be right. "
                    "An option that is an image is written {image_0}, {image_1} and so on"
                )
            else:
                kept.append(row)
        return kept

    def _chosen_splits(self) -> tuple[Split, ...]:
        splits = (self.split,) if self.split else self.usual_splits()
        reader = self._any_reader(self.data, splits[0]) if self.layout.get("parts") else None
        if not isinstance(reader, DataSet):
            return splits
        own = {part.split for part in reader.named_parts(reader.parts or ())}
        if not (named := tuple(split for split in splits if split in own or None in own)):
            raise UserError(f"layout.parts names no part of the {self.split} split.")
        return named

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


def _json_type(row: Row) -> type | None:
    return None if row.options else json_type(row.task, row.answers)


def _apart_from(asked: Sequence[Row], rows: Sequence[Row]) -> list[Row]:
    """The rows that are not asked, and name no image of one that is."""
    ids, sources = {row.id for row in asked}, {image for row in asked for image in row.pictures}
    return [r for r in rows if r.answers and r.id not in ids and sources.isdisjoint(r.pictures)]
