"""A comparison as text, Markdown, LaTeX or CSV."""

from collections.abc import Callable, Sequence

from mmicl.io.errors import one_line
from mmicl.outputs.pages import latex_text, markdown_text
from mmicl_eval.benchmarks.submissions import csv_bytes
from mmicl_eval.compare.comparing import Cell, Comparison
from mmicl_eval.reports import views

Grid = Sequence[Sequence[str]]
_COLUMNS = "table line metric n run value low high difference difference_low difference_high p"


def _grid(comparison: Comparison, text: Callable[[str], str], minus: str = "-") -> tuple[Grid, int]:
    """A header and rows, and how many columns hold names. `text` escapes a user's words."""
    first, *others = names = [text(name) for name in comparison.names]
    heads = ["Table", "Line", "Metric"] if comparison.rows[0].line else ["Metric"]
    grid = [[*heads, "n", *names, *(f"{name} {minus} {first}" for name in others)]]
    for row in comparison.rows:
        labels = [row.table, row.line, row.metric][-len(heads) :]
        figures = [*map(_value, row.cells), *map(_difference, row.cells[1:])]
        grid.append([*map(text, labels), str(row.n), *(f.replace("-", minus) for f in figures)])
    return grid, len(heads)


def _value(cell: Cell | None) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(cell.value, *cell.interval) if cell else "not run"


def _difference(cell: Cell | None) -> str:
    if not cell or cell.difference is None or not cell.difference_interval:
        return ""
    return views.signed_figure(cell.difference, cell.difference_interval)


def as_text(comparison: Comparison) -> str:
    """Two evaluations get a line for each metric, and anything else gets a table."""
    if comparison.p is None:
        rows = views.aligned(*_grid(comparison, one_line))
        return "\n".join("  ".join(row).rstrip() for row in rows)
    record = comparison.to_dict()
    lines = [
        f"{key:<24}{row['first']:.2f} → {row['second']:.2f}, "
        f"difference {views.figure(row['difference'], row['interval'])}"
        for key, row in record["metrics"].items()
    ]
    return "\n".join([*lines, f"{record['n']:,} questions; two-sided paired p = {record['p']:.2g}"])


def as_markdown(comparison: Comparison) -> str:
    return views.markdown_table(*_grid(comparison, markdown_text))


def as_latex(comparison: Comparison) -> str:
    """A `tabular` that needs no package."""
    grid, named = _grid(comparison, latex_text, "$-$")
    head, *rows = (" & ".join(row) + r" \\" for row in views.aligned(grid, named))
    columns = "l" * named + "r" * (len(grid[0]) - named)
    body = [r"\hline", head, r"\hline", *rows, r"\hline"]
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}"])


def as_csv(comparison: Comparison) -> str:
    """A row for each figure of each run, with every number in a cell of its own."""
    rows: list[Sequence[object]] = [_COLUMNS.split()]
    for row in comparison.rows:
        for name, cell in zip(comparison.names, row.cells, strict=True):
            if cell:
                gap = cell.difference, *(cell.difference_interval or (None, None)), cell.p
                labels = row.table, row.line, row.metric, row.n, name
                rows.append([*labels, cell.value, *cell.interval, *gap])
    return csv_bytes(rows).decode().removesuffix("\n")


WRITERS = {"text": as_text, "markdown": as_markdown, "latex": as_latex, "csv": as_csv}
