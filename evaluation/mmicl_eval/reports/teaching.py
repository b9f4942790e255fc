"""The figures of a teaching report."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from mmicl_eval.reports.plots import BLUE, GREY, Results, canvas, errors_of, label


def phases(logs: Mapping[str, Sequence[Results]]) -> Figure:
    """Training loss, and accuracy on the validation classes, through all the phases."""
    figure, (losses, accuracy) = canvas(3, 2)
    start = 0
    for name, log in logs.items():
        values, window = [step["loss"] for step in log], max(1, len(log) // 10)
        steps = start + np.array([step["step"] for step in log])
        losses.plot(steps, values, color=GREY, linewidth=0.5)
        smooth = np.convolve(values, np.ones(window) / window, "valid")
        (line,) = losses.plot(steps[window - 1 :], smooth, label=label(name))
        accuracies = [(0, log[0].get("initial_validation_accuracy"))]
        accuracies += [(step["step"], step.get("validation_accuracy")) for step in log]
        if points := [
            (start + step, 100 * value) for step, value in accuracies if value is not None
        ]:
            accuracy.plot(*zip(*points, strict=True), "o-", color=line.get_color(), ms=4)
        start = int(steps[-1])
    losses.set(xlabel="step", ylabel="loss per target token", ylim=(0, None))
    losses.legend(frameon=False)
    accuracy.set(xlabel="step", ylabel="validation accuracy (%)", ylim=(0, 102))
    accuracy.set_xlim(losses.get_xlim())
    return figure


def curves(runs: Mapping[str, Sequence[Results]]) -> Figure:
    """For each run, accuracy against its ways if those vary, and otherwise against its shots."""
    figure, _ = canvas(3.2, len(runs))
    for axes, trials in zip(figure.axes, runs.values(), strict=True):
        key = "ways" if len({trial["ways"] for trial in trials}) > 1 else "shots"
        places = [trial[key] for trial in trials]
        values = [trial["metrics"]["accuracy"] for trial in trials]
        errors = errors_of(values, [trial["intervals"]["accuracy"] for trial in trials])
        axes.errorbar(places, values, errors, marker="o", capsize=3, color=BLUE, label="the model")
        nearest = [trial.get("nearest_neighbour", [np.nan])[0] for trial in trials]
        axes.plot(places, nearest, "s-", color=GREY, label="nearest neighbour")
        chance = [trial["baselines"]["chance"]["accuracy"] for trial in trials]
        axes.plot(places, chance, "k--", linewidth=1, label="chance")
        axes.set(xlabel=key, xticks=places, ylabel="accuracy (%)", ylim=(0, 102))
    lines, names = figure.axes[0].get_legend_handles_labels()
    figure.legend(lines, names, frameon=False, loc="outside upper center", ncols=3)
    return figure
