"""What the routes share: the model, which answers one request at a time, and reading uploads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from mmicl.classifier.config import ClassifierConfig
from mmicl.classifier.core import Classifier
from mmicl.classifier.examples import add_image
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.predictors.base import Predictor
from mmicl.serve.guard import MAX_IMAGE_BYTES


@dataclass
class Service:
    predictor: Predictor
    config: ClassifierConfig
    classifier: Classifier | None
    """Of `--examples`."""
    reject: bool
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def model(self) -> Iterator[None]:
        """Have the model to oneself. Input is checked before this, so a failure is the model's."""
        with self._lock:
            try:
                yield
            except UserError as error:
                cause = str(error).removesuffix(" The same command carries on.")
                raise HTTPException(502, f"The model did not answer: {cause}") from None


@dataclass(frozen=True)
class Upload:
    name: str
    data: bytes
    hash: str


def read_upload(file: object, field: str, bank: ImageBank) -> Upload:
    """Check an uploaded image and add it to `bank`. An error names the `field` and the file."""
    if not isinstance(file, UploadFile):
        raise UserError(f"{field}: it must be a file, not text.")
    name, data = file.filename or "without a name", file.file.read(MAX_IMAGE_BYTES + 1)
    if len(data) > MAX_IMAGE_BYTES:
        raise HTTPException(413, f"{field}: {name} is larger than {MAX_IMAGE_BYTES >> 20} MB.")
    try:
        if not data:
            raise UserError(f"{name} is empty")
        return Upload(name, data, add_image(bank, data, name))
    except UserError as error:
        raise UserError(f"{field}: {str(error).rstrip('.')}.") from None
