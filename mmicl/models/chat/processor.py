"""A chat model's own processor, with our image settings put into it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import transformers
from PIL import Image

from mmicl.episodes.formats import family_wording
from mmicl.io.config import typed
from mmicl.io.errors import UserError
from mmicl.io.files import fingerprint, to_json
from mmicl.models import weights
from mmicl.models.chat.families import Pixels, family_of
from mmicl.models.config import ModelConfig
from mmicl.models.hub import Base
from mmicl.models.transformers_compat import (
    image_arguments,
    process_images,
    processor_without_video,
    set_image_argument,
)

MAX_IMAGES = 4096
_SAFE_SIDE, _SAFE_RATIO = 32, 8
"""Every model takes an image with sides this long, one at most so many times the other."""
_REFUSALS = (ValueError, ArithmeticError, IndexError, RuntimeError)
_TALL, _WIDE, _THIN = 1.4, 2, 4
"""The longer side over the shorter. A page is tall; a camera's 3:2 or 16:9 is not yet wide."""
_SMALL_SIDE = 768
FEWEST_ALONG, _MOST_ALONG = 3, 4
"""Tiles along a long image. On two, much of a receipt's or a page's print is misread."""
ANSWER_ROOM = 128
"""By default a prompt leaves this much of the context free."""


class Unsupported(UserError):
    """A model that we cannot run exactly. Its own `forward` can still evaluate it from pixels."""


def probe_image(width: int, height: int) -> Image.Image:
    noise = np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(noise)


