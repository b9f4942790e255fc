"""The figures of reports, as PNG `data:` URIs."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

_BLUE, _GREY = "#2f6fba", "#a9b3c1"


def _uri(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode("ascii")


def accuracy_bars(rows: Sequence[tuple[str, Mapping[str, Any]]], chance: float) -> str:
    """One bar for each row, with its interval. The first is the one that matters."""
    figure = Figure(figsize=(8.5, 0.9 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    values = np.array([row["accuracy"] for _, row in rows])
    errors = np.abs(np.array([row["interval"] for _, row in rows]).T - values)
    colours = [_BLUE] + [_GREY] * (len(rows) - 1)
    axes.barh([name for name, _ in rows], values, xerr=errors, color=colours, capsize=3)
    axes.axvline(chance, color="black", linestyle="--", linewidth=1)
    axes.annotate(
        "chance", (chance, 1), xycoords=("data", "axes fraction"), ha="center", va="bottom"
    )
    axes.set(xlim=(0, 100), xlabel="accuracy (%), with 95% intervals")
    axes.invert_yaxis()
    return _uri(figure)


def loss_curves(losses: Mapping[str, Sequence[float]]) -> str:
    figure = Figure(figsize=(8.5, 2.8), layout="constrained")
    for axes, (name, values) in zip(
        figure.subplots(1, len(losses), squeeze=False)[0], losses.items(), strict=True
    ):
        steps, window = np.arange(1, len(values) + 1), max(1, len(values) // 20)
        smooth = np.convolve(values, np.ones(window) / window, "valid")
        axes.plot(steps, values, color=_GREY, linewidth=0.7, label="each step")
        axes.plot(steps[window - 1 :], smooth, color=_BLUE, label=f"mean of the last {window}")
        axes.set(title=name, xlabel="step", ylabel="loss per target token", ylim=(0, None))
        axes.legend(frameon=False)
    return _uri(figure)
