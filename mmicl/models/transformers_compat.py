"""All that we take from below transformers' top level, which a release of it may move."""

from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.activations import GELUTanh, NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPooling as BaseModelOutputWithPooling


def is_layer(module: nn.Module) -> bool:
    """Whether a module is one of a model's repeated blocks."""
    return isinstance(module, GradientCheckpointingLayer)


def is_tanh_gelu(module: nn.Module) -> bool:
    return isinstance(module, NewGELUActivation | GELUTanh)


def load_image_processor(folder: Path) -> Any:
    """`AutoImageProcessor`, which the top level refuses without torchvision."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder, backend="pil")


def window_order(grids: Tensor, vision: Any) -> Tensor:
    """The order in which Qwen2.5-VL's attention windows hold the images' merged patches."""
    from transformers.vision_utils import get_vision_window_index

    names = ("spatial_merge_size", "window_size", "patch_size")
    order: Tensor = get_vision_window_index(grids, **{n: getattr(vision, n) for n in names})[0]
    return order


def set_image_argument(processor: Any, key: str, value: Any) -> None:
    """Change a setting of the image processor, so that it also holds once saved and loaded."""
    setattr(processor.image_processor, key, value)
    if key in getattr(processor, "images_kwargs", ()):  # Only the tokenizer's settings beat these.
        processor.tokenizer.init_kwargs[key] = value


def processor_without_video(config: Any) -> tuple[Any, dict[str, None]]:
    """A processor class for images alone, and the arguments that it is to be loaded with."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    stock = PROCESSOR_MAPPING[type(config)]
    parts = [name for name in stock.get_attributes() if name != "video_processor"]
    has_video = len(parts) < len(stock.get_attributes())
    members = {
        "get_attributes": classmethod(lambda _: parts),
        "video_processor": None,
        "has_video": has_video,
    }
    if has_video:  # SmolVLM2's own asks the video processor for its frame rate.
        members["apply_chat_template"] = transformers.ProcessorMixin.apply_chat_template
    return type(stock.__name__, (stock,), members), {"video_processor": None} if has_video else {}
