"""What differs between families of chat models: image settings, and the shape of image features."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mmicl.io.errors import UserError
from mmicl.models.config import ModelConfig
from mmicl.models.tokens import ImageLayout
from mmicl.models.transformers_compat import (
    BaseModelOutputWithPooling,
    set_image_argument,
    window_order,
)

Pixels = Mapping[str, Any]
"""What the image processor made of some images."""


class Family:
    """A model whose projector gives one vector for each of an image's slots, as LLaVA's does."""

    wording = "usual"
    """Its entry in `configs/wordings.yaml`."""
    projectors: tuple[str, ...] = (
        "connector",
        "multi_modal_projector",
        "projector",
        "aligner",
        "embed_vision",
    )
    stacked = False
    """Whether `forward` is known to take all images' features as one tensor. The probe tries it."""
    lone_form = False
    """Whether a prompt's only image takes another form than one of several does."""
    causal_in_full = False
    """Whether slots see one another in both directions only in layers with a sliding window."""
    fewest_slots = 1
    """Of an image that the model can take."""
    max_pixels: int | None = None
    """The default budget, for a model that takes images of any size."""
    has_tiles = False
    """Whether it squashes an image into a square, unless it is set to cut it into tiles."""
    blank_line = False
    """Whether llama.cpp writes a blank line before an image that is not cut into tiles."""

    def two_way(self, stock: Any) -> bool:
        """Whether an image's slots see one another in both directions."""
        return getattr(stock.get_text_config(), "use_bidirectional_attention", None) == "vision"

    def fit_images(self, processor: Any, stock: Any, config: ModelConfig) -> dict[str, Any]:
        """Put the pixel budget and tiling into the processor, so that it is saved with them.

        Returns the changes that the stock model's config, `stock`, then needs.
        """
        if config.max_pixels or config.tiling:
            raise UserError(
                f"model.max_pixels and model.tiling are not known for {stock.model_type} models. "
                "Set the processor's own arguments with model.processor.KEY=…"
            )
        return {}

    def tiled_settings(self, processor: Any, stock: Any, along: int) -> dict[str, Any]:
        """The settings, beside `tiling`, that give an image so many tiles along its longer side."""
        raise NotImplementedError

    def in_company(self, pixels: Pixels) -> Pixels:
        """The first of two images, for a family with a `lone_form`."""
        raise NotImplementedError

    def features(self, output: Any) -> Tensor:
        """[slots, …]: all that `forward` reads of what `get_image_features` returned.

        Features that enter deeper layers, as Qwen3-VL's do, lie beside the first.
        """
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
        joined = [torch.cat([part.reshape(-1, part.shape[-1]) for part in own]) for own in layers]
        return torch.cat(joined, -1)

    def encoder_output(self, features: Tensor, width: int, *, stacked: bool = False) -> Any:
        """`features` as `get_image_features` would have returned them."""
        first, *deeper = torch.split(features, width, -1)
        output = BaseModelOutputWithPooling(pooler_output=first[None] if stacked else [first])
        output["deepstack_features"] = [[layer] for layer in deeper]
        output["router_logits"] = None  # Granite Docling's passes on those of its vision tower.
        return output

    def before_projector(self, seen: Tensor, output: Any, pixels: Pixels, stock: Any) -> Tensor:
        """What is cached while the projector trains. `seen` was its input."""
        return seen

    def project(self, projector: Any, cached: Tensor, stock: Any) -> Tensor:
        """Run the projector on some images' `before_projector`, joined along the first axis."""
        return torch.as_tensor(projector(cached))

    def arrange(self, projected: Tensor, layout: ImageLayout, inner: Any) -> Tensor:
        """One image's part of `project`, as its `features`."""
        return projected.flatten(0, -2)


