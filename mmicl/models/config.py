"""What a model is made from. Reading this needs no torch."""

from typing import Any, Literal

from pydantic import Field, model_validator

from mmicl.config import Section, resolve

FP16_REFUSED = "fp16 is not supported: large T5 models overflow in it. Use bf16 or fp32."


class Assembly(Section):
    """An InstructBLIP put together from parts. A part with no `pretrained` source starts random."""

    vision: str | None = None
    """A DINOv2 model, by hub name or folder."""
    language: str | None = None
    """A T5 or decoder-only language model, by hub name or folder. Random ones read bytes."""
    vision_config: dict[str, Any] = {}
    """Arguments of `InstructBlipVisionConfig`, for a random vision model."""
    language_config: dict[str, Any] = {}
    """Changes to the language model's config; for a random one all of it, with `model_type`."""
    qformer_config: dict[str, Any] = {}
    """Arguments of `InstructBlipQFormerConfig`."""
    queries: int = Field(32, ge=1)
    """Slots for each image."""
    seed: int = 0
    """Seeds the random parts."""


class ModelConfig(Section):
    """A preset's name stands for its keys: `model: small`, `model.image_size=224`."""

    family: Literal["instructblip"] = "instructblip"
    pretrained: str | None = None
    """A whole model, by hub name or folder."""
    assemble: Assembly | None = None
    """In place of `pretrained`: the parts to build a model from."""
    image_size: int = Field(224, ge=8, le=2048)
    """Pictures are squashed to this many pixels a side, with no crop."""
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)
    slot_id: int | None = Field(None, ge=0)
    """Token id of an image slot; `<imageN>` follows at `slot_id + 1 + N`. Default: the first
    id that the tokenizer does not use."""
    proxies: int = Field(20, ge=1)
    """How many proxy tokens there are. Later images start again at `<image0>`."""
    qformer_text: Literal["none", "empty"] = "none"
    """What the Q-Former reads, in training and generation alike: nothing, or `[CLS][SEP]`."""
    max_tokens: int = Field(512, ge=1)
    """Limit on a prompt, slots included. Demonstrations are dropped to meet it."""
    max_images: int = Field(20, ge=1)
    """Limit on a prompt's images."""
    max_target_tokens: int = Field(128, ge=2)
    """Longer targets are cut, and counted in the log."""

    @classmethod
    def expand(cls, values: Any) -> Any:
        return resolve(values, "model") if isinstance(values, str | dict) else values

    @model_validator(mode="after")
    def _one_origin(self) -> "ModelConfig":
        if (self.pretrained is None) == (self.assemble is None):
            raise ValueError("set either pretrained or assemble")
        return self

    def sources(self) -> list[str]:
        """The hub names or folders whose weights this model starts from."""
        parts = (self.assemble.vision, self.assemble.language) if self.assemble else ()
        return [name for name in (self.pretrained, *parts) if name]
