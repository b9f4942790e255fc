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

from mmicl.episodes.formats import FLAT
from mmicl.episodes.prompt import Prompt, render, render_answers
from mmicl.episodes.records import Episode, ImageRef
from mmicl.episodes.replies import CutReply, Decoding, usage_of
from mmicl.episodes.schemas import Schema
from mmicl.io.errors import UserError
from mmicl.io.files import fingerprint
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import encode_image
from mmicl.io.images.sources import ImageSource
from mmicl.io.progress import Progress
from mmicl.outputs.identity import spell
from mmicl.outputs.journal import append_entries, read_entries
from mmicl.predictors.base import Predictor
from mmicl_eval.benchmarks.asking_settings import AskingSettings
from mmicl_eval.metrics.questions import Prediction, Question
from mmicl_eval.running.writing import reply_limits, write_replies

CHUNK = 100
_ASKING = "0.1.0"
"""Change it only when one model would answer one request otherwise: saved answers are then lost."""


@dataclass(frozen=True)
class Request:
    """With candidates, their scores are wanted; without, a reply."""

    prompt: Prompt
    candidates: tuple[str, ...]
    key: str
    schema: Schema | None = None


@dataclass(frozen=True)
class Plan:
    """Questions that are known to fit the model, and what it must be asked for each."""

    blanks: list[Prediction]
    requests: list[list[Request]]
    reply_limits: tuple[int, ...]
    settings: dict[str, Any]
    """What the settings that depend on the model and the questions came to."""


@dataclass(frozen=True)
class AskedQuestion:
    """A question as one model is asked it, without the demonstrations that did not fit."""

    part: Question
    episode: Episode
    """The part's, in the model's wording."""
    prompt: Prompt
    candidates: tuple[str, ...]
    """As the model would say them, in the order of the blank's."""
    blank: Prediction


