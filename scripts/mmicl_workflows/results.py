"""What the workflows return. Each result stands for its folder wherever a path is taken."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmicl.errors import UserError
from mmicl.training.damage import read_log
from mmicl.training.job import METRICS


@dataclass(frozen=True)
class Build:
    path: Path | str
    """The data set's folder, or its URL."""

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Result:
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Training(Result):
    @property
    def log(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        return read_log(self.path / METRICS)


@dataclass(frozen=True)
class Export(Result):
    gap: float
    """The largest difference in log-probability between the run and its reloaded export."""

    def __str__(self) -> str:
        return (
            f"Exported to {self.path}. Reloaded, its log-probabilities are within {self.gap:.1g}."
        )


@dataclass(frozen=True)
class Scored(Result):
    _record: dict[str, Any] | None = field(repr=False)

    @property
    def finished(self) -> bool:
        """False on a rank whose share is done while another's is not."""
        return self._record is not None

    def to_dict(self) -> dict[str, Any]:
        """All that `results.json` holds."""
        if self._record is None:
            raise UserError(f"{self.path} is unfinished. The last rank to finish has the results.")
        return self._record

    @property
    def metrics(self) -> dict[str, float]:
        """By name, in percent unless the benchmark has its own scale."""
        return dict(self.to_dict()["metrics"])


class Evaluation(Scored):
    def __str__(self) -> str:
        from mmicl_eval.reports import views

        return "\n".join(map(views.trial_text, self.to_dict()["trials"]))


class SuiteEvaluation(Evaluation):
    def __str__(self) -> str:
        from mmicl_eval.suites import suite_text

        return suite_text(self.to_dict())


class Audit(Scored):
    @property
    def verdict(self) -> str:
        return str(self.to_dict()["verdict"])

    def __str__(self) -> str:
        from mmicl_eval.reports import views

        return views.audit_text(self.to_dict())


@dataclass(frozen=True)
class RecipeRun(Result):
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text
