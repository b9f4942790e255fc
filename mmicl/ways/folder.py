"""A way of answering as a folder: `way.json`, its examples, and any weights that were trained.

The folder is whole, so it can be moved. It names only base models, as a checkpoint does, and
never code, an endpoint or another file outside it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field, field_serializer, field_validator

from mmicl.episodes.replies import REPLY_TOKENS
from mmicl.episodes.selection import SelectionConfig
from mmicl.io.config import MODEL_ORIGINS, validate
from mmicl.io.errors import UserError
from mmicl.io.files import Folder, link_or_copy, to_json, write_bytes
from mmicl.layouts.rows import Row
from mmicl.models import checkpoint as stored
from mmicl.models.checkpoint import WAY_INFO, WAY_MODEL
from mmicl.models.config import ModelConfig
from mmicl.models.embedding import ChatEmbedder, Encoding, image_embedder
from mmicl.outputs.owning import new_folder
from mmicl.outputs.receipts import RECEIPT
from mmicl.ways.examples import ExampleSet
from mmicl.ways.way import Method, Way, WaySettings, make_way, selection_settings

FORMAT = "mmicl-way"
EXAMPLES = "examples"
MAX_RECORD_BYTES = 16 << 20
THIS_FOLDER, OWN_WEIGHTS = ".", f"./{WAY_MODEL}"
"""As `model`: an export that the record lies in, and the trained weights beside the record."""
_CHECKPOINT_FILES = (stored.INFO, stored.WEIGHTS, stored.TRAINING_IMAGES)


class _Record(WaySettings):
    """What `way.json` holds. But for the last two, its fields are those of `Way`."""

    method: Method = "model"
    model: str = ""
    model_settings: dict[str, Any] = {}
    classifier_settings: dict[str, Any] = {}
    shots: int = Field(0, ge=0)
    task: str = ""
    labels: tuple[str, ...] = ()
    reply_tokens: int = Field(REPLY_TOKENS, ge=1)
    answer_schema: dict[str, Any] | None = None
    examples: str = ""
    """The digest of their listing, if the folder holds them."""

    @field_validator("selection")
    @classmethod
    def _names_no_code(cls, selection: SelectionConfig | None) -> SelectionConfig | None:
        if selection and selection.is_own:
            raise ValueError(
                f"a way's folder may not name code to run, as '{selection.method}' does. Give "
                "that setting with each command"
            )
        return selection

    @field_serializer("selection")
    def _as_it_decides(self, selection: SelectionConfig | None) -> dict[str, Any] | None:
        return selection_settings(selection)

    @field_validator("model")
    @classmethod
    def _is_own_or_a_base(cls, model: str) -> str:
        is_relative = model.startswith(".") or ".." in Path(model).parts
        if "://" in model or (is_relative and model not in (THIS_FOLDER, OWN_WEIGHTS)):
            raise ValueError(f"a way's folder may name a base model or its own, but not {model}")
        return model

    @field_validator("model_settings")
    @classmethod
    def _only_change_the_model(cls, settings: dict[str, Any]) -> dict[str, Any]:
        for key in sorted(settings.keys() - (ModelConfig.model_fields.keys() - MODEL_ORIGINS)):
            raise ValueError(f"a way's folder may not set model.{key}. Give it with each command")
        return settings


_SHARED_FIELDS = _Record.model_fields.keys() - {"answer_schema", "examples"}


def write_way(
    out: str | Path,
    model: str | Path = "",
    examples: str | Path | Sequence[Row] | ExampleSet | None = None,
    *,
    method: Method = "model",
    model_settings: Mapping[str, Any] | None = None,
    classifier_settings: Mapping[str, Any] | None = None,
    reader: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Way:
    """Store a way in a folder of its own, unless that holds the very same. Returns it as stored.

    `examples` are a source that a build reads, with the settings `reader`; or rows; or another
    way's folder, whose copy is then shared. A way that shows none holds none. `settings` are
    `WaySettings`.
    """
    out = Path(out)
    if (method == "nearest_example") == bool(model):
        raise UserError("The nearest example takes no model, and every other way needs one.")
    way = replace(
        make_way(open_example_set(examples, reader), settings, method=method),
        model_settings=model_settings or {},
        classifier_settings=classifier_settings or {},
    )
    way.require_examples()
    if method == "model" and not way.shots:  # It keeps what they say of the answers.
        way = replace(way, examples=ExampleSet())
    checkpoint = None
    if model and stored.is_ours(Path(model)):
        checkpoint, model = stored.find_checkpoint(Path(model)), OWN_WEIGHTS
    elif model and Path(model).is_dir():
        model = Path(model).resolve()
    if not _holds(out, _record(way, str(model)), checkpoint):
        with new_folder(out) as folder:
            if checkpoint:
                _take_in(checkpoint, folder / WAY_MODEL)
            add_way(folder, way, str(model))
            _store_vectors(way, folder / EXAMPLES)
    return read_way(out)


def add_way(folder: Path, way: Way, model: str = THIS_FOLDER, *, examples: bool = True) -> None:
    """Write a way into a folder that is being made, such as an export."""
    if not examples:
        way = replace(way, examples=ExampleSet())
    record = _record(way, model)
    if way.examples:
        way.examples.write(folder / EXAMPLES)
    head = {"format": FORMAT, "version": 1}
    write_bytes(folder / WAY_INFO, to_json(head | record.model_dump(mode="json")))


def find_way(name: str | Path) -> Way | None:
    """The way that a model's name stands for: its folder, or a recipe's output that chose it."""
    try:
        folder = stored.recipe_product(Path(name))
        is_way = (folder / WAY_INFO).is_file()
    except OSError:  # A URL may be too long for a path.
        return None
    return read_way(folder) if is_way else None


def read_way(folder: str | Path) -> Way:
    folder = stored.recipe_product(Path(folder))
    record = _read_record(folder)
    fields = {name: getattr(record, name) for name in _SHARED_FIELDS}
    if record.model in (THIS_FOLDER, OWN_WEIGHTS):
        fields["model"] = str(folder.absolute() / record.model)
    if record.selection and record.selection.image_encoder == THIS_FOLDER:
        own = {"image_encoder": str(folder.absolute())}
        fields["selection"] = record.selection.model_copy(update=own)
    if record.examples:
        fields["examples"] = ExampleSet.read(folder.absolute() / EXAMPLES)
        if fields["examples"].digest != record.examples:
            raise UserError(f"{folder / EXAMPLES} was altered. Copy the way's folder again, whole.")
    return Way(**fields, schema=record.answer_schema, folder=folder)


def open_example_set(
    examples: str | Path | Sequence[Row] | ExampleSet | None,
    reader: Mapping[str, Any] | None = None,
) -> ExampleSet | None:
    """From a source, rows, or the folder of a way."""
    if examples is None or isinstance(examples, ExampleSet):
        return examples
    if not isinstance(examples, str | Path):
        return ExampleSet.of_rows(examples)
    if not (way := find_way(examples)):
        return ExampleSet.of_source(examples, reader)
    if not way.examples:
        raise UserError(f"{examples} holds no examples. Give a table or a folder of them.")
    return way.examples


def _read_record(folder: Path) -> _Record:
    path = folder / WAY_INFO
    if not path.is_file():
        raise UserError(f"{folder} is no way of answering: it has no {WAY_INFO}.")
    if path.stat().st_size > MAX_RECORD_BYTES:
        raise UserError(f"{path} is larger than the {MAX_RECORD_BYTES >> 20} MB that it may have.")
    values = Folder(folder).read_record(WAY_INFO, FORMAT)
    del values["format"], values["version"]
    record = validate(_Record, values, path)
    if not record.model and record.method != "nearest_example":
        raise UserError(f"{path} is damaged: it names no model.")
    return record


def _record(way: Way, model: str) -> _Record:
    values = {name: getattr(way, name) for name in _SHARED_FIELDS} | {
        "model": model,
        "answer_schema": way.schema,
        "examples": way.examples.digest if way.examples else "",
    }
    return validate(_Record, values, "The way cannot be stored")


def _store_vectors(way: Way, folder: Path) -> None:
    """A chat model would take minutes to encode the examples, before its first answer."""
    selection = way.selection
    if (
        not (selection and way.examples)
        or selection.image_encoder == SelectionConfig().image_encoder
    ):
        return
    encoding = Encoding(stored=folder)
    embedder = image_embedder(selection.image_encoder, selection.image_settings, encoding)
    if isinstance(embedder, ChatEmbedder):
        embedder.store(folder, way.examples.hashes, way.examples.images)


def _holds(folder: Path, record: _Record, checkpoint: Path | None) -> bool:
    """Whether a folder holds this very way already."""
    if not (folder / WAY_INFO).is_file():
        return False
    if _read_record(folder).model_dump(mode="json") != record.model_dump(mode="json"):
        return False
    return not checkpoint or stored.read_info(checkpoint) == stored.read_info(
        stored.find_checkpoint(folder)
    )


def _take_in(checkpoint: Path, target: Path) -> None:
    """A finished run keeps its record, for a model card. No optimizer state is taken."""
    source, run_record = next(stored.lineage(checkpoint))
    info = stored.read_info(source)
    if run_record and info.step >= info.total_steps:
        run = source.parent.parent
        _link_files(run, [path.name for path in run.iterdir() if path.name != RECEIPT], target)
        target = stored.checkpoint_folder(target, info.step)
    _link_files(source, _CHECKPOINT_FILES, target)


def _link_files(source: Path, names: Sequence[str], target: Path) -> None:
    target.mkdir(parents=True)
    for name in names:
        if (source / name).is_file():
            link_or_copy(source / name, target / name)
