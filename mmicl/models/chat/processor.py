"""A chat model's own processor, with our image settings put into it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import transformers
from PIL import Image

from mmicl.config import typed
from mmicl.episodes.formats import family_wording
from mmicl.errors import UserError
from mmicl.io.files import fingerprint, to_json
from mmicl.models import weights
from mmicl.models.chat.families import Pixels, family_of
from mmicl.models.config import ModelConfig
from mmicl.models.hub import Base
from mmicl.models.transformers_compat import processor_without_video, set_image_argument

MAX_IMAGES = 4096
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
        self.stock_config, self.stock = _load(base.folder, remote_code=remote_code)
        self._tokenizer_core = getattr(self.stock.tokenizer, "backend_tokenizer", None)
        self._own_pre_tokenizer = getattr(self._tokenizer_core, "pre_tokenizer", None)
        self.family = family_of(self.stock_config.model_type)
        self.config = config = self._with_defaults(config)
        """With the format and its wording filled in."""
        images = self.stock.image_processor
        if hasattr(images, "do_image_splitting"):
            images.do_image_splitting = False
        self.model_changes: dict[str, Any] = {}
        """What these image settings need of the stock model's config."""
        if not config.squashes:
            self.model_changes = self.family.fit_images(self.stock, self.stock_config, config)
        for key, value in config.processor.items():
            if not hasattr(images, key):
                raise UserError(f"model.processor: this model's image processor has no '{key}'.")
            set_image_argument(self.stock, key, typed(value))
        defaults, saved = getattr(self.stock, "images_kwargs", {}), self.stock.tokenizer.init_kwargs
        self._arguments = {key: saved.get(key, value) for key, value in defaults.items()}

    def _with_defaults(self, config: ModelConfig) -> ModelConfig:
        max_tokens = self.context and self.context - ANSWER_ROOM
        config = config.with_defaults(format="chat", max_tokens=max_tokens)
        if config.format == "mic":
            config.note_unused("mic-format", "wording")
            return config
        own: dict[str, Any] = {"wording": family_wording(self.family.wording) | config.wording}
        if "max_images" not in config.model_fields_set:
            own["max_images"] = MAX_IMAGES
        budget = None if config.image_size else self.family.max_pixels
        return config.model_copy(update=own).with_defaults(max_pixels=budget)

    @property
    def context(self) -> int | None:
        """The most tokens that the model can hold, if it says."""
        return getattr(self.stock_config.get_text_config(), "max_position_embeddings", None)

    @property
    def fingerprint(self) -> str:
        """Covers all that decides an image's pixels."""
        settings = [self.stock.image_processor.to_json_string(), self.config.image_size]
        return fingerprint([self.base.revision, settings, transformers.__version__])

    def squash(self, image: Image.Image) -> Image.Image:
        side = self.config.image_size
        return image.resize((side, side), Image.Resampling.BICUBIC) if side else image

    def pixels(self, image: Image.Image, alone: bool = False) -> Pixels:
        """What the image processor makes of an image that is its prompt's only one, or is not."""
        paired = self.family.lone_form and not alone
        images = [self.squash(image)] * (1 + paired)
        try:
            found = self.stock.image_processor([images], return_tensors="pt", **self._arguments)
        except ValueError as error:
            size = "×".join(map(str, image.size))
            raise UserError(f"The model refuses an image of {size} pixels: {error}") from None
        return self.family.in_company(found) if paired else dict(found)

    def save(self, folder: Path) -> None:
        """Write the tokenizer, the template and the image settings, for `AutoProcessor`."""
        with weights.quietly(), self._tokenizer_as_it_came():
            self.stock.save_pretrained(folder)
        video = self.base.read("video_preprocessor_config.json")
        video = video or self.base.read("processor_config.json").get("video_processor", {})
        if not video and self.stock.has_video:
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


def _load(folder: Path, *, remote_code: bool) -> tuple[Any, Any]:
    """The model's config, and its processor without the video part, which needs torchvision."""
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
                stills, more = processor_without_video(config)
                processor = stills.from_pretrained(folder, **more)
    except (OSError, ValueError, KeyError, ImportError, TypeError) as error:
        raise UserError(f"Cannot load the processor in {folder}: {error!s:.300}") from None
    if not getattr(processor, "chat_template", None) or not hasattr(processor, "image_processor"):
        raise UserError(f"The model in {folder} has no chat template, or takes no images.")
    return config, processor
