"""What a benchmark gives the runner."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from mmicl.config import Section
from mmicl.episode import Episode
from mmicl.fewshot import Shots
from mmicl.media import ImageBank


@dataclass(frozen=True)
class Question:
    """An episode, and the answers among which the model chooses."""

    episode: Episode
    candidates: tuple[str, ...]


@dataclass(frozen=True)
class Trial:
    """The questions of one setting, such as 5-way 1-shot."""

    name: str
    setting: dict[str, Any]
    questions: list[Question]


class Benchmark(Section, ABC):
    """A benchmark is its settings, and a way to make questions from them."""

    data: str
    shots: Shots = [0]
    limit: int | None = Field(None, ge=1)
    """Questions in each trial."""
    seed: int = 0
    controls: bool = False
    """Also ask with the demonstrations' labels shuffled, and with another query's image."""
    device: str = "auto"
    precision: str = "auto"

    @abstractmethod
    def trials(self, images: ImageBank) -> list[Trial]:
        """Read and check the data, before any model is loaded. Pictures go into `images`."""
