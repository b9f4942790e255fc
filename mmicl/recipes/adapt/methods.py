"""The ways of answering that `adapt` tries."""

from dataclasses import dataclass
from typing import Literal

from mmicl.ways.way import Method

Name = Literal[
    "nearest_example",
    "classifier",
    "zero_shot",
    "few_shot",
    "retrieved",
    "lora",
    "in_context_tuned",
]


@dataclass(frozen=True)
class Candidate:
    title: str
    method: Method = "model"
    examples: Literal["none", "random", "retrieved"] = "none"
    """Those that the model is shown."""
    trains: bool = False


METHODS: dict[Name, Candidate] = {
    "nearest_example": Candidate("The nearest example's answer", "nearest_example"),
    "classifier": Candidate("The classifier", "classifier"),
    "zero_shot": Candidate("Zero-shot"),
    "few_shot": Candidate("Random examples", examples="random"),
    "retrieved": Candidate("Retrieved examples", examples="retrieved"),
    "lora": Candidate("LoRA", trains=True),
    "in_context_tuned": Candidate("In-context tuning", examples="retrieved", trains=True),
}
"""From the simplest to the dearest. Of two that score the same, the earlier is chosen."""
