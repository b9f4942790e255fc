"""The playground's routes. The page is in `static`, and shows all that it is sent as text."""

from collections.abc import Callable, Mapping
from typing import Any

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import FormData

from mmicl.classifier.core import Classifier, Prediction
from mmicl.classifier.examples import Examples
from mmicl.episodes.formats import Format
from mmicl.episodes.prompt import Image, Prompt, Proxy, Segment, declare, frame, image_name
from mmicl.episodes.records import mention, split_mentions
from mmicl.episodes.replies import REPLY_TOKENS, CutReply
from mmicl.io.errors import UserError, shorten
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import thumbnail_uri
from mmicl.predictors.base import probabilities
from mmicl.serve.service import Service, read_upload

MAX_FILES, MAX_QUERIES, MAX_PROMPT_IMAGES = 1000, 50, 64
MAX_CHARACTERS, MAX_LABEL_CHARACTERS, MAX_CANDIDATES = 10_000, 200, 50
BARS = 8


def routes(service: Service) -> APIRouter:
    router, playground = APIRouter(prefix="/playground", include_in_schema=False), _Page(service)

    def add(act: Callable[[FormData], dict[str, Any]]) -> None:
        @router.post(f"/{act.__name__}")
        async def route(request: Request) -> dict[str, Any]:
            async with request.form(max_files=MAX_FILES) as form:
                return await run_in_threadpool(act, form)

    for act in (playground.thumbnail, playground.classify, playground.answer):
        add(act)
    return router


class _Page:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._last: Classifier | None = None

    def thumbnail(self, form: FormData) -> dict[str, Any]:
        """Check an image as it is added. Browsers cannot show every format that we read."""
        upload = read_upload(form.get("image"), _text(form, "field", "Field"), bank := ImageBank())
        return {"thumbnail": thumbnail_uri(bank(upload.hash))}

    def classify(self, form: FormData) -> dict[str, Any]:
        """The form has a `label` for each row, that row's `examples-N`, and `queries`."""
        service, bank, files = self._service, ImageBank(), form.getlist("queries")
        examples = _read_examples(form)
        if not examples and not service.classifier:
            raise UserError("Examples: name at least two labels, and add an image to each.")
        if not 0 < len(files) <= MAX_QUERIES:
            raise UserError(f"Queries: add from 1 to {MAX_QUERIES} images to classify.")
        queries = [read_upload(file, "Queries", bank) for file in files]
        with service.model():
            classifier = self._classifier(examples) if examples else service.classifier
            assert classifier
            predictions = classifier.predict_hashes([q.hash for q in queries], bank, explain=True)
            answers = [_explained(each, classifier.examples) for each in predictions]
        return {"chosen": classifier.describe(), "answers": answers}

    def _classifier(self, examples: Examples) -> Classifier:
        known = self._last and self._last.examples
        if not known or (known.fingerprint, known.names) != (examples.fingerprint, examples.names):
            self._last = Classifier(self._service.predictor, examples, self._service.config)
        assert self._last
        return self._last

    def answer(self, form: FormData) -> dict[str, Any]:
        """The form has the `text`, the `candidates`, and `image-N` for each number in use."""
        model, bank = self._service.predictor, ImageBank()
        images = {
            number: read_upload(form[f"image-{number}"], f"Image {number}", bank).hash
            for number in range(MAX_PROMPT_IMAGES)
            if f"image-{number}" in form
        }
        if sum(key.startswith("image-") for key in form) > len(images):
            raise UserError(f"Images: a prompt takes at most {MAX_PROMPT_IMAGES}.")
        prompt = write_prompt(_text(form, "text", "Prompt"), images, model.format)
        lines = map(str.strip, _text(form, "candidates", "Candidates").splitlines())
        if len(candidates := list(dict.fromkeys(filter(None, lines)))) > MAX_CANDIDATES:
            raise UserError(f"Candidates: give at most {MAX_CANDIDATES}.")
        with self._service.model():
            model.measure(prompt.images, bank)
            if fits := model.fits(prompt):
                scores = model.score_prompts([prompt], [candidates], bank)[0] if candidates else []
                bars = _bars(dict(zip(candidates, probabilities(scores), strict=True)))
                limit = max(REPLY_TOKENS, model.least_new_tokens)
                reply = bars[0][0] if bars else model.generate_prompts([prompt], bank, limit)[0]
                text = model.prompt_text(prompt)
        if not fits:
            raise UserError("Prompt: it has more tokens or images than the model takes.")
        return {"answer": reply, "cut": isinstance(reply, CutReply), "bars": bars, "prompt": text}


def write_prompt(text: str, images: Mapping[int, str], form: Format) -> Prompt:
    """Each image stands at its first mention, or else at the start, under the user's number."""
    pieces = [piece for piece in split_mentions(text) if piece != ""]
    if not pieces and not images:
        raise UserError("Prompt: write a text, or add an image.")
    mentioned = [piece for piece in pieces if isinstance(piece, int)]
    for number in sorted(set(mentioned) - images.keys()):
        there = ", ".join(map(mention, images)) or "none"
        raise UserError(f"Prompt: there is no {mention(number)}. The images are: {there}.")
    waiting, segments = dict(images), list[Segment]()
    bare = form.turns and len(images) == 1 and len(mentioned) <= 1

    def place(number: int) -> list[Segment]:
        declared = [Image(waiting.pop(number))] if bare else declare(number, waiting.pop(number))
        return [each for each in declared if not (form.turns and isinstance(each, Proxy))]

    separator = "\n" if form.turns else " "
    for number in images:
        if number not in mentioned:
            segments += [*place(number), "" if bare else separator]
    for piece in pieces:
        if isinstance(piece, str):
            segments.append(piece)
        else:
            segments += place(piece) if piece in waiting else [image_name(piece)]
    return frame(segments, form)


def _text(form: FormData, key: str, field: str) -> str:
    if not isinstance(text := form.get(key, ""), str) or len(text) > MAX_CHARACTERS:
        raise UserError(f"{field}: it must be a text of at most {MAX_CHARACTERS:,} characters.")
    return text.replace("\r\n", "\n")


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


def _bars(shares: Mapping[Any, float]) -> list[tuple[str, float]]:
    return sorted(((str(key), share) for key, share in shares.items()), key=lambda bar: -bar[1])


def _explained(prediction: Prediction, examples: Examples) -> dict[str, Any]:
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
        "label": prediction.label,
        "confidence": prediction.confidence,
        "familiarity": prediction.familiarity,
        "familiar": prediction.familiar,
        "bars": _bars(prediction.probabilities)[:BARS],
        "vote": _bars({examples.labels[n]: share for n, share in prediction.vote.shares.items()}),
        "prompt": prediction.vote.prompt,
        "key": key,
    }
