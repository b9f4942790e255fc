"""What a model is made from. Reading this needs no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mmicl.episodes.formats import Format, Wording
from mmicl.io.config import Section, as_list, resolve, typed
from mmicl.io.errors import UserError
from mmicl.outputs import migrations

FP16_REFUSED = "fp16 is not supported: large T5 models overflow in it. Use bf16 or fp32."
THINKING_TOKENS = 2048
LossOn = Literal["last", "repeated", "later", "all"]
Channels = Annotated[tuple[float, float, float], BeforeValidator(as_list)]
Arguments = Annotated[dict[str, Any], BeforeValidator(typed)]
"""Another library's settings, in which a number written as text is a number."""
LoraTargets = Annotated[
    list[str], AfterValidator(migrations.lora_targets), BeforeValidator(as_list)
]
_WITHOUT_EFFECT = {
    "chat": "image_mean image_std slot_id proxies space_before_proxy qformer_text",
    "instructblip": "processor",
    "blip2": "processor",
}


class Assembly(Section):
    """An InstructBLIP put together from parts. A part with no `pretrained` source starts random."""

    vision: str | None = None
    """A DINOv2 model, by hub name or folder."""
    language: str | None = None
    """A T5 or decoder-only language model, by hub name or folder. Random ones read bytes."""
    vision_config: Arguments = {}
    """Arguments of `InstructBlipVisionConfig`, for a random vision model."""
    language_config: Arguments = {}
    """Changes to the language model's config; for a random one all of it, with `model_type`."""
    qformer_config: Arguments = {}
    """Arguments of `InstructBlipQFormerConfig`."""
    queries: int = Field(32, ge=1)
    """Slots for each image."""
    seed: int = 0
    """Seeds the random parts. Default in training: the run's `seed`."""


class Lora(Section):
    """Low-rank adapters in the language model. They are the weight group `lora`."""

    rank: int = Field(16, ge=1)
    """The inner size of each adapter."""
    alpha: int = Field(32, ge=1)
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: float = Field(0, ge=0, lt=1)
    """On an adapter's input, in training."""
    targets: LoraTargets = Field(["query_value"], min_length=1)
    """The linear layers that get one, by kind (`query_value`, `attention`, `mlp`) or by name, such
    as `o_proj`. Recurrent layers count as attention."""
    depth: float = Field(1, gt=0, le=1)
    """The share of the model's layers that get adapters, counted from the last. The backward pass
    stops at the first of them."""


