"""What the routes share: the model, its thread, and checking uploaded images."""

from dataclasses import dataclass, field

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from mmicl.classifier.config import ClassifierConfig
from mmicl.classifier.core import Classifier
from mmicl.classifier.examples import add_image
from mmicl.episodes.replies import REPLY_TOKENS, Decoding
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.predictors.base import Predictor
from mmicl.serve.guard import MAX_IMAGE_BYTES
from mmicl.serve.worker import Worker
from mmicl.ways.asking import decoding_of
from mmicl.ways.way import Way


@dataclass(frozen=True)
class Service:
    name: str
    """What clients call the model."""
    predictor: Predictor
    config: ClassifierConfig
    classifier: Classifier | None
    """Of `--examples`, or of the model's way of answering."""
    reject: bool
    worker: Worker = field(default_factory=Worker)


def usual_decoding(model: Predictor, way: Way | None) -> Decoding:
    """For a request that sets nothing."""
    return decoding_of(model, way) if way else Decoding(max(REPLY_TOKENS, model.least_new_tokens))


@dataclass(frozen=True)
class Upload:
    name: str
    data: bytes
    hash: str


def read_upload(file: object, field: str, bank: ImageBank) -> Upload:
    """`check_upload`, for a form's file."""
    if not isinstance(file, UploadFile):
        raise UserError(f"{field}: it must be a file, not text.")
    data = file.file.read(MAX_IMAGE_BYTES + 1)
    return check_upload(data, file.filename or "without a name", field, bank)


def check_upload(data: bytes, name: str, field: str, bank: ImageBank) -> Upload:
    """Check an image and add it to `bank`. An error names the `field` and the file."""
    if len(data) > MAX_IMAGE_BYTES:
        raise HTTPException(413, f"{field}: {name} is larger than {MAX_IMAGE_BYTES >> 20} MB.")
    try:
        if not data:
            raise UserError(f"{name} is empty")
        return Upload(name, data, add_image(bank, data, name))
    except UserError as error:
        raise UserError(f"{field}: {str(error).rstrip('.')}.") from None
