"""Asking a model. Answers are saved as they come, under a fingerprint of all that decides them."""

import copy
import json
import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

import mmicl
from mmicl.episodes.formats import FLAT
from mmicl.episodes.prompt import Prompt, render, render_answers
from mmicl.episodes.records import Episode, ImageRef
from mmicl.errors import UserError, note
from mmicl.identity import spell
from mmicl.io.bank import ImageBank
from mmicl.io.files import append_bytes, fingerprint, to_json_lines
from mmicl.io.images import encode_image
from mmicl.io.progress import Progress
from mmicl.io.sources import ImageSource
from mmicl.predictors.base import Predictor
from mmicl_eval.manner import Manner
from mmicl_eval.questions import Prediction, Question

CHUNK = 100


def has_only_flat_answers(out: Path) -> bool:
    """Whether a folder's saved answers, or those of a suite's runs, are all to flat prompts."""
    names = [p.name for depth in ("", "*/") for p in out.glob(f"{depth}answers/*-*")]
    return bool(names) and all(name.startswith("v1-") for name in names)


@dataclass(frozen=True)
class Request:
    """With candidates, their scores are wanted; without, a reply."""

    prompt: Prompt
    candidates: tuple[str, ...]
    key: str


@dataclass(frozen=True)
class Put:
    """A question as one model is asked it, without the demonstrations that did not fit."""

    part: Question
    episode: Episode
    """The part's, in the model's wording."""
    prompt: Prompt
    candidates: tuple[str, ...]
    """As the model would say them, in the order of the blank's."""
    blank: Prediction


