"""All that we take from below transformers' top level, which a release of it may move."""

import inspect
import sys
from functools import cache
from importlib import import_module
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


def is_siglip_mlp(module: nn.Module) -> bool:
    """Whether it is like those in SigLIP's layers, as CLIP's and InternViT's are."""
    return dict(module.named_children()).keys() == {"fc1", "activation_fn", "fc2"}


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


def image_arguments(processor: Any) -> dict[str, Any]:
    """What a processor adds to its image processor's own settings in each call."""
    saved = processor.tokenizer.init_kwargs
    merged = processor._merge_kwargs(tokenizer_init_kwargs=saved, return_tensors="pt")
    named = inspect.getfullargspec(processor._process_images).args
    return {key: merged[key] for key in named if key in merged} | dict(merged["images_kwargs"])


def process_images(processor: Any, images: list[Any], **arguments: Any) -> tuple[Any, list[str]]:
    """One prompt's images as pixels, and the text that stands for each. It uses no tokenizer."""
    pixels, texts = processor._process_images([images], **arguments)
    return pixels, texts


def processor_without_video(config: Any, class_name: str = "") -> tuple[Any, dict[str, None]]:
    """A processor class for images alone, and the arguments that it is to be loaded with.

    `class_name` is the one that the model's files name.
    """
    stock = _processor_class(config, class_name)
    all_parts = stock.get_attributes()
    parts = [name for name in all_parts if name != "video_processor"]
    has_video = parts != all_parts

    class WithoutVideo(transformers.ProcessorMixin):  # type: ignore[misc]
        """Comes between a stock processor and its base, which would refuse a missing part."""

        def __init__(self, *given: Any, **named: Any) -> None:
            named = dict(zip(all_parts, given, strict=False)) | named
            named.pop("video_processor", None)
            super().__init__(**named)

    members = {
        "get_attributes": classmethod(lambda _: parts),
        "video_processor": None,
        "has_video": has_video,
    }
    if has_video:  # SmolVLM2's own asks the video processor for its frame rate.
        members["apply_chat_template"] = transformers.ProcessorMixin.apply_chat_template
    stills = type(stock.__name__, (stock, WithoutVideo), members)
    return stills, {"video_processor": None} if has_video else {}


def _processor_class(config: Any, class_name: str) -> Any:
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    if not hasattr(transformers, class_name):
        class_name = str(PROCESSOR_MAPPING_NAMES[config.model_type])
    if class_name == "PixtralProcessor" and not transformers.utils.is_torchvision_available():
        return _pixtral_processor()
    return getattr(transformers, class_name)


@cache
def _pixtral_processor() -> Any:
    """Mistral's asks for torchvision, but takes only one function that Pillow's side has too."""
    package = "transformers.models.pixtral"
    needed = f"{package}.image_processing_pixtral"
    sys.modules[needed] = import_module(f"{package}.image_processing_pil_pixtral")
    try:
        return import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[needed]
