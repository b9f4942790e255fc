"""The settings of a training stage."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from mmicl.io.config import MODEL_ORIGINS, Section, as_list, load_config, merge, resolve, typed
from mmicl.io.errors import UserError
from mmicl.io.hooks import HookName
from mmicl.models.checkpoint import find_checkpoint, read_info
from mmicl.models.config import FP16_REFUSED, Lora, LossOn, ModelConfig
from mmicl.training.schedule import OptimizerConfig

# These follow from our own settings. A second value for one could only disagree.
_DERIVED = {
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "micro_batch_tokens",
    "gradient_accumulation_steps": "micro_batch_tokens",
    "gradient_clipping": "optimizer.clip",
    "optimizer": "optimizer",
    "scheduler": "optimizer.schedule",
    "bf16": "precision",
    "fp16": "precision",
    "torch_autocast": "precision",
}


class CacheConfig(Section):
    enabled: bool = True
    """Keep frozen image features on disk, for later steps, stages and runs."""
    folder: Path | None = None
    """Default: `features` under `MMICL_CACHE`."""
    max_gb: float | None = Field(None, ge=0)
    """The size to which this run may fill the folder. Default: the folder's budget, which is 50
    unless `mmicl cache --max-gb` has changed it."""


class ValidationConfig(Section):
    """Loss and few-shot accuracy on the data set's validation split."""

    every: int | None = Field(None, ge=1)
    """Steps between validations; step 0 and the last have one too. The best checkpoint is kept."""
    episodes: int = Field(256, ge=1)
    """How many are asked, from the start of the split."""


class BenchmarkConfig(Section):
    """A benchmark or a suite that is run during training, and logged beside the loss."""

    name: str
    """As for `mmicl eval`."""
    data: str
    """As its `--data`."""
    every: int = Field(500, ge=1)
    """Steps between runs; the last step has one too. Each saves a checkpoint, and evaluates it."""
    settings: dict[str, Any] = {}
    """Those of the evaluation, such as `{limit: 200, shots: 4}`."""