def _tiles(config: ModelConfig, side: int, least: int = 1) -> int:
    """How many tiles of this many pixels a side the budget holds."""
    if (count := int(config.max_pixels or 0) // side**2) < least:
        raise UserError(
            f"model.max_pixels={config.max_pixels} is too few: this model needs {least * side**2}."
        )
    return count


def _refuse_tiling(config: ModelConfig) -> None:
    if config.tiling:
        raise UserError("This model reads images whole, so it has no model.tiling.")


class SmolVlm(Family):
    wording, has_tiles, blank_line = "smolvlm", True, True

    def tiled_settings(self, processor: Any, stock: Any, along: int) -> dict[str, Any]:
        side = processor.image_processor.max_image_size["longest_edge"]
        return {"max_pixels": (along * side) ** 2}

    def fit_images(self, processor: Any, stock: Any, config: ModelConfig) -> dict[str, Any]:
        images = processor.image_processor
        images.do_image_splitting, side = bool(config.tiling), images.max_image_size["longest_edge"]
        if config.max_pixels and config.tiling:
            images.size = {"longest_edge": side * math.isqrt(_tiles(config, side))}
        elif config.max_pixels and config.max_pixels < side**2:
            unit = stock.vision_config.patch_size * stock.scale_factor
            across = math.isqrt(_tiles(config, unit))
            images.max_image_size = {"longest_edge": across * unit}
            images.size, processor.image_seq_len = dict(images.max_image_size), across**2
        return {}


class Gemma(Family):
    wording, stacked, has_tiles = "gemma", True, True

    def tiled_settings(self, processor: Any, stock: Any, along: int) -> dict[str, Any]:
        return {
            "max_pixels": (along + 1) * stock.vision_config.image_size**2,
            "processor": {"pan_and_scan_min_crop_size": 1},  # Or else a thin image stays whole.
        }

    def two_way(self, stock: Any) -> bool:
        return True

    def fit_images(self, processor: Any, stock: Any, config: ModelConfig) -> dict[str, Any]:
        if config.max_pixels:
            crops = _tiles(config, stock.vision_config.image_size, 3 if config.tiling else 1) - 1
            set_image_argument(processor, "pan_and_scan_max_num_crops", max(crops, 2))
        if config.tiling:
            set_image_argument(processor, "do_pan_and_scan", True)
        return {}


class Gemma4(Family):
    """Images keep their shape, and are scaled to one of a few numbers of slots."""

    wording, causal_in_full = "gemma", True
    _SLOTS = (70, 140, 280, 560, 1120)

    def fit_images(self, processor: Any, stock: Any, config: ModelConfig) -> dict[str, Any]:
        _refuse_tiling(config)
        if config.max_pixels:
            images = processor.image_processor
            most = _tiles(config, images.patch_size * images.pooling_kernel_size, self._SLOTS[0])
            slots = max(count for count in self._SLOTS if count <= most)
            set_image_argument(processor, "max_soft_tokens", slots)
        return {}


class Mistral(Family):
    """Images keep their shape, with a limit on the longer side."""

    max_pixels, fewest_slots = 768**2, 2

    def fit_images(self, processor: Any, stock: Any, config: ModelConfig) -> dict[str, Any]:
        _refuse_tiling(config)
        if config.max_pixels:
            images, unit = processor.image_processor, processor.patch_size
            unit *= processor.spatial_merge_size
            side = min(unit * math.isqrt(_tiles(config, unit, 4)), images.size["longest_edge"])
            images.size = {"longest_edge": side}
        return {}


class InternVl(Family):
    stacked, has_tiles = True, True

    def tiled_settings(self, processor: Any, stock: Any, along: int) -> dict[str, Any]:
        return {"max_pixels": (along + 1) * processor.image_processor.size["height"] ** 2}

    def fit_images(self, processor: Any, stock: Any, config: ModelConfig) -> dict[str, Any]:
        images = processor.image_processor
        if config.max_pixels:  # One more tile shows the whole image.
            images.max_patches = max(1, _tiles(config, images.size["height"]) - 1)
        if not config.tiling:
            images.max_patches = 1
        return {}


class OneVision(Family):
    """It tiles a prompt's only image, and gives each of several images one tile."""

    lone_form = True

    def fit_images(self, processor: Any, stock: Any, config: ModelConfig) -> dict[str, Any]:
        side, grids = stock.vision_config.image_size, stock.image_grid_pinpoints
        if config.max_pixels:  # One more tile shows the whole image.
            most = _tiles(config, side, 2) - 1
            grids = [grid for grid in grids if math.prod(grid) <= most * side**2]
        if config.tiling is False or not grids:
            grids = [[side, side]]
        processor.image_processor.image_grid_pinpoints = grids
        return {} if grids == stock.image_grid_pinpoints else {"image_grid_pinpoints": grids}

    def in_company(self, pixels: Pixels) -> Pixels:
        return {key: value[:1] for key, value in pixels.items()}

    def arrange(self, projected: Tensor, layout: ImageLayout, inner: Any) -> Tensor:
        sizes, ratio = torch.tensor([layout.size]), inner.config.vision_aspect_ratio
        packed = inner.pack_image_features([projected], sizes, inner.image_newline, ratio)
        return torch.as_tensor(packed[0][0])


class Gridded(Family):
    """Images keep their shape, as a grid of patches that are merged into slots."""

    projectors = ("visual.merger", *Family.projectors)

    def fit_images(self, processor: Any, stock: Any, config: ModelConfig) -> dict[str, Any]:
        _refuse_tiling(config)
        if config.max_pixels:
            images = processor.image_processor
            _tiles(config, images.patch_size * images.merge_size)
            least = min(images.size["shortest_edge"], config.max_pixels // 4)
            images.size = {"shortest_edge": least, "longest_edge": config.max_pixels}
            for older in ("min_pixels", "max_pixels"):  # On loading, they would replace `size`.
                vars(images).pop(older, None)
        return {}


class Qwen(Gridded):
    wording, max_pixels = "qwen", 768**2

    def before_projector(self, seen: Tensor, output: Any, pixels: Pixels, stock: Any) -> Tensor:
        deeper = self.features(output)[:, output.pooler_output[0].shape[-1] :]
        return torch.cat([seen, deeper.reshape(len(seen), deeper.numel() // len(seen))], -1)

    def project(self, projector: Any, cached: Tensor, stock: Any) -> Tensor:
        vision = stock.vision_config
        width = getattr(vision, "embed_dim", vision.hidden_size)
        merged, deeper = projector(cached[:, :width].contiguous()), cached[:, width:]
        return torch.cat([merged, deeper.reshape(len(merged), deeper.numel() // len(merged))], -1)


class WindowedQwen(Qwen):
    """Its projector sees the patches in the order of their attention windows."""

    def before_projector(self, seen: Tensor, output: Any, pixels: Pixels, stock: Any) -> Tensor:
        windows = window_order(pixels["image_grid_thw"], stock.vision_config)
        return seen.reshape(len(windows), -1)[windows.argsort()].reshape(seen.shape)


_FAMILIES: Mapping[type[Family], Sequence[str]] = {
    SmolVlm: ("idefics3", "smolvlm"),
    Gemma: ("gemma3",),
    Gemma4: ("gemma4", "gemma4_unified"),
    Mistral: ("mistral3",),
    InternVl: ("internvl",),
    OneVision: ("llava_onevision",),
    Qwen: ("qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "cosmos3_omni"),
    WindowedQwen: ("qwen2_5_vl",),
}


def family_of(model_type: str, image_processor: Any) -> Family:
    """A model type that is not listed is known by its image processor, and left to the probe."""
    size = getattr(image_processor, "size", None) or {}
    has_grid = hasattr(image_processor, "merge_size") and size.get("shortest_edge")
    listed = (kind for kind, types in _FAMILIES.items() if model_type in types)
    return next(listed, Gridded if has_grid else Family)()
