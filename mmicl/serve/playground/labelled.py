"""The tab of labelled examples."""

import threading
from concurrent.futures import CancelledError
from typing import Any

from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import FormData

from mmicl.classifier.batch import Answer
from mmicl.classifier.core import Classifier, Prediction
from mmicl.classifier.examples import Examples
from mmicl.classifier.predictor import voter
from mmicl.io.errors import UserError, shorten
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import thumbnail_uri
from mmicl.serve.playground.forms import bars, read_queries
from mmicl.serve.service import Service, read_upload
from mmicl.serve.worker import blaming_the_model

MAX_EXAMPLES, MAX_LABEL_CHARACTERS = 1000, 200
BARS = 8
QUERIES_AT_ONCE = 2
"""After so many, a cancelled request ends, and others get their turn."""


class Tab:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._last: Classifier | None = None

    async def classify(self, form: FormData, ended: threading.Event) -> dict[str, Any]:
        """The form has a `label` for each row, that row's `examples-N`, and `queries`."""
        service, bank = self._service, ImageBank()
        hashes = [query.hash for query in await run_in_threadpool(read_queries, form, bank)]
        if examples := await run_in_threadpool(_read_examples, form):
            classifier = await service.worker.run(self._classifier, examples, ended)
        elif service.classifier:
            classifier = service.classifier
        else:
            raise UserError("Examples: name at least two labels, and add an image to each.")

        def label(some: list[str]) -> list[dict[str, Any]]:
            with blaming_the_model():
                predictions = classifier.predict_hashes(some, bank, explain=True)
            return [_explained(each, classifier.examples, service.reject) for each in predictions]

        answers = []
        for start in range(0, len(hashes), QUERIES_AT_ONCE):
            answers += await service.worker.run(label, hashes[start : start + QUERIES_AT_ONCE])
        return {"chosen": classifier.describe(), "answers": answers}

    def _classifier(self, examples: Examples, ended: threading.Event) -> Classifier:
        def stop_if_ended() -> None:
            if ended.is_set():
                raise CancelledError

        model = voter(self._service.predictor)
        known = self._last and self._last.examples
        if not known or (known.fingerprint, known.names) != (examples.fingerprint, examples.names):
            with blaming_the_model():
                self._last = Classifier(model, examples, self._service.config, stop_if_ended)
        assert self._last
        return self._last


def _read_examples(form: FormData) -> Examples | None:
    """Nothing, if every row is blank."""
    pairs, names = [], []
    for row, given in enumerate(form.getlist("label")):
        field, label = f"Label {row + 1}", str(given).strip()
        files = form.getlist(f"examples-{row}")
        if files and not label:
            raise UserError(f"{field}: it has images, but no name.")
        if label and not files:
            raise UserError(f"{field}: {shorten(label)} has no image.")
        if len(label) > MAX_LABEL_CHARACTERS:
            raise UserError(f"{field}: a name has at most {MAX_LABEL_CHARACTERS} characters.")
        for upload in (read_upload(file, field, ImageBank()) for file in files):
            pairs.append((upload.data, label))
            names.append(upload.name)
    return Examples.check(pairs, names) if pairs else None


def _explained(prediction: Prediction, examples: Examples, reject: bool) -> dict[str, Any]:
    """An answer, with the model's own vote, its prompt, and the key to that prompt."""
    assert prediction.vote
    key = [
        {
            "label": examples.labels[examples.classes[shown.example]],
            "word": shown.word,
            "name": examples.names[shown.example],
            "thumbnail": thumbnail_uri(examples.images(examples.hashes[shown.example])),
        }
        for shown in prediction.vote.shown
    ]
    return {
        "label": Answer.of(prediction).columns(reject)["label"],
        "confidence": prediction.confidence,
        "familiarity": prediction.familiarity,
        "familiar": prediction.familiar,
        "bars": bars(prediction.probabilities)[:BARS],
        "vote": bars({examples.labels[n]: share for n, share in prediction.vote.shares.items()}),
        "prompt": prediction.vote.prompt,
        "key": key,
    }
