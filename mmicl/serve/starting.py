"""Starting the server: its settings, its model and its examples."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from mmicl.api.arguments import as_flag, as_integer, as_text, gather, workflow, wrong_type
from mmicl.api.classify import read_settings
from mmicl.api.freeing import freeing_models
from mmicl.api.in_memory import Data
from mmicl.api.shared.examples import open_examples
from mmicl.api.shared.models import Model, find_model
from mmicl.classifier.core import Classifier
from mmicl.classifier.examples import Examples
from mmicl.classifier.predictor import ClassifierPredictor, voter
from mmicl.classifier.queries import check_reader
from mmicl.io.config import merge
from mmicl.io.errors import UserError, note
from mmicl.predictors.base import Predictor
from mmicl.predictors.loading import is_endpoint

_ENDPOINT_PATIENCE = {"model": {"timeout": 30, "retries": 1}}
"""Someone is waiting for each answer."""
_LAST_PORT = 65535


@workflow
@freeing_models
def serve(
    model: Model,
    *,
    examples: "Data | None" = None,
    reject: bool = False,
    host: str = "127.0.0.1",
    port: int = 7860,
    key: str | None = None,
    queue: int = 32,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> None:
    """Serve the playground and OpenAI's chat protocol until interrupted, as `mmicl serve` does.

    With `examples`, it answers POST /v1/classify too. Any `host` but a loopback address needs a
    `key`, by default that of MMICL_SERVE_KEY. `queue` is the most requests in hand at once.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise UserError("mmicl serve needs mmicl's extra [serve].")
    from mmicl.serve import server
    from mmicl.serve.guard import Access
    from mmicl.serve.service import Service

    values, reject = gather(overrides, settings), as_flag("reject", reject)
    if isinstance(model, str) and is_endpoint(model):
        values = merge(_ENDPOINT_PATIENCE, values)
    config = read_settings(values, always_asks=True)
    access = Access(as_text("host", host, "an address"), _key(key), as_integer("queue", queue, 1))
    if (port := as_integer("port", port, 1)) > _LAST_PORT:
        raise wrong_type("port", port, f"at most {_LAST_PORT}")
    if examples is None and config.reader:
        raise UserError(f"{min(config.reader)} goes with --examples.")
    with server.reserve(access.host, port) as socket, ExitStack() as stack:
        checked = None
        if examples is not None:
            given = stack.enter_context(open_examples(examples, config.reader))
            checked = Examples.check(given.pairs)
            check_reader(config.reader, given.paths)
        chosen = find_model(model, values)
        if reject and not checked and not (chosen.way and chosen.way.method == "classifier"):
            raise UserError("--reject goes with --examples.")
        predictor = chosen.load()
        classifier = predictor.classifier if isinstance(predictor, ClassifierPredictor) else None
        if checked:
            classifier = Classifier(voter(predictor), checked, config.classifier)
        if classifier:
            note(classifier.describe())
        service = Service(_name(model, predictor), predictor, config.classifier, classifier, reject)
        server.run(service, access, socket)


def _name(model: Model, predictor: Predictor) -> str:
    """What clients call the model. An endpoint's address is not theirs to see."""
    if isinstance(model, Predictor) or is_endpoint(str(model)):
        return str(predictor.settings.get("name", "mmicl"))
    return str(model)


def _key(given: object) -> str:
    key = os.environ.get("MMICL_SERVE_KEY", "") if given is None else given
    if not isinstance(key, str):
        raise UserError("key must be text.")  # Its value is not shown.
    return key
