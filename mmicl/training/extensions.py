"""What a researcher plugs into training: their own loss, and callbacks after each step."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mmicl.episodes.records import Episode
from mmicl.io.hooks import load_hook, running_hook
from mmicl.models.running.language import TokenLoss, cross_entropy
from mmicl.training.job import Job


@dataclass(frozen=True)
class Targets:
    """What a loss is given: the target tokens of a micro-batch."""

    logits: Tensor
    """[tokens, vocabulary], in fp32."""
    labels: Tensor
    """[tokens]: the right ids."""
    rows: Tensor
    """[tokens]: the place of each one's episode in `episodes`."""
    episodes: Sequence[Episode]


@dataclass(frozen=True)
class Step:
    """What a callback is given, on every rank, after each update."""

    number: int
    total: int
    metrics: Mapping[str, Any]
    model: nn.Module
    out: Path
    checkpoint: Path | None
    """This step's, if one was saved."""
    rank: int


Callback = Callable[[Step], Mapping[str, float] | None]


class Extensions:
    def __init__(self, job: Job, benchmark: Callback | None = None) -> None:
        """`benchmark` evaluates the one that the job's settings name."""
        config = job.config
        if config.benchmark and not benchmark:
            raise ValueError("the job has a benchmark, but no callback that evaluates it")
        self._loss_name = config.loss
        self._loss = _instantiate("loss", config.loss) if config.loss else None
        self._callbacks = {name: _instantiate("callbacks", name) for name in config.callbacks}
        self._benchmark = benchmark

    def loss(self, episodes: Sequence[Episode]) -> TokenLoss:
        """For a micro-batch."""
        if not (own := self._loss):
            return cross_entropy

        def checked(logits: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
            with running_hook("loss", str(self._loss_name)):
                losses = own(Targets(logits, labels, rows, episodes))
                # A mean over the micro-batch would make the result depend on how it was cut.
                if not isinstance(losses, Tensor) or losses.shape != labels.shape:
                    raise ValueError('return one loss for each token, as reduction="none" does')
                if not losses.requires_grad:
                    raise ValueError("the losses do not depend on the logits")
            return losses.float()

        return checked

    def after(self, step: Step) -> dict[str, float]:
        """The figures that the callbacks add to the log."""
        added = dict(self._benchmark(step) or {}) if self._benchmark else {}
        for name, callback in self._callbacks.items():
            with running_hook("callbacks", name):
                for key, value in (callback(step) or {}).items():
                    if key in step.metrics or key in added:
                        raise ValueError(f"'{key}' is logged already: return another name")
                    if not isinstance(key, str) or not isinstance(value, Real | Tensor):
                        raise TypeError(f"return numbers by name, and not {key!r}: {value!r:.60}")
                    added[key] = float(value)
        return added


def _instantiate(setting: str, name: str) -> Any:
    """A function as it is, and a class as one object for the whole run."""
    hook = load_hook(setting, name)
    with running_hook(setting, name):
        return hook() if inspect.isclass(hook) else hook