class ModelConfig(Section):
    """A preset's name stands for its keys: `model: small`, `model.image_size=224`."""

    pretrained: str | None = None
    """A whole model or an export, by hub name or folder."""
    assemble: Assembly | None = None
    """In place of `pretrained`: the parts to build a model from."""
    family: str | None = None
    """`instructblip`, `blip2` or `chat`. Default: what the model's own config says. In
    evaluation, `stock` runs a chat model from pixels, one prompt at a time."""
    lora: Lora | None = None
    """Adds low-rank adapters to the language model: the weight group `lora`."""
    quantization: Literal["nf4"] | None = None
    """For chat models: hold the language layers in 4 bits. With `lora`, this is QLoRA."""
    format: Literal["mic", "chat"] | None = None
    """`mic` is flat text with image declarations. `chat` is turns, in the family's wording.
    Default: the checkpoint's own; for an untuned chat model, `chat`."""
    wording: Wording = {}
    """In the `chat` format: changes to the family's phrases, by the kind of question."""
    system: str = ""
    """The system text of every prompt."""
    instruction: str = ""
    """Text before every prompt's first demonstration."""
    think: bool = False
    """Let a thinking model reason before it answers. It can then only generate. In training, it
    learns the reasoning that answers start with."""
    max_pixels: int | None = Field(None, ge=64, le=1 << 26)
    """For chat models: the most pixels that the model sees of an image, tiles included. Default:
    589,824 (768²) for Qwen's, and otherwise the model's own."""
    tiling: bool | Literal["auto"] | None = None
    """For chat models: cut every image into tiles, or none. `auto` cuts only tall and wide ones.
    Default: a run's or an export's own, and else `auto`. A new training chooses from its images."""
    blank_line: bool | None = None
    """For SmolVLM: a blank line stands before each image. Default: only in training a SmolVLM
    without tiles, since llama.cpp writes one there."""
    image_size: int | None = Field(None, ge=8, le=4096)
    """Images are squashed to this many pixels a side, with no crop. Default: a BLIP model's own.
    A chat model's are not, except to 448 in the `mic` format, if their slots would vary."""
    image_mean: Channels | None = None
    """For BLIP models. Default: the model's own, or CLIP's."""
    image_std: Channels | None = None
    """As `image_mean`: what each colour channel is divided by."""
    processor: dict[str, Any] = {}
    """For chat models: more arguments of the image processor."""
    slot_id: int | None = Field(None, ge=0)
    """For BLIP models: the token id of an image slot; `<imageN>` follows at `slot_id + 1 + N`.
    Default: the model's image token, or the first id that the tokenizer does not use."""
    proxies: int = Field(20, ge=1)
    """How many proxy tokens there are. Later images start again at `<image0>`."""
    space_before_proxy: bool = False
    """Put a bare `▁` before each proxy, as the legacy T5 tokenizer did."""
    qformer_text: Literal["none", "empty", "instruction"] = "none"
    """What InstructBLIP's Q-Former reads, in training and generation alike: nothing,
    `[CLS][SEP]`, or the prompt's text. With `instruction` its output cannot be cached. Default: a
    run's or an export's own; `instruction` for Salesforce's, and `empty` for MMICL's."""
    max_tokens: int | None = Field(None, ge=1)
    """Limit on a prompt, slots included. Demonstrations are dropped to meet it. Default: 512 for
    BLIP models, and a chat model's own."""
    max_images: int = Field(64, ge=1)
    """Limit on a prompt's images. In the `chat` format the default is 4,096."""
    max_target_tokens: int | None = Field(None, ge=2)
    """Training refuses a longer target. Default: only the model's context limits it."""

    @classmethod
    def expand(cls, values: Any) -> Any:
        return resolve(values, "model") if isinstance(values, str | dict) else values

    @model_validator(mode="after")
    def _one_origin(self) -> "ModelConfig":
        if (self.pretrained is None) == (self.assemble is None):
            raise ValueError("set either pretrained or assemble")
        return self

    @property
    def prompt_format(self) -> Format:
        turns = self.format == "chat"
        return Format(turns, self.wording if turns else {}, self.system, self.instruction)

    @property
    def squashes(self) -> bool:
        """Whether a chat model's images must all take the same tokens."""
        return self.format == "mic" and self.max_pixels is None and self.tiling is None

    def changed(self, names: str) -> list[str]:
        """Those of these settings that are not at their default."""
        fields = type(self).model_fields
        return [name for name in names.split() if getattr(self, name) != fields[name].default]

    def refuse_changes(self, family: str, names: str) -> None:
        for name in self.changed(names):
            raise UserError(f"model.{name} has no effect on a {family} model. Remove it.")

    def refuse_without_effect(self, family: str, stored: Mapping[str, Any] | None = None) -> None:
        """What a checkpoint or an export holds, `stored`, is let through."""
        own = self.model_dump(mode="json")
        names = _WITHOUT_EFFECT.get(family, "").split()
        given = [name for name in names if not stored or stored.get(name) != own[name]]
        self.refuse_changes(family, " ".join(given))
        if not stored and self.assemble and self.assemble.vision and self.assemble.vision_config:
            raise UserError(
                "model.assemble.vision_config has no effect on a pretrained model.assemble.vision. "
                "Remove one of them."
            )

    def refuse_chat_settings(self) -> None:
        given = self.changed("quantization wording think max_pixels tiling blank_line")
        if self.format == "chat":
            given.append("format=chat")
        for name in given:
            raise UserError(f"model.{name} is for chat models, and this is a BLIP model.")

    def sources(self) -> list[str]:
        """The hub names or folders whose weights this model starts from."""
        parts = (self.assemble.vision, self.assemble.language) if self.assemble else ()
        return [name for name in (self.pretrained, *parts) if name]

    def seeded(self, seed: int) -> "ModelConfig":
        """With this seed for an assembly that names none of its own."""
        if not seed or not self.assemble or "seed" in self.assemble.model_fields_set:
            return self
        return self.model_copy(update={"assemble": self.assemble.model_copy(update={"seed": seed})})

    def unless_given(self, **values: Any) -> "ModelConfig":
        """With these settings, except those that the user or a preset has given."""
        unset = {key: value for key, value in values.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset)

    def with_defaults(self, **values: Any) -> "ModelConfig":
        """Fill in those of these settings that are still open."""
        unset = {key: value for key, value in values.items() if getattr(self, key) is None}
        return self.model_copy(update=unset)
