"""Embeddings of images and texts for retrieving demonstrations, cached by content."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from mmicl.episodes.prompt import Image, Prompt
from mmicl.episodes.selection import unit_vectors
from mmicl.io.config import MODEL_ORIGINS, validate
from mmicl.io.errors import UserError
from mmicl.io.files import cache_root, fingerprint, note_unusable_cache
from mmicl.io.images.decoding import ImageLoader, content_hash
from mmicl.io.progress import Progress
from mmicl.models.config import ModelConfig
from mmicl.models.hub import fetch_base

if TYPE_CHECKING:
    from mmicl.models.backbone import FrozenEncoder
    from mmicl.models.chat.tokens import ChatTokenizer

BATCH = 32
MAX_TEXT_TOKENS = 128
VECTORS = "vectors-"
"""How the name of a file of stored vectors starts."""
IMAGE_SETTINGS = {"tiling", "max_pixels", "image_size", "processor"}
"""Those of a chat model that decide its features."""


@contextmanager
def _optional(path: Path) -> Iterator[None]:
    """Go on without a cache that is damaged or cannot be written."""
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        note_unusable_cache(f"{path} cannot be used: {error}.")


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    cache = sqlite3.connect(path, timeout=600)
    cache.execute("CREATE TABLE IF NOT EXISTS vectors (key TEXT PRIMARY KEY, vector BLOB)")
    return cache


class Embedder:
    """A pretrained encoder. It is loaded, and torch with it, only if the cache lacks something."""

    def __init__(self, name: str) -> None:
        self._name, self._base = name, fetch_base(name)
        self.fingerprint = fingerprint(["v1", self._base.revision])

    def images(self, hashes: Sequence[str], images: ImageLoader) -> np.ndarray:
        return self._cached(hashes, lambda rows: self._images([images(hashes[i]) for i in rows]))

    def texts(self, texts: Sequence[str]) -> np.ndarray:
        keys = ["text " + content_hash(text.encode()) for text in texts]
        return self._cached(keys, lambda rows: self._texts([texts[i] for i in rows]))

    def _cached(self, keys: Sequence[str], compute: Callable[[list[int]], Any]) -> np.ndarray:
        """Unit vectors in fp16, which also hides the last bits in which batches differ."""
        path = cache_root() / "embeddings" / f"{self.fingerprint}.sqlite"
        blobs: dict[str, bytes] = {}
        with _optional(path), closing(_connect(path)) as cache:
            for key in keys:
                blobs.update(cache.execute("SELECT key, vector FROM vectors WHERE key = ?", [key]))
        missing = list({key: row for row, key in enumerate(keys) if key not in blobs}.values())
        with Progress(f"Embedding with {self._name}", len(missing)) as progress:
            for start in range(0, len(missing), BATCH):
                rows = missing[start : start + BATCH]
                vectors = unit_vectors(compute(rows).float().cpu().numpy())
                pairs = zip(rows, vectors, strict=True)
                entries = [(keys[row], vector.astype("<f2").tobytes()) for row, vector in pairs]
                blobs.update(entries)
                with _optional(path), closing(_connect(path)) as cache, cache:
                    cache.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", entries)
                progress.advance(len(rows))
        joined = b"".join(blobs[key] for key in keys)
        return np.frombuffer(joined, "<f2").reshape(len(keys), -1) if keys else np.zeros((0, 1))

    @cached_property
    def _model(self) -> Any:
        import torch
        from transformers import AutoModel

        from mmicl.models.hardware import choose_device
        from mmicl.models.weights import load_pretrained

        model = load_pretrained(AutoModel, self._base.folder, torch.float32, unused=("pooler.",))
        return model.to(choose_device()).eval().requires_grad_(False)

    @cached_property
    def _processor(self) -> Any:
        from mmicl.models.transformers_compat import load_image_processor

        try:
            return load_image_processor(self._base.folder)
        except (OSError, ValueError) as error:
            raise UserError(f"{self._name} is not an image encoder: {error!s:.200}") from None

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(self._base.folder)
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"{self._name} is not a text encoder: {error!s:.200}") from None

    def _images(self, images: list[Any]) -> Any:
        pixels = self._processor(images, return_tensors="pt").pixel_values.to(self._model.device)
        if hasattr(self._model, "get_image_features"):
            return self._model.get_image_features(pixel_values=pixels).pooler_output
        return self._model(pixel_values=pixels).last_hidden_state[:, 0]

    def _texts(self, texts: list[str]) -> Any:
        tokens = self._tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_TEXT_TOKENS, return_tensors="pt"
        ).to(self._model.device)
        if hasattr(self._model, "get_text_features"):
            return self._model.get_text_features(**tokens).pooler_output
        return (self._model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)


class Vision(NamedTuple):
    """The image path of a chat model that is loaded, where that is its base's own."""

    encoder: "FrozenEncoder"
    tokens: "ChatTokenizer"


