"""Asking a model one prompt, or for the labels of a few images."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from mmicl.api.arguments import as_integer, as_schema, as_text, workflow, wrong_type
from mmicl.api.freeing import freeing_models
from mmicl.api.in_memory import Data
from mmicl.api.shared.examples import as_image, open_examples
from mmicl.api.shared.load import load
from mmicl.api.shared.models import Model
from mmicl.api.shared.results import Result
from mmicl.classifier.core import Classifier
from mmicl.classifier.examples import Examples, label_text
from mmicl.classifier.predictor import voter
from mmicl.episodes.replies import REPLY_TOKENS, CutReply, Decoding
from mmicl.io.errors import UserError, note
from mmicl.io.images.decoding import ImageInput, load_image
from mmicl.io.jsonfiles import parse_json
from mmicl.predictors.base import Predictor, probabilities
from mmicl.predictors.endpoint import UNSEEN
from mmicl.ways.asking import decoding_of


@dataclass(frozen=True)
class Answer(Result):
    text: str = ""
    """The reply, or the likeliest of the choices."""
    cut_at: int | None = None
    """The limit of tokens, if the reply reached it unfinished."""
    probabilities: dict[str, float] = field(default_factory=dict)
    """Of each choice."""
    images: list[dict[str, Any]] = field(default_factory=list)
    """With examples: each image's `label`, `probabilities`, `confidence` and `familiarity`."""
    is_json: bool = False
    """Whether the reply follows a schema. It is then valid JSON, even if it was cut."""

    @property
    def value(self) -> Any:
        """The reply, parsed if it follows a schema."""
        return parse_json(self.text, "The reply") if self.is_json else self.text

    @property
    def cut(self) -> bool:
        return self.cut_at is not None

    @property
    def labels(self) -> list[Any]:
        return [image["label"] for image in self.images]

    def __str__(self) -> str:
        if self.images:
            return "\n".join(map("{image}\t{label}\t{confidence:.2f}".format_map, self.images))
        if self.probabilities:
            return "\n".join(f"{text}\t{share:.2f}" for text, share in self.probabilities.items())
        is_marked = self.cut and not self.is_json
        return f"{self.text} [cut at {self.cut_at:,} tokens]" if is_marked else self.text


@workflow
@freeing_models
def ask(
    parts: str | Sequence[str | ImageInput],
    model: Model,
    *,
    choices: Sequence[str] = (),
    examples: "Data | None" = None,
    shots: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    schema: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    precision: str = "auto",
) -> Answer:
    """Answer one prompt, or score its `choices`, as `mmicl ask` does. A `str` is text.

    With `examples`, of which `shots` are taken from each class, each part is an image to label.
    A `schema` is a JSON Schema: a mapping, its text, or its file.
    """
    listed: list[Any] = list(parts) if isinstance(parts, list | tuple) else [parts]
    if not listed:
        raise wrong_type("parts", parts, "one or more texts and images")
    if not isinstance(choices, list | tuple) or not all(isinstance(c, str) for c in choices):
        raise wrong_type("choices", choices, "a list of texts")
    if examples is not None and choices:
        raise UserError("With --examples their classes are the choices. Remove --choice.")
    if shots is not None and examples is None:
        raise UserError("--shots goes with --examples.")
    settings: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_p": top_p,
    }
    settings |= {"top_k": top_k, "seed": seed, "stop": stop, "schema": as_schema(schema)}
    given = {name: value for name, value in settings.items() if value is not None}
    if given and (examples is not None or choices):
        options = ", ".join(f"--{name.replace('_', '-')}" for name in given)
        raise UserError(f"With --examples or --choice no reply is written. Remove {options}.")
    if examples is not None:
        each = None if shots is None else as_integer("shots", shots, 1)
        return _classify(listed, partial(_loaded, model, precision), examples, each)
    Decoding(**given).refuse_without_effect()  # Before the model loads.
    prompt = [_opened(part) for part in listed]
    predictor = _loaded(model, precision)
    return _choose(prompt, predictor, choices) if choices else _reply(prompt, predictor, given)


def _loaded(model: Model, precision: str) -> Predictor:
    """One copy will do for so little work."""
    if not isinstance(model, Predictor):
        name = as_text("model", model, "a path, a name, a URL, or a model from mmicl.load")
        return load(name, precision=precision)
    if precision != "auto":
        raise UserError("The model is loaded already, so give its precision to mmicl.load.")
    return model


def _opened(part: Any) -> Any:
    """A file that is no image is refused before the model loads."""
    return load_image(Path(part)) if isinstance(part, os.PathLike) else part


def _classify(
    parts: Sequence[Any], load_model: Callable[[], Predictor], examples: Data, shots: int | None
) -> Answer:
    images = [as_image(part) for part in parts]
    for image in images:
        _opened(image)
    with open_examples(examples, {}) as given:
        by_label: dict[Any, list[Any]] = {}
        for image, label in given.pairs:
            by_label.setdefault(label_text(label), []).append((image, label))
        checked = Examples.check([pair for pairs in by_label.values() for pair in pairs[:shots]])
        classifier = Classifier(voter(load_model()), checked)
        note(classifier.describe())
        predictions = classifier.predict(images)
    rows = [
        {
            "image": str(part) if isinstance(part, str | os.PathLike) else f"number {number}",
            "label": prediction.label,
            "probabilities": prediction.probabilities,
            "confidence": prediction.confidence,
            "familiarity": prediction.familiarity,
        }
        for number, (part, prediction) in enumerate(zip(parts, predictions, strict=True))
    ]
    return Answer(images=rows)


def _choose(prompt: list[Any], predictor: Predictor, choices: Sequence[str]) -> Answer:
    distinct = list(dict.fromkeys(choices))
    (scores,) = predictor.score([prompt], [distinct])
    if set(scores) == {UNSEEN}:
        raise UserError("The endpoint gave none of the choices a score. Ask without --choice.")
    shares = dict(zip(distinct, probabilities(scores), strict=True))
    return Answer(max(distinct, key=lambda choice: shares[choice]), probabilities=shares)


def _reply(prompt: list[Any], predictor: Predictor, settings: dict[str, Any]) -> Answer:
    usual = decoding_of(predictor, predictor.way).max_new_tokens
    settings = {"max_new_tokens": max(REPLY_TOKENS, predictor.least_new_tokens, usual)} | settings
    decoding = decoding_of(predictor, predictor.way, **settings)
    (reply,), is_json = predictor.generate([prompt], **settings), decoding.schema is not None
    if not isinstance(reply, CutReply):
        return Answer(reply, is_json=is_json)
    limit = decoding.max_new_tokens
    note(f"The reply was cut at its limit of {limit:,} tokens. --max-new-tokens raises it.")
    return Answer(reply, cut_at=limit, is_json=is_json)
