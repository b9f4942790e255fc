"""The classifier as a `Predictor`, so that it is asked and evaluated as any way of answering is."""

from collections.abc import Sequence

from mmicl.classifier.config import ClassifierConfig
from mmicl.classifier.core import Classifier
from mmicl.classifier.examples import Examples, label_text
from mmicl.episodes.formats import TURNS
from mmicl.episodes.prompt import Prompt
from mmicl.io.config import validate
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import ImageLoader
from mmicl.predictors.base import Predictor
from mmicl.predictors.nearest import NearestExample
from mmicl.ways.way import Way


class ClassifierPredictor(Predictor):
    """It replies with the label of a prompt's one image, from all of a way's examples."""

    format = TURNS
    scores_any_text = False

    def __init__(self, model: Predictor, way: Way) -> None:
        self.model = model
        """The one that votes."""
        self.classifier = Classifier(model, examples_of(way), config_of(way))
        self.fingerprint = self.classifier.fingerprint
        self.settings, self.device_name = model.settings, model.device_name
        self.training_images, self.checkpoint = model.training_images, model.checkpoint

    def generate_prompts(
        self, prompts: Sequence[Prompt], images: ImageLoader, max_new_tokens: int = 32
    ) -> list[str]:
        for prompt in prompts:
            if (count := len(prompt.images)) != 1:
                raise UserError(f"The classifier labels one image at a time, and not {count}.")
        hashes = [prompt.images[0] for prompt in prompts]
        return [label_text(each.label) for each in self.classifier.predict_hashes(hashes, images)]

    def score_prompts(
        self, prompts: Sequence[Prompt], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]:
        raise UserError("The classifier chooses among its own labels, and scores no others.")


def voter(predictor: Predictor) -> Predictor:
    """The model behind a way of answering, for a classifier of other examples."""
    if isinstance(predictor, NearestExample):
        raise UserError("The nearest example has no model, and takes only its own examples.")
    return predictor.model if isinstance(predictor, ClassifierPredictor) else predictor


def config_of(way: Way) -> ClassifierConfig:
    return validate(ClassifierConfig, dict(way.classifier_settings), "classifier_settings")


def examples_of(way: Way) -> Examples:
    way.require_examples()
    samples, images = way.examples.samples, way.examples.images
    for sample in samples:
        if len(sample.images) != 1 or len(set(sample.answers)) != 1:
            raise UserError(
                f"The classifier's example '{sample.id}' needs one image and one label."
            )
    hashes = [sample.images[0].hash for sample in samples]
    files = [way.examples.files.get(digest) or images.stored(digest)[0] for digest in hashes]
    labels, names = [s.answers[0] for s in samples], [s.id for s in samples]
    return Examples.check(list(zip(files, labels, strict=True)), names)