class Asker:
    def __init__(
        self, predictor: Predictor, settings: AskingSettings, images: ImageBank, out: Path
    ) -> None:
        self.predictor, self._settings, self._images = predictor, settings, images
        # A model that cannot say what it is shares nothing.
        model = fingerprint([predictor.fingerprint or uuid.uuid4().hex, _ASKING])
        name = f"{'turns' if predictor.format.turns else 'v1'}-{model}"
        self.folder = (settings.answers or out / "answers") / name
        self._format = replace(predictor.format, wording={})  # The benchmark words the questions.
        self._path = self.folder / f"{uuid.uuid4().hex}.jsonl"
        self._saved: dict[str, Any] = {}
        self._read_saved()

    def predict(self, questions: Sequence[Question], title: str) -> list[Prediction] | None:
        return self.answer(self.plan(questions), title)

    def plan(self, questions: Sequence[Question]) -> Plan:
        """Refuse what the model cannot be asked. Nothing is asked or written yet."""
        asked = [self.as_asked(part) for part in self._settings.all_parts(questions)]
        written = [each for each in asked if not self._is_scored(each.blank)]
        limits = self._reply_limits(written)
        if not written:
            answer_by = "scoring"
        else:
            answer_by = "generation" if len(written) == len(asked) else "auto"
        settings = {
            "answer_by": answer_by,
            "letters": any(a.part.episode.query.options != a.episode.query.options for a in asked),
            "max_new_tokens": limits[-1] if written else None,
            "constrain": any(map(self._schema, written)),
        }
        self._check_schemas(written)
        requests = [self._requests(each, limits) for each in asked]
        return Plan([each.blank for each in asked], requests, limits, settings)

    def answer(self, plan: Plan, title: str) -> list[Prediction] | None:
        """Answer this rank's share. Gives nothing while another rank's is unfinished."""
        blanks, requests = plan.blanks, plan.requests
        order = sorted(range(len(blanks)), key=lambda row: blanks[row].draw)  # A draw is read once.
        rank, ranks = self._settings.share
        mine = order[len(order) * rank // ranks : len(order) * (rank + 1) // ranks]
        self._ask([request for row in mine for request in requests[row]], plan.reply_limits, title)
        if ranks > 1:
            self._read_saved()
        if any(request.key not in self._saved for row in requests for request in row):
            return None
        return [self._filled(blank, row) for blank, row in zip(blanks, requests, strict=True)]

    def as_asked(self, part: Question) -> AskedQuestion:
        """One part of an item, as the model is asked it."""
        worded = self._settings.worded_for(self.predictor.format, part)
        episode, prompt = self.predictor.fitted(worded.episode, self._images, self._format)
        recorded = self._settings.worded_for(FLAT, part)
        kept = set(map(id, episode.demonstrations))

        def shortened(whole: Episode) -> Episode:
            pairs = zip(whole.demonstrations, worded.episode.demonstrations, strict=True)
            return replace(whole, demonstrations=tuple(s for s, w in pairs if id(w) in kept))

        blank = Prediction.blank(recorded, (shortened(recorded.episode), prompt))
        candidates = tuple(render_answers(episode, worded.candidates))
        own = [*candidates] if [*candidates] != blank.candidates else []
        blank = replace(blank, prompt=self.predictor.prompt_text(prompt), worded=own)
        return AskedQuestion(
            replace(part, episode=shortened(part.episode)), episode, prompt, candidates, blank
        )

    def scoring(self) -> "Asker":
        """The same, but scoring candidates where it can: no official parser knows made-up words."""
        other = copy.copy(self)
        other._settings = self._settings.model_copy(update={"answer_by": "auto"})
        return other

    def _is_scored(self, blank: Prediction) -> bool:
        settings = self._settings
        if settings.answer_by == "scoring" and not blank.candidates:
            raise UserError(f"'{blank.id}' has no candidates to score. Use answer_by=auto.")
        if settings.scored_only or settings.answer_by == "scoring":
            return bool(blank.candidates)
        can_score = bool(blank.candidates) and self.predictor.scores_any_text
        return settings.answer_by == "auto" and can_score

    def _reply_limits(self, written: Sequence[AskedQuestion]) -> tuple[int, ...]:
        if self._settings.max_new_tokens:
            return (self._settings.max_new_tokens,)
        answers = (text for each in written for text in (*each.blank.truths, *each.candidates))
        limits = reply_limits(answers, self.predictor.least_new_tokens)
        # JSON that is held to a schema has no preamble, so one that outgrows every answer loops.
        return limits[:1] if written and all(map(self._schema, written)) else limits

    def _schema(self, asked: AskedQuestion) -> Schema | None:
        """What a reply is held to. That would leave it no way to abstain."""
        settings = self._settings
        if not settings.constrain or settings.abstain or self._is_scored(asked.blank):
            return None
        schema = asked.episode.schema
        return schema if schema is not None and self.predictor.follows_schemas else None

    def _check_schemas(self, written: Sequence[AskedQuestion]) -> None:
        distinct = {json.dumps(self._schema(each)): each for each in written if self._schema(each)}
        for each in distinct.values():
            try:
                self.predictor.check(Decoding(schema=self._schema(each)))
            except UserError as error:
                raise UserError(f"'{each.blank.id}': {error} Set constrain=false.") from None

    def _requests(self, asked: AskedQuestion, limits: tuple[int, ...]) -> list[Request]:
        """The question itself and, to calibrate it, the same without content."""
        candidates = asked.candidates if self._is_scored(asked.blank) else ()
        prompts = [asked.prompt]
        if self._settings.calibrate:
            if not candidates:
                raise UserError("calibrate=true needs candidates and answer_by=scoring.")
            prompts.append(self._content_free(asked))
        writing: dict[str, Any] = {"limit": limits[-1], "stops_at_loops": len(limits) > 1}
        if schema := self._schema(asked):
            writing["schema"] = json.dumps(schema)  # The order of its keys counts.
        wanted = candidates or writing
        return [
            Request(
                Prompt(p.segments), candidates, fingerprint([spell(p.segments), wanted]), schema
            )
            for p in prompts
        ]

    def _content_free(self, asked: AskedQuestion) -> Prompt:
        """A model's own wording holds the options too, so it is applied to the emptied query."""
        form, episode = self.predictor.format, asked.episode
        if form.wording:
            emptied = replace(asked.part, episode=self._emptied(asked.part.episode))
            return render(self._settings.worded_for(form, emptied).episode, self._format)
        return render(self._emptied(episode), self._format)

    def _emptied(self, episode: Episode) -> Episode:
        grey = encode_image(Image.new("RGB", (224, 224), "grey"), lossless=True)[0]
        query, blank = episode.query, ImageRef(self._images.add(ImageSource(data=grey)))
        question = "N/A" if query.question and query.links != "placed" else query.question
        query = replace(query, images=(blank,) * len(query.images), question=question, turns=())
        return replace(episode, query=query)

    def _filled(self, blank: Prediction, requests: list[Request]) -> Prediction:
        answer, *baseline = (self._saved[request.key] for request in requests)
        if isinstance(answer, dict):
            return replace(blank, **answer)
        offsets = baseline[0] if baseline else [0.0] * len(answer)
        return replace(blank, scores=[x - y for x, y in zip(answer, offsets, strict=True)])

    def _ask(self, requests: list[Request], limits: tuple[int, ...], title: str) -> None:
        missing = list({r.key: r for r in requests if r.key not in self._saved}.values())
        chunk = CHUNK * self.predictor.copies
        with Progress(title, len(requests), len(requests) - len(missing)) as progress:
            for start in range(0, len(missing), chunk):
                answers = self._answers(missing[start : start + chunk], limits)
                append_entries(self._path, answers.items())
                self._saved |= answers
                progress.advance(len(answers))

    def _answers(self, requests: list[Request], limits: tuple[int, ...]) -> dict[str, Any]:
        answers: dict[str, Any] = {}
        if scored := [request for request in requests if request.candidates]:
            prompts, candidates = [r.prompt for r in scored], [r.candidates for r in scored]
            rows = self.predictor.score_prompts(prompts, candidates, self._images)
            for request, row in zip(scored, rows, strict=True):
                if any(map(math.isnan, row)):
                    raise UserError(f"The model's scores for {request.prompt.text!r:.200} are NaN.")
                answers[request.key] = [max(float(score), -1e30) for score in row]
        if written := [request for request in requests if not request.candidates]:
            prompts = [request.prompt for request in written]
            schemas = [request.schema for request in written]
            replies = write_replies(self.predictor, prompts, self._images, limits, schemas)
            for request, reply in zip(written, replies, strict=True):
                answers[request.key] = {"reply": str(reply), "cut": isinstance(reply, CutReply)}
                if usage := usage_of(reply):
                    answers[request.key] |= usage._asdict()
        return answers

    def _read_saved(self) -> None:
        for path in sorted(self.folder.glob("*.jsonl")):
            for key, answer in read_entries(path):
                self._saved.setdefault(key, answer)
