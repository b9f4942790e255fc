"""Comparing evaluations or suites of the same questions."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mmicl.api.arguments import PathLike, as_choice, as_text, workflow
from mmicl.api.shared.results import Result, data_frame
from mmicl_eval.compare import comparing, tabulating

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Comparison(Result):
    _figures: comparing.Comparison = field(repr=False)

    @property
    def p(self) -> float | None:
        """Of two evaluations: the two-sided paired test of the questions' credits."""
        return self._figures.p

    def to_dict(self) -> dict[str, Any]:
        return self._figures.to_dict()

    def to_pandas(self) -> "DataFrame":
        """A row for each `metric` of each `run`, with its `difference` from the first run's."""
        return data_frame(
            {"table": row.table, "line": row.line, "metric": row.metric, "n": row.n, "run": name}
            | asdict(cell)
            for row in self._figures.rows
            for name, cell in zip(self._figures.names, row.cells, strict=True)
            if cell
        )

    @workflow
    def table(self, format: Literal["text", "markdown", "latex", "csv"] = "text") -> str:
        return tabulating.WRITERS[as_choice("format", format, tabulating.WRITERS)](self._figures)

    def __str__(self) -> str:
        return self.table()


@workflow
def compare(*evaluations: PathLike) -> Comparison:
    """Pair each of some evaluations, or of some suites, with the first, as `mmicl compare` does."""
    accepted = "results or paths, as in compare(first, second)"
    paths = [Path(as_text("evaluations", each, accepted)) for each in evaluations]
    return Comparison(comparing.compare(paths))