@dataclass(frozen=True)
class Encoding:
    """Where a chat model's vectors come from, so that retrieval repeats no work of answering."""

    device: str = "auto"
    precision: str = "auto"
    vision: Vision | None = None
    """That of the model that answers. It serves if it has the encoder's base and image settings."""
    stored: Path | None = None
    """A folder that `ChatEmbedder.store` may have written to."""


class ChatEmbedder(Embedder):
    """The mean of the features that a chat model is given of an image. It shares their cache."""

    def __init__(self, name: str, settings: Mapping[str, Any], encoding: Encoding) -> None:
        super().__init__(name)
        for key in sorted(settings.keys() - IMAGE_SETTINGS):
            raise UserError(f"selection.image_settings.{key} has no effect on an image's features.")
        values = {"pretrained": name, **settings}
        self._config = validate(ModelConfig, values, "selection.image_settings")
        self._encoding = encoding
        own = self._config.model_dump(exclude_defaults=True, exclude=set(MODEL_ORIGINS))
        if encoding.precision != "auto":
            own["precision"] = encoding.precision
        self.fingerprint = fingerprint([self.fingerprint, own])

    def images(self, hashes: Sequence[str], images: ImageLoader) -> np.ndarray:
        if hashes and all(digest in self._stored for digest in hashes):
            return np.stack([self._stored[digest] for digest in hashes])
        return self._cached(hashes, lambda rows: self._pooled([hashes[i] for i in rows], images))

    def store(self, folder: Path, hashes: Sequence[str], images: ImageLoader) -> None:
        """Save these images' vectors, so that another machine need not encode them."""
        if self._stored:
            return
        data = safetensors.numpy.save(dict(zip(hashes, self.images(hashes, images), strict=True)))
        (folder / f"{VECTORS}{self.fingerprint}-{content_hash(data)}.safetensors").write_bytes(data)

    @cached_property
    def _stored(self) -> dict[str, np.ndarray]:
        """They never enter the cache, so a folder from elsewhere changes only its own answers."""
        folder = self._encoding.stored
        for path in folder.glob(f"{VECTORS}{self.fingerprint}-*") if folder else ():
            if path.stem.endswith(content_hash(data := path.read_bytes())):
                with suppress(SafetensorError):
                    return safetensors.numpy.load(data)
        return {}

    def _pooled(self, hashes: list[str], images: ImageLoader) -> Any:
        import torch

        from mmicl.models.features import FeatureStore

        encoder, tokens = self._vision
        tokens.measure(hashes, images)
        # Each image in the form that it has among others, which answering will then find cached.
        keys = [tokens.feature_keys(Prompt((Image(digest),) * 2))[0] for digest in hashes]
        features = FeatureStore(encoder, cache_root() / "features").get(keys, images)
        return torch.stack([each.float().mean(0) for each in features])

    @cached_property
    def _vision(self) -> Vision:
        """Of a model that is loaded for this alone, only the vision encoder is kept."""
        from mmicl.models.chat.backbone import Chat
        from mmicl.models.chat.layout import answering_layout
        from mmicl.models.chat.processor import Processor
        from mmicl.models.hardware import inference_hardware
        from mmicl.models.loading import build_model

        config, lent = answering_layout(self._config), self._encoding.vision
        if lent and lent.tokens.processor.fingerprint == Processor(self._base, config).fingerprint:
            return lent
        device, dtype = inference_hardware(self._encoding.device, self._encoding.precision)
        backbone = cast(Chat, build_model(config, dtype).backbone)
        return Vision(backbone.freeze([], device, dtype), backbone.tokens)


def is_chat_model(name: str) -> bool:
    """It is known by its token for an image's slots, which only BLIP models have too."""
    settings = fetch_base(name).read()
    has_slots = settings.keys() & {"image_token_id", "image_token_index"}
    return bool(has_slots) and "blip" not in str(settings.get("model_type"))


def image_embedder(name: str, settings: Mapping[str, Any], encoding: Encoding) -> Embedder:
    """`settings` are those of a chat model."""
    if is_chat_model(name):
        return ChatEmbedder(name, settings, encoding)
    if settings:
        raise UserError(f"selection.image_settings has no effect: {name} is no chat model.")
    return Embedder(name)


def own_encoder(config: ModelConfig) -> dict[str, Any]:
    """The settings of a selection that retrieves by a chat model's own features.

    They hold an image's text, and so suit open answers. DINOv2's tell classes apart better.
    """
    layout = config.model_dump(mode="json", exclude_unset=True, include=IMAGE_SETTINGS)
    return {"image_encoder": config.pretrained, "image_settings": layout}
