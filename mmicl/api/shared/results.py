"""What the calls return. A stored result stands for its folder wherever a path is taken."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmicl.episodes.prompt import render
from mmicl.episodes.views import prompt_view
from mmicl.io.errors import UserError
from mmicl.outputs.pages import render_page
from mmicl.outputs.receipts import check_unaltered
from mmicl.outputs.results import read_results
from mmicl.shards.reader import Dataset
from mmicl.training.damage import read_log
from mmicl.training.job import METRICS
from mmicl_data import inspection

if TYPE_CHECKING:  # Building needs none of these, and they are slow to import.
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from mmicl_eval.benchmarks.base import Benchmark

EPISODES_SHOWN = 3


def data_frame(rows: Iterable[Mapping[str, Any]]) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(rows)


class Result:
    """It prints as its command does, and a notebook shows it with its figures."""

    @property
    def figures(self) -> dict[str, "Figure"]:
        """Its plots by name, drawn anew at each use."""
        return {}

    def _episodes(self) -> list[tuple[object, str]]:
        return []

    def _place(self) -> Path | str:
        return ""

    def _repr_html_(self) -> str:
        from mmicl_eval.reports.plots import uri

        drawn = {name: uri(figure) for name, figure in self.figures.items()}
        values = {"text": str(self), "path": self._place(), "episodes": self._episodes()}
        return render_page("mmicl.api", "result.html", values | {"figures": drawn}).decode()


class Stored(Result):
    path: Path | str

    def __fspath__(self) -> str:
        return str(self.path)

    def _place(self) -> Path | str:
        return self.path


@dataclass(frozen=True)
class Build(Stored):
    path: Path | str
    """The data set's folder, or its URL."""

    @property
    def episodes(self) -> dict[str, int]:
        """How many each split has."""
        return dict(inspection.counts(Dataset(self.path))["splits"])

    @property
    def classes(self) -> dict[str, list[str]]:
        """Each split's, if the data has classes."""
        return dict(Dataset(self.path).manifest.classes)

    def __str__(self) -> str:
        return inspection.counts_text(inspection.counts(Dataset(self.path)))

    def _episodes(self) -> list[tuple[object, str]]:
        dataset = Dataset(self.path)
        episodes = (e for split in dataset.manifest.episodes for e in dataset.episodes(split))
        prompts = map(render, islice(episodes, EPISODES_SHOWN))
        return [(prompt_view(prompt, dataset.image), prompt.target) for prompt in prompts]


@dataclass(frozen=True)
class Training(Stored):
    path: Path

    @property
    def metrics(self) -> dict[str, float]:
        """What was logged at the last step."""
        return read_log(self.path / METRICS)[-1]

    def to_pandas(self) -> "DataFrame":
        """A row for each step."""
        return data_frame(read_log(self.path / METRICS))

    @property
    def figures(self) -> dict[str, "Figure"]:
        from mmicl_eval.reports.plots import loss_curves

        losses = [line["loss"] for line in read_log(self.path / METRICS) if "loss" in line]
        return {"loss": loss_curves({self.path.name: losses})}

    def __str__(self) -> str:
        last = self.metrics
        shown = (f"{k} {v:.3f}" for k, v in last.items() if k.endswith(("loss", "accuracy")))
        return f"Step {last['step']:,}: {', '.join(shown)}"


@dataclass(frozen=True)
class Export(Stored):
    path: Path
    gap: float | None
    """The largest difference in log-probability between the run and its reloaded export. An export
    that was only pushed, or holds no weights, has none."""
    url: str | None = None
    """Where it was pushed."""

    def __str__(self) -> str:
        if self.gap is None:
            return f"Pushed to {self.url}" if self.url else f"Exported to {self.path}."
        return (
            f"Exported to {self.path}. Reloaded, its log-probabilities are within {self.gap:.1g}."
        )


@dataclass(frozen=True)
class Scored(Stored):
    path: Path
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

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% interval of each metric that has one."""
        return {name: (low, high) for name, (low, high) in self.to_dict()["intervals"].items()}


@dataclass(frozen=True)
class Evaluation(Scored):
    _benchmark: "Benchmark" = field(repr=False)

    def to_pandas(self) -> "DataFrame":
        """A row for each question of each setting: its `label`, `prediction` and `correct`."""
        return data_frame(self._rows())

    def _rows(self) -> Iterator[dict[str, Any]]:
        from mmicl_eval.reports.answers import answer_rows
        from mmicl_eval.running.runner import predictions_file

        for trial in self.to_dict()["trials"]:
            setting = {key: trial[key] for key in ("ways", "shots") if key in trial}
            rows = answer_rows(self._benchmark, predictions_file(self.path, trial["name"]))
            yield from (setting | row for row in rows)

    @property
    def figures(self) -> dict[str, "Figure"]:
        from mmicl_eval.reports import plots

        return plots.score_figures(self.to_dict()) | plots.evaluation_figures(self.to_dict())

    def __str__(self) -> str:
        from mmicl_eval.reports import views

        return "\n".join(map(views.trial_text, self.to_dict()["trials"]))


@dataclass(frozen=True)
class SuiteEvaluation(Scored):
    runs: dict[str, Evaluation] = field(repr=False)
    """Each run that had its data, by name."""

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        runs = self.runs.items()
        return {f"{run}/{name}": v for run, each in runs for name, v in each.intervals.items()}

    def to_pandas(self) -> "DataFrame":
        """The rows of all its runs, with the column `run`."""
        runs = self.runs.items()
        return data_frame({"run": run} | row for run, each in runs for row in each._rows())

    def __str__(self) -> str:
        from mmicl_eval.running.suites import suite_text

        return suite_text(self.to_dict())


@dataclass(frozen=True)
class Audit(Scored):
    _benchmark: "Benchmark" = field(repr=False)

    @property
    def verdict(self) -> str:
        return str(self.to_dict()["verdict"])

    def to_pandas(self) -> "DataFrame":
        """A row for each question under each `condition`. For `pid`, a row for each `layer`."""
        from mmicl_eval.reports.answers import audit_rows

        return data_frame(audit_rows(self._benchmark, self.to_dict(), self.path))

    @property
    def figures(self) -> dict[str, "Figure"]:
        from mmicl_eval.reports.plots import audit_figures

        return audit_figures(self.to_dict())

    def __str__(self) -> str:
        from mmicl_eval.reports import views

        return views.audit_text(self.to_dict())


@dataclass(frozen=True)
class AuditSummary(Stored):
    """Of several audits, or of several rules."""

    path: Path
    _record: dict[str, Any] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """All that `results.json` holds."""
        return self._record

    @property
    def figures(self) -> dict[str, "Figure"]:
        from mmicl_eval.reports.plots import audit_figures

        return audit_figures(self._record)

    def __str__(self) -> str:
        from mmicl_eval.reports import views

        return views.audit_text(self._record)


@dataclass(frozen=True)
class PidValidation(AuditSummary):
    @property
    def agrees(self) -> bool:
        """Whether the estimate agreed with the known answer of every rule."""
        return all(rule["agrees"] for rule in self._record["rules"].values())


@dataclass(frozen=True)
class RecipeRun(Stored):
    path: Path
    text: str = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """All that its `summary.json` holds, or a study's `results.json`."""
        if (summary := self.path / "summary.json").is_file():
            check_unaltered(summary)
            return dict(json.loads(summary.read_bytes()))
        return read_results(self.path)

    def __str__(self) -> str:
        return self.text
