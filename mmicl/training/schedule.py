"""AdamW's settings, and the learning rate as a function of the step."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from mmicl.io.config import Section, as_list

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Section):
    lr: float = Field(1e-4, ge=0)
    """The learning rate at the end of the warm-up."""
    lr_scale: dict[str, Annotated[float, Field(ge=0)]] = {}
    """A factor on the learning rate of a weight group. `null` takes one out of a preset."""
    weight_decay: float = Field(0, ge=0)
    """AdamW's decoupled weight decay."""
    betas: Annotated[tuple[Beta, Beta], BeforeValidator(as_list)] = (0.9, 0.999)
    """Adam's decay rates of the gradient and of its square."""
    clip: float = Field(1, ge=0)
    """Limit on the gradient's norm; 0 for none."""
    warmup: float = Field(0.05, ge=0, le=1)
    """Share of the steps over which the rate rises linearly."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """What the rate does after the warm-up."""

    @field_validator("lr_scale", mode="before")
    @classmethod
    def _drop_nulls(cls, scales: Any) -> Any:
        if not isinstance(scales, dict):
            return scales
        return {group: scale for group, scale in scales.items() if scale is not None}

    def rate(self, step: int, total: int) -> float:
        """The learning rate of the update after `step` finished ones."""
        warmup = round(self.warmup * total)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        done = (step - warmup) / max(total - warmup, 1)
        shapes = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}
        return self.lr * shapes[self.schedule]
