"""What a model is made from. Reading this needs no torch."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from mmicl.config import Section, as_list, resolve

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


class Lora(Section):
    """Low-rank adapters in the language model. They are the weight group `lora`."""

    rank: int = Field(16, ge=1)
    alpha: int = Field(32, ge=1)
    dropout: float = Field(0, ge=0, lt=1)
    targets: Annotated[list[str], BeforeValidator(as_list)] = ["q", "v", "q_proj", "v_proj"]
    """Names of the linear layers that get one."""


class ModelConfig(Section):
    """A preset's name stands for its keys: `model: small`, `model.image_size=224`."""

    pretrained: str | None = None
    """A whole model or an export, by hub name or folder."""
    assemble: Assembly | None = None
    """In place of `pretrained`: the parts to build a model from."""
    family: str | None = None
    """`instructblip`, `blip2` or `chat`. Default: what the model's own config says. In
    evaluation, `stock` runs a chat model through its own `forward`, at each picture's size."""
    lora: Lora | None = None
    image_size: int | None = Field(None, ge=8, le=4096)
    """Pictures are squashed to this many pixels a side, with no crop. Default: the model's own;
    448 for a chat model whose number of slots would otherwise vary with the picture."""
    image_mean: tuple[float, float, float] | None = None
    """For BLIP models. Default: the model's own, or CLIP's."""
    image_std: tuple[float, float, float] | None = None
    processor: dict[str, Any] = {}
    """For chat models: arguments of the processor. Tiling is off unless they turn it on."""
    slot_id: int | None = Field(None, ge=0)
    """For BLIP models: the token id of an image slot; `<imageN>` follows at `slot_id + 1 + N`.
    Default: the model's image token, or the first id that the tokenizer does not use."""
    proxies: int = Field(20, ge=1)
    """How many proxy tokens there are. Later images start again at `<image0>`."""
    space_before_proxy: bool = False
    """Put a bare `▁` before each proxy, as the legacy T5 tokenizer did."""
    qformer_text: Literal["none", "empty", "instruction"] = "none"
    """What InstructBLIP's Q-Former reads, in training and generation alike: nothing,
    `[CLS][SEP]`, or the prompt's text. With `instruction` its output cannot be cached."""
    max_tokens: int | None = Field(None, ge=1)
    """Limit on a prompt, slots included. Demonstrations are dropped to meet it. Default: 512 for
    BLIP models, and a chat model's own."""
    max_images: int = Field(64, ge=1)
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

    def with_defaults(self, **values: Any) -> "ModelConfig":
        """Fill in those of these settings that are still open."""
        unset = {key: value for key, value in values.items() if getattr(self, key) is None}
        return self.model_copy(update=unset)
