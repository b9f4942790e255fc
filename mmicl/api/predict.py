"""Answering images, or a table that has no answers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from mmicl.api.arguments import PathLike, Settings, as_schema, as_text, gather, workflow
from mmicl.api.freeing import freeing_models
from mmicl.api.in_memory import Data, as_path
from mmicl.api.shared.answering import Answerer, Query, queries_of
from mmicl.api.shared.inputs import ReaderSettings, open_inputs, own_paths
from mmicl.api.shared.models import Model, ModelSettings, find_model
from mmicl.api.shared.predictions import PredictionFile, SpooledRows
from mmicl.api.shared.results import Stored, data_frame
from mmicl.classifier.examples import resolve_shared
from mmicl.classifier.queries import check_reader
from mmicl.episodes.prompt import suits
from mmicl.episodes.records import ImageRef, Template
from mmicl.episodes.replies import Decoding
from mmicl.io.config import validate
from mmicl.io.errors import UserError, note
from mmicl.io.progress import Progress
from mmicl.layouts.tables.answers import AnswerForm
from mmicl.predictors.base import Predictor
from mmicl.ways.asking import decoding_of, is_scored
from mmicl.ways.examples import ExampleSet
from mmicl.ways.folder import find_way, open_example_set
from mmicl.ways.way import Way, WaySettings, names_encoder

if TYPE_CHECKING:
    from pandas import DataFrame

_OF_WRITING = ("max_new_tokens", "temperature", "top_p", "top_k", "stop")


def _one_or_more(texts: Any) -> Any:
    return [texts] if isinstance(texts, str) else texts


class Predicting(ModelSettings, ReaderSettings, WaySettings):
    """The settings of `mmicl predict`."""

    seed: int = 0
    """Decides a draw of examples, and the tokens that a temperature draws."""
    max_new_tokens: int | None = Field(None, ge=1)
    """The longest reply. Default: twice the bytes of the examples' longest answer, and at least
    256; without examples, 512."""
    temperature: float = Field(0, ge=0)
    """0 takes the likeliest token each time. Above that, tokens are drawn."""
    top_p: float = Field(1, gt=0, le=1)
    """Draw only from the likeliest tokens that together have this probability."""
    top_k: int | None = Field(None, ge=1)
    """Draw only from so many of the likeliest tokens."""
    stop: Annotated[list[str], BeforeValidator(_one_or_more)] = []
    """A text, or a list of texts, that ends a reply and is left out of it."""
    constrain: bool = True
    """Hold replies to the schema of the examples' answers, where the model can be."""
    answer_form: AnswerForm | None = None
    """What the examples' answers are. Default: what most of them are."""


@dataclass(frozen=True)
class Predictions(Stored):
    path: Path | str
    """The file, or "" if none was asked for."""
    _rows: SpooledRows = field(repr=False)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """For each query: `image`, `prediction`, `examples`, `cut` and `error`."""
        return list(self._rows)

    @property
    def predictions(self) -> list[Any]:
        """For each query. `None` is one that could not be asked."""
        return [row["prediction"] for row in self._rows]

    def to_pandas(self) -> "DataFrame":
        return data_frame(self.rows)

    def to_dict(self) -> dict[str, Any]:
        return {"rows": self._rows.count, "errors": self._rows.errors, "cut": self._rows.cut}

    def __str__(self) -> str:
        rows = self._rows
        text = f"Answered {rows.count - rows.errors:,} of {rows.count:,} rows."
        if rows.errors:
            text += f" For the other {rows.errors:,}, see the column error."
        if rows.cut:
            text += f" Replies that were cut at max_new_tokens: {rows.cut:,}."
        return text