class TrainConfig(Section):
    data: str
    """From `mmicl build`, or the shards of `mmicl export-data`: a folder or an fsspec URL."""
    out: Path
    """The run's folder."""
    model: ModelConfig
    """With `init`, these keys change the checkpoint's own."""
    init: Path | None = None
    """A run or checkpoint to start from, such as Stage I's."""
    trainable: Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)]
    """Weight groups: qformer, projection, attention_query, attention_key, attention_value,
    embeddings, lora, and self_attention_query, all that the original code trained of T5."""
    loss_on: LossOn = "last"
    """Which answers carry loss: the query's alone (`last`), or in the `chat` format also those that
    repeat an earlier one (`repeated`), all but the first (`later`), or `all`. Nothing tells the
    first answer's form. Nor can a made-up label be known before it is shown, so with those `later`
    is `repeated`."""
    respell: float = Field(0, ge=0, le=1)
    """For JSON answers: the chance that the fields of three words or more that a query shares with
    a demonstration are misspelt in both alike. That teaches the model to copy them. They carry
    loss only in the query."""
    too_long: Literal["refuse", "skip"] = "refuse"
    """What to do about episodes that do not fit the model with their whole answer and the
    demonstrations that it needs. They are found before step 1. `skip` shows others instead."""
    unspellable: Literal["refuse", "skip"] = "refuse"
    """The same, for answers with characters that the model's tokenizer lacks."""
    keep_demonstrations: bool = False
    """Never drop demonstrations to fit: an episode that does not fit whole is too long."""
    steps: int | None = Field(None, ge=1)
    """Updates to make. If it is not set, or only `epochs=N` is given, `epochs` decides."""
    epochs: float = Field(1, gt=0)
    """Passes over the training episodes, where `steps` does not decide."""
    batch_size: int = Field(16, ge=1)
    """Episodes in an update, over all ranks."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """The most tokens that a rank holds at once; a longer episode goes alone. It changes no
    result. Default: as many as fit, up to 16,384 on a GPU and 4,096 on a CPU."""
    micro_batch_size: int | None = Field(None, ge=1)
    """The most episodes that a rank holds at once, beside that."""
    memory_gb: float | None = Field(None, gt=0)
    """What each rank may plan with, as on a shared device. Default: all of its device's memory."""
    group_by_length: bool = True
    """Fill each batch with episodes of like length. It saves padding, but unmixes the tasks."""
    optimizer: OptimizerConfig = OptimizerConfig()
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto` is bf16 where the hardware has it."""
    deepspeed: dict[str, Any] = Field("zero2", validate_default=True)
    """A preset, a DeepSpeed JSON file, or its keys."""
    cache: CacheConfig = CacheConfig()
    pack: bool = True
    """Let episodes share a row, where that saves work."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Compute each layer again in the backward pass, to save memory. `auto` does so where the
    longest episode would not fit otherwise."""
    compile: bool | str = Field(False, union_mode="left_to_right")
    """`torch.compile` the language model's layers, of T5 the feed-forward ones: `true`, or a
    backend's name."""
    readers: int = Field(16, ge=1)
    """Threads on each rank that read the coming steps from storage."""
    validation: ValidationConfig = ValidationConfig()
    benchmark: BenchmarkConfig | None = None
    """A benchmark or a suite to run during training."""
    loss: HookName | None = None
    """Your own, as `module:name`: from a micro-batch's target tokens to the loss of each."""
    callbacks: Annotated[list[HookName], BeforeValidator(as_list)] = []
    """Your own, each as `module:name`: called after every step, and may return figures to log."""
    log_to: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(as_list)] = [
        "tensorboard"
    ]
    """Beside `metrics.jsonl`. Weights & Biases reads its own `WANDB_*` variables."""
    seed: int = 0
    """Decides the order of episodes, dropout, and how new weights start."""
    save_every: int = Field(500, ge=1)
    """Steps between checkpoints."""
    keep_checkpoints: int = Field(1, ge=1)
    """How many of the newest are kept, beside the best."""

    @classmethod
    def expand(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not values.get("init"):
            return values
        saved = read_info(find_checkpoint(Path(str(values["init"])))).model
        model = values.get("model") or {}
        changes = resolve(model, "model") if isinstance(model, str | dict) else None
        if changes is None:
            return values
        if saved.lora:
            changes["lora"] = _same_adapter(saved.lora, changes.get("lora", {}))
        if isinstance(model, dict) and not MODEL_ORIGINS & set(model):
            changes = merge(saved.model_dump(exclude={"max_target_tokens"}), changes)
        return values | {"model": changes}

    @field_validator("precision", mode="before")
    @classmethod
    def _refuse_fp16(cls, precision: Any) -> Any:
        if precision == "fp16":
            raise ValueError(FP16_REFUSED)
        return precision

    @field_validator("deepspeed", mode="before")
    @classmethod
    def _read_deepspeed(cls, given: Any) -> Any:
        if not isinstance(given, str | dict):
            return given
        settings = typed(resolve(given, "deepspeed"))
        for key, ours in _DERIVED.items():
            value = settings.pop(key, "auto")
            enabled = value.get("enabled", True) if isinstance(value, dict) else value
            if key == "fp16" and enabled not in ("auto", False):
                raise ValueError(FP16_REFUSED)
            unused = key in ("fp16", "torch_autocast") and enabled is False
            if enabled != "auto" and not unused:
                raise ValueError(f"remove '{key}' from the DeepSpeed settings, and set {ours}")
        return settings

    @model_validator(mode="after")
    def _check_together(self) -> "TrainConfig":
        if unknown := sorted(set(self.optimizer.lr_scale) - set(self.trainable)):
            raise ValueError(f"optimizer.lr_scale names '{unknown[0]}', which is not in trainable")
        if {"attention_query", "self_attention_query"} <= set(self.trainable):
            raise ValueError("attention_query includes self_attention_query: name only one")
        if self.model.lora and "lora" not in self.trainable and not self.init:
            raise ValueError("model.lora is set, so trainable must include lora")
        if self.precision == "bf16" and not self.zero_stage:
            raise ValueError("bf16 needs ZeRO stage 1 or higher, which keeps fp32 master weights")
        if self.model.quantization and self.zero_stage == 3:
            raise ValueError("ZeRO-3 cannot partition 4-bit weights: use deepspeed=zero2")
        if self.model.quantization and (packed := [g for g in self.trainable if "attention" in g]):
            raise ValueError(f"{packed[0]} is in 4 bits, and cannot train: use trainable=lora")
        return self

    def check_model(self, built: ModelConfig) -> None:
        """Refuse what the model rules out, once its own defaults are known."""
        if self.loss_on != "last" and built.format != "chat":
            raise UserError(
                f"loss_on={self.loss_on} needs answers in turns: a chat model in the chat format."
            )

    @property
    def zero_stage(self) -> int:
        return int(self.deepspeed.get("zero_optimization", {}).get("stage", 0))

    def saves_after(self, step: int, total: int) -> bool:
        periods = [self.save_every, *([self.benchmark.every] if self.benchmark else [])]
        return step == total or any(step % period == 0 for period in periods)

    def total_steps(self, episodes: int) -> int:
        return self.steps or math.ceil(self.epochs * episodes / self.batch_size)


def _same_adapter(saved: Lora, given: Any) -> dict[str, Any]:
    """Trained adapters mean what they do only with their own shape and scale."""
    if not isinstance(given, dict):
        raise ValueError("init has adapters, which model.lora cannot take away")
    named = {key: value for key, value in given.items() if value is not None}
    wanted = Lora.model_validate(saved.model_dump() | named)
    for key in sorted(set(named) - {"dropout"}):
        if (old := getattr(saved, key)) != (new := getattr(wanted, key)):
            raise ValueError(
                f"the adapters of init have model.lora.{key}={old}, and not {new}. Leave it out, "
                "or export that run and start from model.pretrained=EXPORT"
            )
    return wanted.model_dump()


def load_training(
    source: str, overrides: Iterable[str], defaults: Mapping[str, Any] | None = None
) -> TrainConfig:
    """`epochs=N` takes the place of a config's own number of steps."""
    given = list(overrides)
    keys = {word.partition("=")[0] for word in given}
    if {"epochs", "steps"} <= keys and "steps=null" not in given:
        raise UserError("Give steps or epochs, and not both: with steps, epochs has no effect.")
    if "epochs" in keys and "steps" not in keys:
        given.append("steps=null")
    return load_config(TrainConfig, source, "train", given, defaults)