class Asker:
    def __init__(self, predictor: Predictor, manner: Manner, images: ImageBank, out: Path) -> None:
        self.predictor, self._manner, self._images = predictor, manner, images
        # A model that cannot say what it is shares nothing.
        model = fingerprint([predictor.fingerprint or uuid.uuid4().hex, mmicl.__version__])
        name = f"{'turns' if predictor.format.turns else 'v1'}-{model}"
        self.folder = (manner.answers or out / "answers") / name
        self._format = replace(predictor.format, wording={})  # The benchmark words the questions.
        if predictor.format.turns and "after_image" in manner.model_fields_set:
            note("after_image has no effect in the chat format. model.format=mic uses it.")
        usual = "max_new_tokens" not in manner.model_fields_set
        self._max_new_tokens = max(manner.max_new_tokens, predictor.least_new_tokens * usual)
        self._path = self.folder / f"{uuid.uuid4().hex}.jsonl"
        self._saved: dict[str, Any] = {}
        self._read_saved()

    def predict(self, questions: Sequence[Question], title: str) -> list[Prediction] | None:
        """Answer this rank's share. Gives nothing while another rank's is unfinished."""
        blanks, requests = [], []
        for part in self._manner.all_parts(questions):
            put = self.put(part)
            blanks.append(put.blank)
            scored = put.candidates * self._is_scored(put.blank)
            prompts = (
                [put.prompt, self._content_free(put)] if self._calibrates(scored) else [put.prompt]
            )
            requests.append([self._request(prompt, scored) for prompt in prompts])
        order = sorted(range(len(blanks)), key=lambda row: blanks[row].draw)  # A draw is read once.
        rank, ranks = self._manner.rank, self._manner.ranks
        mine = order[len(order) * rank // ranks : len(order) * (rank + 1) // ranks]
        self._ask([request for row in mine for request in requests[row]], title)
        if ranks > 1:
            self._read_saved()
        if any(request.key not in self._saved for row in requests for request in row):
            return None
        return [self._filled(blank, row) for blank, row in zip(blanks, requests, strict=True)]

    def put(self, part: Question) -> Put:
        """One part of an item, as the model is asked it."""
        worded = self._manner.put_to(self.predictor.format, part)
        episode, prompt = self.predictor.fitted(worded.episode, self._images, self._format)
        recorded, kept = self._manner.put_to(FLAT, part), set(map(id, episode.demonstrations))

        def shortened(whole: Episode) -> Episode:
            pairs = zip(whole.demonstrations, worded.episode.demonstrations, strict=True)
            return replace(whole, demonstrations=tuple(s for s, w in pairs if id(w) in kept))

        blank = Prediction.blank(recorded, (shortened(recorded.episode), prompt))
        candidates = tuple(render_answers(episode, worded.candidates))
        own = [*candidates] if [*candidates] != blank.candidates else []
        blank = replace(blank, prompt=self.predictor.prompt_text(prompt), worded=own)
        return Put(
            replace(part, episode=shortened(part.episode)), episode, prompt, candidates, blank
        )

    def scoring(self) -> "Asker":
        """The same, but scoring candidates where it can: no official parser knows made-up words."""
        other = copy.copy(self)
        other._manner = self._manner.model_copy(update={"answer_by": "auto"})
        return other

    def _is_scored(self, blank: Prediction) -> bool:
        manner = self._manner
        if manner.answer_by == "scoring" and not blank.candidates:
            raise UserError(f"'{blank.id}' has no candidates to score. Use answer_by=auto.")
        if manner.scored_only or manner.answer_by == "scoring":
            return True
        return manner.answer_by == "auto" and self.predictor.scores_any_text

    def _calibrates(self, candidates: tuple[str, ...]) -> bool:
        if self._manner.calibrate and not candidates:
            raise UserError("calibrate=true needs candidates and answer_by=scoring.")
        return self._manner.calibrate

    def _content_free(self, put: Put) -> Prompt:
        """A model's own wording holds the options too, so it is applied to the emptied query."""
        form, episode = self.predictor.format, put.episode
        if form.wording:
            emptied = replace(put.part, episode=self._emptied(put.part.episode))
            return render(self._manner.put_to(form, emptied).episode, self._format)
        return render(self._emptied(episode), self._format)

    def _emptied(self, episode: Episode) -> Episode:
        grey = encode_image(Image.new("RGB", (224, 224), "grey"), lossless=True)[0]
        query, blank = episode.query, ImageRef(self._images.add(ImageSource(data=grey)))
        question = query.question if query.links == "placed" else "N/A" * bool(query.question)
        query = replace(query, images=(blank,) * len(query.images), question=question, turns=())
        return replace(episode, query=query)

    def _request(self, prompt: Prompt, candidates: tuple[str, ...]) -> Request:
        wanted = candidates or self._max_new_tokens
        return Request(
            Prompt(prompt.segments), candidates, fingerprint([spell(prompt.segments), wanted])
        )

    def _filled(self, blank: Prediction, requests: list[Request]) -> Prediction:
        found, *baseline = (self._saved[request.key] for request in requests)
        if isinstance(found, str):
            return replace(blank, reply=found)
        offsets = baseline[0] if baseline else [0.0] * len(found)
        return replace(blank, scores=[x - y for x, y in zip(found, offsets, strict=True)])

    def _ask(self, requests: list[Request], title: str) -> None:
        missing = list({r.key: r for r in requests if r.key not in self._saved}.values())
        with Progress(title, len(requests), len(requests) - len(missing)) as progress:
            for start in range(0, len(missing), CHUNK):
                found = self._answer(missing[start : start + CHUNK])
                append_bytes(self._path, to_json_lines(found.items()))
                self._saved |= found
                progress.advance(len(found))

    def _answer(self, requests: list[Request]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if scored := [request for request in requests if request.candidates]:
            prompts, candidates = [r.prompt for r in scored], [r.candidates for r in scored]
            rows = self.predictor.score_prompts(prompts, candidates, self._images)
            for request, row in zip(scored, rows, strict=True):
                if any(map(math.isnan, row)):
                    raise UserError(f"The model's scores for {request.prompt.text!r:.200} are NaN.")
                found[request.key] = [max(float(score), -1e30) for score in row]
        if written := [request for request in requests if not request.candidates]:
            prompts, limit = [r.prompt for r in written], self._max_new_tokens
            replies = self.predictor.generate_prompts(prompts, self._images, limit)
            found |= zip((request.key for request in written), replies, strict=True)
        return found

    def _read_saved(self) -> None:
        for path in sorted(self.folder.glob("*.jsonl")):
            for line in path.read_bytes().splitlines():
                try:
                    key, answer = json.loads(line)
                except (ValueError, TypeError):  # The last line of an interrupted run.
                    break
                self._saved.setdefault(key, answer)
