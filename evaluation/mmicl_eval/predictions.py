"""Asking a model, and saving its answers as they come."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from mmicl.errors import UserError
from mmicl.files import write_bytes
from mmicl.media import ImageLoader
from mmicl.predict import Predictor
from mmicl.progress import Progress
from mmicl.prompt import render_answers, truncate
from mmicl_eval.benchmarks.base import Question

VERSION = 1
CHUNK = 100


@dataclass(frozen=True)
class Prediction:
    """One line of a predictions file: all that is needed to score it, and to repeat it."""

    id: str
    prompt: str
    images: list[str]
    demonstrations: list[str]
    dropped_demonstrations: int
    group: str
    candidates: list[str]
    scores: list[float]
    truth: str
    version: int = VERSION

    @property
    def answer(self) -> str | None:
        """The best candidate. A tie is no answer."""
        best = max(self.scores)
        return self.candidates[self.scores.index(best)] if self.scores.count(best) == 1 else None

    @property
    def correct(self) -> bool:
        return self.answer == self.truth


def predict(
    predictor: Predictor, questions: Sequence[Question], images: ImageLoader, path: Path
) -> list[Prediction]:
    """Answer the questions that the file lacks. The caller's folder vouches for what it has."""
    found = read_predictions(path)[: len(questions)] if path.exists() else []
    write_bytes(path, b"".join(map(_line, found)))
    with Progress(path.stem, len(questions), len(found)) as progress, path.open("ab") as stream:
        for start in range(len(found), len(questions), CHUNK):
            chunk = _ask(predictor, questions[start : start + CHUNK], images)
            stream.writelines(map(_line, chunk))
            stream.flush()
            found += chunk
            progress.advance(len(chunk))
    return found


def read_predictions(path: Path) -> list[Prediction]:
    """The lines up to the first that is not whole, as after an interruption."""
    found = []
    for line in path.read_bytes().splitlines():
        try:
            found.append(Prediction(**json.loads(line)))
        except (ValueError, TypeError):
            break
    return found


def _line(prediction: Prediction) -> bytes:
    return json.dumps(asdict(prediction), ensure_ascii=False).encode() + b"\n"


def _ask(
    predictor: Predictor, questions: Sequence[Question], images: ImageLoader
) -> list[Prediction]:
    fitted = [truncate(question.episode, predictor.fits) for question in questions]
    candidates = [
        render_answers(e, q.candidates) for (e, _), q in zip(fitted, questions, strict=True)
    ]
    scores = predictor.score_prompts([prompt for _, prompt in fitted], candidates, images)
    predictions = []
    for question, (episode, prompt), texts, row in zip(
        questions, fitted, candidates, scores, strict=True
    ):
        if np.isnan(row).any():
            raise UserError(f"The model's scores for '{episode.query.id}' are not numbers.")
        predictions.append(
            Prediction(
                id=episode.query.id,
                prompt=prompt.text,
                images=prompt.images,
                demonstrations=[sample.id for sample in episode.demonstrations],
                dropped_demonstrations=len(question.episode.demonstrations)
                - len(episode.demonstrations),
                group=episode.query.group or " ".join(image.hash for image in episode.query.images),
                candidates=texts,
                scores=[float(score) for score in row],
                truth=prompt.target,
            )
        )
    return predictions
