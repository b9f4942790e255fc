"""DINOv2 as a frozen encoder: one pass gives its class token and the mean of its middle patches."""

from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModel

from mmicl.classifier import pixels
from mmicl.io.errors import UserError
from mmicl.io.files import fingerprint
from mmicl.models.backbone import FrozenEncoder, FrozenStage
from mmicl.models.features import FeatureStore
from mmicl.models.hub import Base
from mmicl.models.weights import load_pretrained
from mmicl.predictors.backbone import cached

SIZE = 224
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], dtype=np.float32)


def widths(base: Base) -> dict[str, int]:
    """The parts of an image's features, in order."""
    config = base.read()
    if config.get("model_type") not in ("dinov2", "dinov2_with_registers"):
        raise UserError(f"The encoder must be a DINOv2 or model, not {config.get('model_type')}.")
    return {"object": config["hidden_size"], "centre": config["hidden_size"]} | pixels.WIDTHS


@lru_cache(maxsize=1)
def load(base: Base, device: torch.device) -> FrozenEncoder:
    model = load_pretrained(AutoModel, base.folder, torch.float32).to(device).eval()
    side = SIZE // model.config.patch_size
    middle = slice(side // 4, side - side // 4)

    def run(images: list[tuple[Tensor, Tensor]]) -> Tensor:
        batch, histograms = (torch.stack(part).to(device) for part in zip(*images, strict=True))
        tokens = model(pixel_values=batch).last_hidden_state
        patches = tokens[:, -(side**2) :].unflatten(1, (side, side))
        return torch.cat([tokens[:, 0], patches[:, middle, middle].mean((1, 2)), histograms], 1)

    mark = fingerprint(["classifier", 1, base.revision])
    stage = FrozenStage(run, mark, (sum(widths(base).values()),), title="classifier")
    return FrozenEncoder(_preprocess, [stage], device, torch.float32)


def store(base: Base, device: torch.device) -> FeatureStore:
    return cached(load(base, device))


def _preprocess(image: Image.Image) -> tuple[Tensor, Tensor]:
    """The whole image is squashed, since a crop could lose what tells its class."""
    squashed = np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BICUBIC), dtype=np.float32)
    normalised = torch.from_numpy((squashed / 255 - _MEAN) / _STD).permute(2, 0, 1)
    return normalised, torch.from_numpy(pixels.describe(image))
