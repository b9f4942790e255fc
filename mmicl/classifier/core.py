"""The classifier: frozen features give a shortlist and their evidence, and the model votes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmicl.classifier import context, voting
from mmicl.classifier.config import ClassifierConfig
from mmicl.classifier.examples import Examples
from mmicl.classifier.features import USUAL, choose_features
from mmicl.classifier.ridge import Ridge, deal_folds
from mmicl.io.files import fingerprint
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import ImageInput, ImageLoader
from mmicl.io.images.sets import ImageSet
from mmicl.io.progress import Progress
from mmicl.predictors.base import Predictor

CHUNK = 32
EXAMPLES_FOR_HALF_TRUST = 20
METHOD = 2
"""Raise it whenever the same examples and model would give other answers."""


@dataclass(frozen=True)
class Prediction:
    """The answer for one image."""

    label: Any
    """The likeliest of the examples' labels. Empty if the model alone decides, and named none."""
    confidence: float
    """Its calibrated probability. It falls towards chance for an image that is not familiar."""
    familiarity: float
    """From 0 to 1: the cosine similarity of the nearest example."""
    familiar: bool
    """False for "none of these"."""
    probabilities: dict[Any, float]
    """Of every label."""
    nearest_neighbour: Any
    """What plain nearest neighbour answers."""
    example: int
    """The place of the label's nearest example."""
    vote: context.Vote | None
    """Nothing where the model was not asked."""


