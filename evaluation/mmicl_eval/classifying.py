"""Answering a trial that has examples with the classifier, as `mmicl classify` would."""

from dataclasses import replace
from typing import Any

import numpy as np

from mmicl.classifier.core import CHUNK, Classifier
from mmicl.errors import note
from mmicl.io.images import ImageLoader
from mmicl.io.progress import Progress
from mmicl.predictors.base import Predictor
from mmicl_eval.questions import Prediction, Trial, as_items
from mmicl_eval.scoring import groups_of
from mmicl_eval.statistics import mean_percent


def classify(
    trial: Trial, predictor: Predictor, images: ImageLoader
) -> tuple[list[Prediction], dict[str, Any]]:
    """The predictions, and what the results say beside their score."""
    assert trial.examples
    classifier = Classifier(predictor, *trial.examples)
    note(classifier.describe())
    predictions, hits = [], []
    with Progress(trial.name, len(trial.questions)) as progress:
        for start in range(0, len(trial.questions), CHUNK):
            questions = trial.questions[start : start + CHUNK]
            hashes = [question.episode.query.images[0].hash for question in questions]
            answers = classifier.predict_hashes(hashes, images)
            for question, found in zip(questions, answers, strict=True):
                shares = np.maximum([found.probabilities[c] for c in question.candidates], 1e-300)
                prompt = found.vote.prompt if found.vote else ""
                blank = Prediction.blank(question)
                predictions.append(replace(blank, scores=np.log(shares).tolist(), prompt=prompt))
                hits.append(found.nearest_neighbour in blank.truths)
            progress.advance(len(questions))
    nearest = mean_percent(np.array(hits), groups_of(as_items(predictions)))
    return predictions, {"nearest_neighbour": nearest, "chosen": classifier.describe()}