class Processor:
    def __init__(self, base: Base, config: ModelConfig, *, remote_code: bool = False) -> None:
        self.base = base
        self.stock_config, self.stock = _load(base, remote_code=remote_code)
        self._tokenizer_core = getattr(self.stock.tokenizer, "backend_tokenizer", None)
        self._own_pre_tokenizer = getattr(self._tokenizer_core, "pre_tokenizer", None)
        self.slot_id: int | None = getattr(self.stock_config, "image_token_id", None)
        self.slot = str(self.stock.tokenizer.convert_ids_to_tokens(self.slot_id or 0))
        """The token of an image's slots, if `slot_id` is known."""
        self.has_video: bool = getattr(self.stock, "has_video", False)
        """Whether the stock processor has a video part, which ours goes without."""
        self.family = family_of(self.stock_config.model_type, self.stock.image_processor)
        self.config = config = self._with_defaults(config)
        """With the format and its wording filled in."""
        images = self.stock.image_processor
        if hasattr(images, "do_image_splitting"):
            images.do_image_splitting = False
        self.model_changes: dict[str, Any] = {}
        """What these image settings need of the stock model's config."""
        if config.tiling == "auto" and (fixed := config.changed("image_size processor")):
            raise UserError(f"model.tiling=auto has no effect beside model.{fixed[0]}. Remove one.")
        self.follows_shape = config.tiling == "auto" and self.family.has_tiles
        """Whether a tall or wide image is left to a second processor, which is set to cut tiles."""
        if not config.squashes:
            whole = (
                config.model_copy(update={"tiling": None}) if config.tiling == "auto" else config
            )
            self.model_changes = self.family.fit_images(self.stock, self.stock_config, whole)
        if config.blank_line is not None:
            self._set_blank_line(config.blank_line)
        for key, value in config.processor.items():
            if not hasattr(images, key):
                raise UserError(f"model.processor: this model's image processor has no '{key}'.")
            set_image_argument(self.stock, key, typed(value))
        self._arguments = image_arguments(self.stock)
        self._usable_size = lru_cache(maxsize=4096)(self._find_usable_size)
        self._tiling_processor = cache(self._load_tiling_processor)

    def _with_defaults(self, config: ModelConfig) -> ModelConfig:
        max_tokens = self.context and self.context - ANSWER_ROOM
        config = config.with_defaults(format="chat", max_tokens=max_tokens)
        if config.format == "mic":
            config.refuse_changes("mic-format", "wording")
            return config
        own: dict[str, Any] = {"wording": family_wording(self.family.wording) | config.wording}
        if "max_images" not in config.model_fields_set:
            own["max_images"] = MAX_IMAGES
        budget = None if config.image_size else self.family.max_pixels
        return config.model_copy(update=own).with_defaults(max_pixels=budget)

    def _set_blank_line(self, wanted: bool) -> None:
        """It goes into the chat template, so that every engine that reads an export writes it.

        It takes the place of white space before the image, which would join it in one token.
        """
        if not self.family.blank_line:
            raise UserError("model.blank_line is for SmolVLM and Idefics3 models. Remove it.")
        image = self.stock.image_token
        changes = [(image, f"\\n\\n{image}"), (f" {image}", image), (f"\\n{image}", image)]
        start = "".join(f"{{% filter replace('{old}', '{new}') %}}" for old, new in changes)
        end, template = "{% endfilter %}" * len(changes), self.stock.chat_template
        if template.startswith(start):
            template = template.removeprefix(start).removesuffix(end)
        self.stock.chat_template = start + template + end if wanted else template

    def tiled_settings(self, along: int) -> dict[str, Any]:
        """The fixed settings that give an image so many tiles along its longer side."""
        return {"tiling": True} | self.family.tiled_settings(self.stock, self.stock_config, along)

    def tiles_along(self, size: tuple[int, int]) -> int:
        """How many tiles an image's shape asks for along its longer side, within the budget."""
        width, height = size
        ratio = max(size) / min(size)
        elongated = ratio >= (_TALL if height > width else _WIDE) and max(size) > _SMALL_SIDE
        if not self.follows_shape or not (elongated or ratio >= _THIN):
            return 1
        along, budget = min(max(int(ratio) + 1, FEWEST_ALONG), _MOST_ALONG), self.config.max_pixels
        while budget and along > 1 and self.tiled_settings(along)["max_pixels"] > budget:
            along -= 1
        return along

    def _load_tiling_processor(self, along: int) -> "Processor":
        return Processor(self.base, self.config.model_copy(update=self.tiled_settings(along)))

    @property
    def context(self) -> int | None:
        """The most tokens that the model can hold, if it says."""
        return getattr(self.stock_config.get_text_config(), "max_position_embeddings", None)

    @property
    def fingerprint(self) -> str:
        """Covers all that decides an image's pixels."""
        settings = [self.stock.image_processor.to_json_string(), self.config.image_size]
        if self.follows_shape and self.config.max_pixels:  # It limits the tiles of long images.
            settings.append(self.config.max_pixels)
        return fingerprint([self.base.revision, settings, transformers.__version__])

    def squash(self, image: Image.Image) -> Image.Image:
        """An image as the model's processor is given it: in `image_size`, or a size it takes."""
        side = self.config.image_size
        size = (side, side) if side else self._usable_size(image.size)
        return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)

    def pixels(self, image: Image.Image, alone: bool = False) -> Pixels:
        """What the image processor makes of an image. Some have a larger form, which `alone` takes.

        That is the form of a prompt's only image in a family with a `lone_form`, and of a tall or
        wide image where tiles follow the shape.
        """
        return self.process(image, alone)[0]

    def sketch(self, size: tuple[int, int], alone: bool) -> tuple[Pixels, str]:
        """`process` for an image of this size, less the work that changes only pixels' values."""
        rough = {"resample": Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}
        return self.process(Image.new("RGB", size, "grey"), alone, **rough)

    def process(self, image: Image.Image, alone: bool = False, **more: Any) -> tuple[Pixels, str]:
        """`pixels`, and the text that takes the place of the image's marker."""
        if alone and (along := self.tiles_along(image.size)) > 1:
            return self._tiling_processor(along).process(image, **more)
        try:
            return self._process(self.squash(image), alone, **more)
        except _REFUSALS as error:
            size = "×".join(map(str, image.size))
            raise UserError(f"The model refuses an image of {size} pixels: {error}") from None

    def _process(self, image: Image.Image, alone: bool, **more: Any) -> tuple[Pixels, str]:
        paired = self.family.lone_form and not alone
        images = [image, image] if paired else [image]
        try:
            pixels, texts = process_images(self.stock, images, **self._arguments | more)
        except (NotImplementedError, AttributeError, KeyError, TypeError):
            pixels, texts = {}, []
        if not texts:
            raise Unsupported("its processor does not say which tokens an image takes")
        return self.family.in_company(pixels) if paired else dict(pixels), texts[0]

    def _find_usable_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """A thin or tiny image that the model cannot take is stretched until it can."""
        width, height = size
        if min(size) >= max(_SAFE_SIDE, max(size) / _SAFE_RATIO):
            return size
        while min(width, height) < max(_SAFE_SIDE, max(size)):
            with suppress(*_REFUSALS, Unsupported):
                text = self._process(Image.new("RGB", (width, height)), alone=True)[1]
                if text.count(self.slot) >= self.family.fewest_slots:
                    break
            width, height = (2 * n if n == min(width, height) else n for n in (width, height))
        return width, height

    def save(self, folder: Path) -> None:
        """Write the tokenizer, the template and the image settings, for `AutoProcessor`."""
        with weights.quietly(), self._tokenizer_as_it_came():
            self.stock.save_pretrained(folder)
        video = self.base.read("video_preprocessor_config.json")
        video = video or self.base.read("processor_config.json").get("video_processor", {})
        if not video and self.has_video:
            video = self.base.read("preprocessor_config.json")
        if video:
            (folder / "video_preprocessor_config.json").write_bytes(to_json(video))

    @contextmanager
    def _tokenizer_as_it_came(self) -> Iterator[None]:
        """Without what `Escaper` has taught it."""
        core = self._tokenizer_core or SimpleNamespace(pre_tokenizer=None)
        taught, core.pre_tokenizer = core.pre_tokenizer, self._own_pre_tokenizer
        try:
            yield
        finally:
            core.pre_tokenizer = taught


def _load(base: Base, *, remote_code: bool) -> tuple[Any, Any]:
    """The model's config, and its processor without the video part, which needs torchvision."""
    folder = base.folder
    files = map(base.read, ("processor_config.json", "preprocessor_config.json"))
    class_name = next(
        (str(own["processor_class"]) for own in files if "processor_class" in own), ""
    )
    try:
        with weights.quietly():
            config = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=remote_code, attn_implementation=None
            )
            if remote_code:
                processor = transformers.AutoProcessor.from_pretrained(
                    folder, trust_remote_code=True
                )
            else:
                stills, more = processor_without_video(config, class_name)
                # By default, pixels would depend on whether torchvision is installed.
                processor = stills.from_pretrained(folder, backend="pil", **more)
    except (OSError, ValueError, KeyError, ImportError, TypeError) as error:
        advice = (
            " It needs mmicl's extra [torchvision]." if "torchvision" in str(error).lower() else ""
        )
        raise UserError(f"Cannot load the processor in {folder}: {error!s:.300}{advice}") from None
    if not getattr(processor, "chat_template", None) or not hasattr(processor, "image_processor"):
        raise UserError(f"The model in {folder} has no chat template, or takes no images.")
    return config, processor