class Classifier:
    """Labels images from labelled examples. Any thread may call it."""

    def __init__(
        self,
        predictor: Predictor,
        examples: Examples,
        config: ClassifierConfig | None = None,
        between_steps: Callable[[], None] = lambda: None,
    ) -> None:
        """`between_steps` is called while it learns the examples, and ends that by raising."""
        self._predictor, self.examples = predictor, examples
        self.config = config or ClassifierConfig()
        self._lock = threading.Lock()
        hashes, images, classes = examples.hashes, examples.images, examples.classes
        self._features = choose_features(self.config.encoder, predictor, hashes[0], images)
        parts = []
        with Progress("Encoding examples", len(hashes)) as progress:
            for start in range(0, len(hashes), CHUNK):
                between_steps()
                parts.append(self._features(hashes[start : start + CHUNK], images))
                progress.advance(len(parts[-1]))
        self._vectors, mixtures = np.vstack(parts), self._features.mixtures()
        self._usual = mixtures[USUAL] ** 2
        self._members = [np.flatnonzero(classes == n) for n in range(len(examples.labels))]
        self._folds = deal_folds(classes)
        self._ridge = Ridge.tune(self._vectors, classes, self._folds, mixtures)
        self._calibrated_from, self.threshold = self._choose_thresholds()
        """Familiarities: below the first confidence falls, and below the second it rejects."""
        self.share, self._reason = self._choose_share(between_steps)
        """The model's share of the vote."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the answers could. It is empty if the model has none."""
        if not (model := self._predictor.fingerprint):
            return ""
        features = self._features.fingerprint
        settings = self.config.model_dump(exclude={"encoder"})
        return fingerprint([METHOD, model, features, self.examples.fingerprint, settings])

    @property
    def training_images(self) -> ImageSet:
        return self._predictor.training_images

    def predict(self, images: Sequence[ImageInput], *, explain: bool = False) -> list[Prediction]:
        """Label images. With `explain` the model votes on each, also where that cannot count."""
        bank = ImageBank()
        return self.predict_hashes([bank.add(image) for image in images], bank, explain=explain)

    def predict_hashes(
        self, hashes: Sequence[str], images: ImageLoader, *, explain: bool = False
    ) -> list[Prediction]:
        """As `predict`, for images that are already checked."""
        asked = set(hashes)

        def load(digest: str) -> Any:
            return images(digest) if digest in asked else self.examples.images(digest)

        with self._lock:
            chunks = (hashes[start : start + CHUNK] for start in range(0, len(hashes), CHUNK))
            return [each for chunk in chunks for each in self._predict(chunk, load, explain)]

    def _predict(
        self, hashes: Sequence[str], images: ImageLoader, explain: bool
    ) -> list[Prediction]:
        vectors, labels = self._features(hashes, images), self.examples.labels
        evidence = self._ridge.probabilities(vectors)
        likeness = self._likeness(vectors)
        counts = [voting.can_change(row, self.config.shortlist, self.share) for row in evidence]
        asked = [n for n, matters in enumerate(counts) if matters or explain]
        queries = [(hashes[n], self._retrieve(evidence[n], likeness[n])) for n in asked]
        votes, predictions = dict(zip(asked, self._ask(queries, images), strict=True)), []
        width = next(iter(self._features.widths.values()))
        neighbours = (vectors[:, :width] @ self._vectors[:, :width].T).argmax(1)
        for n, row in enumerate(evidence):
            shares = voting.mix(row, votes[n].shares, self.share) if counts[n] else row
            best = int(shares.argmax())
            familiarity = float(likeness[n].max().clip(0, 1))
            if familiarity < self._calibrated_from:  # Calibration has seen no image so far away.
                shares = shares ** max((familiarity / self._calibrated_from) ** 2, 1e-3)
                shares /= shares.sum()
            members = self._members[best]
            unanswered = self.share == 1 and counts[n] and not votes[n].shares
            predictions.append(
                Prediction(
                    "" if unanswered else labels[best],
                    0.0 if unanswered else float(shares[best]),
                    familiarity,
                    familiarity >= self.threshold,
                    dict(zip(labels, shares.tolist(), strict=True)),
                    labels[self.examples.classes[neighbours[n]]],
                    int(members[likeness[n, members].argmax()]),
                    votes.get(n),
                )
            )
        return predictions

    def _ask(
        self, queries: Sequence[tuple[str, Sequence[int]]], images: ImageLoader
    ) -> list[context.Vote]:
        """A shortlist that the user has chosen is shown whole, or refused."""
        chosen = not self.config.model_fields_set.isdisjoint({"shortlist", "shots"})
        return context.ask(self._predictor, self.examples, queries, images, may_shorten=not chosen)

    def _likeness(self, vectors: np.ndarray) -> np.ndarray:
        """[images, examples]: cosine similarities."""
        return np.asarray((vectors * self._usual) @ self._vectors.T)

    def _retrieve(self, evidence: np.ndarray, likeness: np.ndarray) -> list[int]:
        """The nearest examples of the likeliest classes: the first of each, then the second."""
        ranked = []
        for number in np.argsort(-evidence, kind="stable")[: self.config.shortlist]:
            rows = self._members[number][np.isfinite(likeness[self._members[number]])]
            ranked.append(rows[np.argsort(-likeness[rows], kind="stable")])
        shots = range(self.config.shots)
        return [int(rows[shot]) for shot in shots for rows in ranked if shot < len(rows)]

    def _choose_thresholds(self) -> tuple[float, float]:
        """The familiarity that the examples have among each other, and a lower one to reject at.

        A few examples may be alike by chance. So the fewer there are, the nearer the second lies
        to the familiarity that they have among other labels' examples.
        """
        classes, among_all, among_other_labels = self.examples.classes, [], []
        for start in range(0, min(len(classes), 64 * CHUNK), 8 * CHUNK):  # A fair sample.
            rows = slice(start, start + 8 * CHUNK)
            likeness = self._likeness(self._vectors[rows])
            np.fill_diagonal(likeness[:, start:], -1)
            among_all += likeness.max(1).tolist()
            likeness[classes[rows, None] == classes] = -1
            among_other_labels += likeness.max(1).tolist()
        # Each is a little below what 95% of the examples reach.
        levels = 0.95 * np.quantile([among_other_labels, among_all], 0.05, axis=1)
        least, most = self._features.familiar
        cautious, strict = np.maximum(levels, least)
        trust = len(classes) / (len(classes) + EXAMPLES_FOR_HALF_TRUST)
        twice_as_far = 1 - 2 * (1 - strict)
        rejecting = max(cautious + trust * (strict - cautious), twice_as_far)
        return float(min(strict, most)), float(min(rejecting, most))

    def _choose_share(self, between_steps: Callable[[], None]) -> tuple[float, str]:
        """Test the model on the left-out examples about which the features are least sure."""
        if self.config.context is not None:
            return self.config.context, "as set"
        if not self._features.are_learnt:
            return voting.SHARES[-1], "since there are no learnt features"
        evidence, classes = self._ridge.left_out, self.examples.classes
        held = np.flatnonzero(self._folds >= 0)
        if not len(held) or not self.config.trials:
            return voting.USUAL_SHARE, "the default"
        # A model that was always right would gain this much. If that is too little, ask nothing.
        rows = held[np.argsort(evidence[held].max(1), kind="stable")][: self.config.trials]
        if -np.log(evidence[rows, classes[rows]] + 1e-12).sum() <= voting.EVIDENCE:
            return 0.0, "since the features left it nothing to correct"
        likeness = self._likeness(self._vectors[rows])
        likeness[self._folds[rows, None] == self._folds] = -np.inf
        queries = [
            (self.examples.hashes[row], self._retrieve(evidence[row], near))
            for row, near in zip(rows, likeness, strict=True)
        ]
        votes = []
        with Progress("Testing the model", len(queries)) as progress:
            for start in range(0, len(queries), 8):
                between_steps()
                some = queries[start : start + 8]
                votes += [vote.shares for vote in self._ask(some, self.examples.images)]
                progress.advance(len(some))
        truths = classes[rows].tolist()
        pairs = zip(votes, truths, strict=True)
        right = sum(max(vote, key=vote.__getitem__, default=-1) == truth for vote, truth in pairs)
        own = int((evidence[rows].argmax(1) == truths).sum())
        reason = f"since of the {len(rows)} least sure it got {right} right, and the features {own}"
        return voting.choose_share(evidence[rows], votes, truths), reason

    def describe(self) -> str:
        """What was chosen from the examples, in plain sentences."""
        examples, ridge, held = self.examples, self._ridge, self._folds >= 0
        right = (ridge.left_out.argmax(1) == examples.classes)[held].sum()
        tested = (
            f"Left out in turn, {right:,} of {held.sum():,} examples were labelled right"
            if held.any()
            else "With one example of each label none can be left out, so the confidence is rough"
        )
        return "\n".join(
            [
                f"{len(examples.hashes):,} examples of {len(examples.labels):,} labels. "
                f"Features: {self._features.name}.",
                f"{tested}. Mixture of features: {ridge.mixture}. "
                f"Temperature: {1 / ridge.sharpness:.3f}.",
                f"The model's share of the vote is {self.share:.0%}, {self._reason}.",
                f'Below a familiarity of {self.threshold:.2f}, an image is "none of these".',
            ]
        )
