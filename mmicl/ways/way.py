"""A way of answering in memory, and the episode that it makes of a query."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from mmicl.episodes.prompt import parse_template
from mmicl.episodes.records import Episode, Sample, Template, escape_mentions
from mmicl.episodes.replies import REPLY_TOKENS
from mmicl.episodes.schemas import Schema, schema_of
from mmicl.episodes.selection import SelectionConfig
from mmicl.episodes.templates import usual_template
from mmicl.io.config import Section, merge, validate
from mmicl.io.errors import UserError
from mmicl.io.files import fingerprint
from mmicl.io.images.bank import ImageBank
from mmicl.models.embedding import Encoding, own_encoder
from mmicl.ways.choosing import ExampleChooser
from mmicl.ways.examples import ExampleSet, closed_labels

Method = Literal["model", "nearest_example", "classifier"]
FIXED = "fixed"
ALL_SHOWN, USUAL_SHOTS = 8, 4
"""Up to the first number of examples, all are shown. Of more, the second number are retrieved."""
_LEAST_REPLY_TOKENS = 256
_GIVE_THEM = "Give them with --examples, or in an evaluation or an audit with demonstrations=PATH"


class WaySettings(Section):
    """How a query is put to a model."""

    question: str = ""
    """Asked of every image that has no question of its own. Default: the examples', if they all
    have the same."""
    template: str | None = None
    """The wording of one example, with `{question}` and `{options}`."""
    shots: int | None = Field(None, ge=0)
    """Examples before each query. Default: all, where there are at most 8, and otherwise 4."""
    selection: SelectionConfig | None = None
    """How they are chosen. `fixed` takes the first ones; `random` and `balanced` make one draw for
    all queries; `rices` retrieves the nearest, and shows the very nearest last. Default: `fixed`
    where all are shown, and otherwise `rices`."""
    seed: int = 0
    """Decides a draw of examples."""

    @field_validator("selection", mode="before")
    @classmethod
    def _fixed_is_none(cls, selection: Any) -> Any:
        return None if selection in (FIXED, {"method": FIXED}) else selection

    @field_validator("template")
    @classmethod
    def _parses(cls, text: str | None) -> str | None:
        parse_template(text or "")
        return text


@dataclass(frozen=True)
class Way:
    """`make_way` gives one from examples, and `read_way` from a folder."""

    method: Method = "model"
    """`nearest_example` repeats that example's answer, and `classifier` is `mmicl classify`."""
    model: str = ""
    """What to load. The nearest example needs none."""
    model_settings: Mapping[str, Any] = field(default_factory=dict)
    classifier_settings: Mapping[str, Any] = field(default_factory=dict)
    question: str = ""
    template: str | None = None
    shots: int = 0
    selection: SelectionConfig | None = None
    """Without one, the first examples are shown."""
    seed: int = 0
    task: str = ""
    """That of the examples. Without it, a query is worded for its own."""
    schema: Schema | None = None
    """The JSON Schema of the answers, where they are objects or lists."""
    labels: tuple[str, ...] = ()
    """The answers, where they are a closed set."""
    reply_tokens: int = REPLY_TOKENS
    """Room for any answer like the examples'."""
    examples: ExampleSet = field(default_factory=ExampleSet, repr=False)
    folder: Path | None = None
    """Where it was read from."""
    encoding: Encoding = field(default=Encoding(), repr=False, compare=False)
    """What retrieval can share with the model that answers."""

    def episodes(self, queries: Sequence[Sample], images: ImageBank) -> list[Episode]:
        """What a model is shown for each query. The examples' images go into `images`."""
        self.require_examples()
        asked = [self.with_question(query) for query in queries]
        shown: list[list[Sample]] = [[] for _ in asked]
        if self.shots and asked:
            shown = self._chooser.choose(asked, images, self.shots, self.seed)
        return [
            Episode(query, tuple(samples), self._template_for(query), schema=self.schema)
            for query, samples in zip(asked, shown, strict=True)
        ]

    def candidates(self, query: Sample) -> tuple[str, ...]:
        """The answers that a query can have, or none if it is open."""
        return query.options or self.labels

    def require_examples(self) -> None:
        if not self.examples and (self.shots or self.method == "classifier"):
            raise UserError(
                f"{self.folder or 'This way'} answers from examples, and holds none. {_GIVE_THEM}."
            )

    def changed(self, settings: Mapping[str, Any], examples: ExampleSet | None = None) -> "Way":
        """With some of `WaySettings` changed, and perhaps with other examples."""
        if not settings and examples is None:
            return self
        way = self if examples is None else self._with_facts_of(examples)
        own: dict[str, Any] = {"question": way.question, "template": way.template, "seed": way.seed}
        if self.shots or examples is None:
            own["shots"] = self.shots if examples is None else min(self.shots, len(examples))
        changes = dict(settings)
        if "selection" in changes:
            changes["selection"] = SelectionConfig.expand(changes["selection"])
        if self.shots and not self._is_chosen_otherwise(changes.get("selection")):
            own["selection"] = selection_settings(self.selection)
        way = way._with_settings(merge(own, changes))
        way._refuse_without_effect(settings)
        return way

    def by_own_features(self, encoding: Encoding) -> "Way":
        """Retrieving with the model that answers, if it is a chat model and the answers are open.

        It is for a way whose encoder nobody has chosen.
        """
        way = replace(self, encoding=encoding)
        is_retrieved = self.shots and self.selection and self.selection.encoders
        if not (is_retrieved and encoding.vision) or self.task == "classification":
            return way
        return way.changed({"selection": own_encoder(encoding.vision.tokens.config)})

    @property
    def draws_examples(self) -> bool:
        """Whether `seed` can decide which are shown."""
        return bool(self.shots and self.selection and not self.selection.encoders)

    @property
    def fingerprint(self) -> str:
        """Changes whenever one model would be asked something else."""
        texts = [self.method, self.question, self.template, self.task, self.schema, self.labels]
        choice = [self.shots, selection_settings(self.selection), self.seed]
        return fingerprint([texts, choice, self.examples.digest])

    def _is_chosen_otherwise(self, selection: Any) -> bool:
        """Whether a change names another method, to which this one's encoders do not apply."""
        own = self.selection.method if self.selection else FIXED
        return isinstance(selection, dict) and selection.get("method", own) != own

    def _with_settings(self, values: Mapping[str, Any]) -> "Way":
        settings, count = validate(WaySettings, dict(values)), len(self.examples)
        shots, selection = settings.shots, settings.selection
        if shots is None:
            usual = count if count <= ALL_SHOWN else USUAL_SHOTS
            shots = {"model": usual, "nearest_example": 1, "classifier": 0}[self.method]
        is_retrieved = self.method == "nearest_example" or 0 < shots < count
        if "selection" not in values and is_retrieved:
            has_images = any(sample.images for sample in self.examples.samples)
            selection = SelectionConfig(method="rices" if has_images else "random")
        return replace(
            self,
            question=settings.question,
            template=settings.template,
            shots=shots,
            selection=selection,
            seed=settings.seed,
        )

    def _refuse_without_effect(self, given: Mapping[str, Any]) -> None:
        if self.method == "classifier":
            for name in sorted(given.keys() - {"seed"}):
                raise UserError(f"{name} has no effect on the classifier. Leave it out.")
        if self.method == "nearest_example":
            for name in sorted(given.keys() & {"question", "template"}):
                raise UserError(f"{name} has no effect on the nearest example. Leave it out.")
        if "shots" in given and self.shots > (count := len(self.examples)):
            advice = f"only {count:,}. Lower it" if count else f"none. {_GIVE_THEM}"
            raise UserError(f"shots={self.shots} needs as many examples, and there are {advice}.")
        if "selection" in given and not self.shots:
            raise UserError("selection has no effect: no examples are shown. Leave it out.")

    def _with_facts_of(self, examples: ExampleSet) -> "Way":
        """With these examples, and what they say of the answers."""
        samples = examples.samples
        open_ones = [sample for sample in samples if not sample.options]
        tasks = Counter(sample.task for sample in open_ones)
        questions = {sample.question if sample.links == "none" else "" for sample in samples}
        longest = max((len(sample.answers[0].encode()) for sample in samples), default=0)
        labelled = [sample.answers for sample in samples if sample.task == "classification"]
        return replace(
            self,
            examples=examples,
            task=max(tasks, key=tasks.__getitem__, default=""),
            question=(questions.pop() if len(questions) == 1 else "") or self.question,
            schema=schema_of([sample.answers[0] for sample in open_ones]) if open_ones else None,
            labels=closed_labels(labelled),
            # No token is shorter than a byte.
            reply_tokens=max(_LEAST_REPLY_TOKENS, 2 * longest) if samples else REPLY_TOKENS,
        )

    @cached_property
    def _chooser(self) -> ExampleChooser:
        samples = [self.with_question(sample) for sample in self.examples.samples]
        return ExampleChooser(
            ExampleSet(samples, self.examples.images),
            self.selection,
            replace(self.encoding, stored=self.examples.folder),
        )

    def with_question(self, sample: Sample) -> Sample:
        """A sample that has no question of its own is asked the way's."""
        if sample.question or sample.turns or not self.question:
            return sample
        is_linked = sample.links != "none"
        return replace(
            sample, question=escape_mentions(self.question) if is_linked else self.question
        )

    def _template_for(self, query: Sample) -> Template:
        if self.template:
            return Template(self.template)
        task = self.task or query.task
        if task == "caption" and query.question:  # The question says what to write.
            task = "plain"
        return usual_template(replace(query, task=task))


def selection_settings(selection: SelectionConfig | None) -> dict[str, Any] | None:
    """Those that decide the choice. Its encoders are named, so that no new default changes it."""
    if not selection:
        return None
    encoders = dict(zip(("image_encoder", "text_encoder"), selection.encoders, strict=False))
    return {"method": selection.method} | encoders | selection.model_dump(exclude_defaults=True)


def names_encoder(selection: SelectionConfig | None) -> bool:
    given = selection.model_fields_set if selection else set()
    return not given.isdisjoint(("image_encoder", "image_settings"))


def make_way(
    examples: ExampleSet | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    method: Method = "model",
) -> Way:
    """`settings` are `WaySettings`. The examples decide the task, the schema and the defaults."""
    return Way(method).changed(settings or {}, examples or ExampleSet())