@workflow
@freeing_models
def predict(
    inputs: "Data | Sequence[Any]",
    model: Model,
    out: PathLike | None = None,
    *,
    examples: "Data | None" = None,
    schema: PathLike | Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Predictions:
    """Answer images or a table's rows, or carry on with that, as `mmicl predict` does.

    `inputs` is a path or a table in memory, or a list of paths or images. `schema` is a JSON
    Schema, its text or its file. It takes the place of the examples' own.
    """
    values = gather(overrides, settings)
    schema = as_schema(values.pop("schema", None) if schema is None else schema)
    config = validate(Predicting, values)
    file = None if out is None else PredictionFile(Path(as_text("out", out)))
    chosen = find_model(model, values)
    with ExitStack() as stack:
        if file:
            stack.enter_context(file.claim())
        reader = config.reader
        given = open_inputs("inputs", inputs, reader, stack)
        sources = [each.source for each in given if each.source]
        example_set = None
        if examples is not None:
            path = stack.enter_context(as_path("examples", examples, reader))
            example_set = _read_examples(path, config, sources)
        elif config.answer_form:
            raise UserError("answer_form describes the examples. Give --examples, or leave it out.")
        check_reader(reader, sources)
        way = _way_of(chosen.way, example_set, values)
        count = _check_queries(queries_of(given, reader), way, values)
        _check_decoding(config, way, schema)
        if file:
            file.check_inputs(own_paths(given))
        predictor = chosen.load()
        if encoding := predictor.encoding:
            is_chosen = (chosen.way and chosen.way.shots) or names_encoder(config.selection)
            way = replace(way, encoding=encoding) if is_chosen else way.by_own_features(encoding)
        answerer = Answerer(predictor, way, _decoding(predictor, way, config, schema))
        rows = _answer(answerer, queries_of(given, reader), count, file)
    return Predictions(file.path if file else "", rows)


def _answer(
    answerer: Answerer, queries: Iterable[Query], count: int, file: PredictionFile | None
) -> SpooledRows:
    if file:
        file.begin(answerer.fingerprint)
        if file.saved:
            note(f"Carrying on from {len(file.saved):,} saved answers.")
    rows = SpooledRows()
    with Progress("Answering", count) as progress:
        for row in answerer.rows(queries, file):
            rows.add(row)
            progress.advance()
    if answerer.shortened:
        note(
            f"{answerer.shortened:,} prompts lost examples to fit the model. model.max_tokens and "
            "model.max_images set its limits."
        )
    if file:
        file.write(rows, answerer.unused, list((answerer.schema or {}).get("properties", ())))
    return rows


def _read_examples(path: str, config: Predicting, sources: list[Path]) -> ExampleSet | None:
    """A source that the reader's settings apply to is added to `sources`."""
    if find_way(path):
        return open_example_set(path)
    sources.append(Path(path))
    source = resolve_shared(path, config.reader)
    settings = {**source.settings, "kind": source.kind, "answer_form": config.answer_form}
    return ExampleSet.of_source(path, settings)


def _way_of(stored: Way | None, examples: ExampleSet | None, values: Settings) -> Way:
    changes = {key: value for key, value in values.items() if key in WaySettings.model_fields}
    if stored and stored.method == "classifier" and examples:
        raise UserError("The classifier has its own examples. Leave out --examples.")
    way = (stored or Way()).changed(changes, examples)
    way.require_examples()
    return way


def _check_queries(queries: Iterator[Query], way: Way, given: Settings) -> int:
    """Refuse what would leave the answers meaningless, or has no effect. Returns their number."""
    examples = way.examples.samples
    needs_question = examples and not way.question and all(each.question for each in examples)
    count, takes_question, takes_template = 0, False, False
    for query in queries:
        count += 1
        if query.error:
            continue
        sample = replace(query.sample, images=(ImageRef(""),) * len(query.images))
        if not (sample.question or sample.turns):
            takes_question = True
            if needs_question and way.method == "model":
                raise UserError(
                    f"Each example has its own question, and {query.columns['image']} has none. "
                    "Give question=TEXT, or a table with a column question."
                )
        if way.method == "classifier" and len(query.images) != 1:
            raise UserError(f"The classifier labels one image, and the row '{sample.id}' has more.")
        takes_template |= suits(Template(way.template or ""), way.with_question(sample))
    if "question" in given and not takes_question:
        raise UserError("question has no effect: every row has its own. Leave it out.")
    if "template" in given and not takes_template:
        raise UserError(
            "The template suits no query. It needs {question} and {options} just where the "
            "queries have them."
        )
    return count


def _check_decoding(config: Predicting, way: Way, schema: Mapping[str, Any] | None) -> None:
    """Refuse, before a model loads, the settings that have no effect."""
    changed = config.model_dump(exclude_defaults=True).keys() | ({"schema"} if schema else set())
    if way.method != "model":
        for name in sorted(changed & {*_OF_WRITING, "constrain", "schema"}):
            raise UserError(f"{name} has no effect: the way {way.method} writes no reply.")
    if not config.constrain and (schema is not None or way.schema is None):
        raise UserError("constrain=false frees a reply from the examples' schema. Leave it out.")
    if "seed" in changed and not (config.temperature or way.draws_examples):
        raise UserError("seed has no effect: nothing is drawn at random. Leave it out.")
    held_to = schema or (way.schema if config.constrain else None)
    if config.stop and held_to and not schema:
        raise UserError("stop could cut the JSON short. Leave it out, or set constrain=false.")
    Decoding(**_writing(config), schema=held_to).refuse_without_effect()


def _writing(config: Predicting) -> dict[str, Any]:
    settings = config.model_dump(include={*_OF_WRITING}, exclude_none=True)
    return settings | ({"seed": config.seed} if config.temperature else {})


def _decoding(
    predictor: Predictor, way: Way, config: Predicting, schema: Mapping[str, Any] | None
) -> Decoding:
    held = way if config.constrain else replace(way, schema=None)
    decoding = decoding_of(predictor, held, **_writing(config), schema=schema)
    predictor.check(decoding)
    if config.max_new_tokens and way.labels and is_scored(predictor, decoding):
        raise UserError("max_new_tokens has no effect: the examples' labels are scored.")
    return decoding
