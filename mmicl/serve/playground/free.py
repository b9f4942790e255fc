"""The tab of the free prompt."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import FormData

from mmicl.classifier.context import ask_for_one_of, named_in
from mmicl.classifier.predictor import voter
from mmicl.episodes.formats import Format
from mmicl.episodes.prompt import (
    Image,
    Prompt,
    Proxy,
    Segment,
    declare,
    frame,
    image_name,
    join_text,
)
from mmicl.episodes.records import mention, split_mentions
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.predictors.base import Predictor, probabilities
from mmicl.predictors.endpoint import UNSEEN, CannotScore
from mmicl.serve.playground.forms import bars, read_text, with_limit, written
from mmicl.serve.service import Service, read_upload, usual_decoding
from mmicl.serve.worker import Question, blaming_the_model
from mmicl.ways.asking import Posed

MAX_IMAGES, MAX_CANDIDATES = 64, 50


async def answer(service: Service, form: FormData, ended: threading.Event) -> dict[str, Any]:
    """The form has the `text`, `candidates` and `limit`, and `image-N` for each number in use."""
    model, worker, bank = voter(service.predictor), service.worker, ImageBank()
    images = await run_in_threadpool(_read_images, form, bank)
    prompt = write_prompt(read_text(form, "text", "Prompt"), images, model.format)
    decoding = with_limit(usual_decoding(model, None), form)
    if candidates := _read_candidates(form):
        if scored := await worker.run(_scored, model, prompt, candidates, bank):
            return scored
        prompt = Prompt(join_text([*prompt.segments, "\n", ask_for_one_of(candidates)]))
    shown = {}

    def prepare() -> list[Question]:
        shown["prompt"] = _checked_text(model, prompt, bank)
        return [Question(Posed(prompt, (), {}), bank, decoding)]

    (reply,) = await worker.replies(model, prepare, ended)
    named = zip(candidates, named_in(reply, candidates), strict=True)
    best = [candidate for candidate, is_named in named if is_named] if candidates else None
    return written(reply, decoding) | shown | {"best": best}


def _scored(
    model: Predictor, prompt: Prompt, candidates: Sequence[str], bank: ImageBank
) -> dict[str, Any] | None:
    """Nothing, if the model cannot weigh these candidates. Several are `best` in a tie."""
    text = _checked_text(model, prompt, bank)
    if model.least_new_tokens:  # It thinks before it answers.
        return None
    with blaming_the_model():
        try:
            (scores,) = model.score_prompts([prompt], [candidates], bank)
        except CannotScore:
            return None
    if set(scores) == {UNSEEN}:
        return None
    ranked = bars(dict(zip(candidates, probabilities(scores), strict=True)))
    best = [name for name, share in ranked if math.isclose(share, ranked[0][1], rel_tol=1e-5)]
    return {"best": best, "bars": ranked, "prompt": text}


def _checked_text(model: Predictor, prompt: Prompt, bank: ImageBank) -> str:
    model.measure(prompt.images, bank)
    if not model.fits(prompt):
        raise UserError("Prompt: it has more tokens or images than the model takes.")
    return model.prompt_text(prompt)


def _read_images(form: FormData, bank: ImageBank) -> dict[int, str]:
    numbers = [number for number in range(MAX_IMAGES) if f"image-{number}" in form]
    if sum(key.startswith("image-") for key in form) > len(numbers):
        raise UserError(f"Images: a prompt takes at most {MAX_IMAGES}.")
    return {n: read_upload(form[f"image-{n}"], f"Image {n}", bank).hash for n in numbers}


def _read_candidates(form: FormData) -> list[str]:
    lines = map(str.strip, read_text(form, "candidates", "Candidates").splitlines())
    if len(candidates := list(dict.fromkeys(filter(None, lines)))) > MAX_CANDIDATES:
        raise UserError(f"Candidates: give at most {MAX_CANDIDATES}.")
    return candidates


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
