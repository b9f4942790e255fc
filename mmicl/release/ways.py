"""A way of answering in an export. Its examples may be private, so they go in only on request."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmicl.episodes.records import Episode, ImageRef, Sample
from mmicl.episodes.selection import SelectionConfig
from mmicl.io.errors import UserError, note
from mmicl.io.files import write_bytes
from mmicl.io.images.bank import ImageBank
from mmicl.models.checkpoint import is_ours
from mmicl.models.config import ModelConfig
from mmicl.outputs.owning import new_folder
from mmicl.predictors.loading import model_config
from mmicl.release.provenance import figures_of_way, public_name
from mmicl.release.templates import render_card
from mmicl.ways.examples import ExampleSet
from mmicl.ways.folder import THIS_FOLDER, add_way, find_way
from mmicl.ways.way import Way

_METHODS = {"nearest_example": "its nearest example", "classifier": "the classifier"}


@dataclass(frozen=True)
class ExportedWay:
    way: Way
    with_examples: bool
    origin: Path
    """Its folder, or the output of the recipe that chose it."""

    @property
    def is_trained(self) -> bool:
        return bool(self.way.model) and is_ours(Path(self.way.model))

    @property
    def needs_examples(self) -> bool:
        return bool(self.way.shots) or self.way.method == "classifier"

    def check(self, form: str) -> None:
        way = self.way
        if way.method != "model" and form != "small":
            raise UserError(
                f"{way.folder} answers by {_METHODS[way.method]}, and not by a generating model, "
                f"so the {form} form cannot hold it. Use --form small, which mmicl loads."
            )
        if form == "adapter" and not self.is_trained:
            raise UserError(f"{way.folder} trained no weights for an adapter. Use --form full.")
        if form == "small" and not self.is_trained and way.model and Path(way.model).is_dir():
            raise UserError(
                f"The small form would have to name the local folder {way.model}. "
                + ("Use --form full." if way.method == "model" else "Use a model of the hub.")
            )

    def source(self) -> Path | ModelConfig:
        """Its trained weights, or else the model that it takes as it is."""
        return Path(self.way.model) if self.is_trained else model_config(self.way.model, None, {})

    def model_config(self, checkpoint: Path | None) -> ModelConfig:
        """The settings with which its model answers."""
        from mmicl.models.chat.layout import answering_layout

        config = model_config(self.way.model, checkpoint, dict(self.way.model_settings))
        return config if checkpoint else answering_layout(config)

    def figures(self, weights: str) -> list[dict[str, Any]]:
        return figures_of_way(self.origin, self.way.fingerprint, weights)

    def write(self, folder: Path, model: str = THIS_FOLDER, encodes_as: str | None = None) -> None:
        """`encodes_as` is a model whose image features the export has too.

        An export with weights has the model's settings in its own record.
        """
        way = replace(self.way, model_settings={}) if model == THIS_FOLDER else self.way
        if self.needs_examples and not self.with_examples:
            way = replace(way, labels=())  # They come back with the examples.
            note("The export holds no examples, and needs some. --with-examples puts yours in.")
        if way.selection:
            way = replace(way, selection=_without_local_paths(way.selection, encodes_as))
        add_way(folder, way, model, examples=self.with_examples)

    def write_alone(self, out: Path) -> None:
        """The small form of a way that has no weights of its own."""
        with new_folder(out) as folder:
            self.write(folder, self.way.model)
            card = render_card("way_alone.md.jinja", {"way": self.facts()})
            write_bytes(folder / "README.md", card.encode())

    def facts(self) -> dict[str, Any]:
        """What a card says of it."""
        way = self.way
        return {
            "method": way.method,
            "model": way.model and public_name(way.model),
            "shots": way.shots,
            "selection": way.selection.method if way.selection else "fixed",
            "retrieves": bool(way.selection and way.selection.encoders),
            "needs_examples": self.needs_examples,
            "examples": len(way.examples) if self.with_examples else 0,
            "labels": 0 if self.needs_examples else len(way.labels),
            "schema": way.schema,
            "reply_tokens": way.reply_tokens,
        }

    def sample_episode(self) -> Episode:
        """In the way's wording, with stand-ins for at most two examples. Images are file names."""

        def stand_in(name: str, *answers: str) -> Sample:
            image = ImageRef(f"{name}.jpg")
            return Sample(name, self.way.task or "caption", (image,), answers=answers)

        unshown = replace(self.way, shots=0, examples=ExampleSet())
        episode = unshown.episodes([stand_in("query")], ImageBank())[0]
        shown = [stand_in(name, f"ANSWER FOR {name}.jpg") for name in "ab"[: self.way.shots]]
        return replace(episode, demonstrations=tuple(map(self.way.with_question, shown)))


def find_exported_way(path: Path, form: str, *, with_examples: bool) -> ExportedWay | None:
    """The way that a path stands for, if any. Refuses what `form` cannot hold."""
    way = find_way(path)
    if with_examples and not (way and way.examples):
        raise UserError(f"{path} holds no examples. Leave out --with-examples.")
    if not way:
        return None
    exported = ExportedWay(way, with_examples, path)
    exported.check(form)
    return exported


def _without_local_paths(selection: SelectionConfig, encodes_as: str | None) -> SelectionConfig:
    names = dict[str, str]()
    for key in ("image_encoder", "text_encoder"):
        if not (path := Path(getattr(selection, key))).is_dir():
            continue
        if key == "image_encoder" and encodes_as and path.resolve() == Path(encodes_as).resolve():
            names[key] = THIS_FOLDER
        else:
            names[key] = public_name(str(path))
            note(f"The export names its local encoder by name alone. Give selection.{key}=FOLDER.")
    return selection.model_copy(update=names)
