"""The figures of reports."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mmicl.outputs.owning import OutputFolder

Results = Mapping[str, Any]
BLUE, GREY = "#2f6fba", "#a9b3c1"
_COLOURS = (BLUE, "#e08a1e", "#2e9469", "#7d8796")
_PARTS = {
    "redundancy": "redundant",
    "unique1": "text only",
    "unique2": "image only",
    "synergy": "synergy",
}
UNIQUE_PARTS = {key: _PARTS[key] for key in ("unique1", "unique2", "redundancy")}


class _Shown(Figure):
    """A figure that a notebook shows even where pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return _encode(self)


def label(name: str) -> str:
    """A key as words. A dollar sign would start a formula."""
    return name.replace("_", " ").replace("$", r"\$")[:60]


def _encode(figure: Figure, suffix: str = "png") -> bytes:
    buffer = io.BytesIO()
    undated = {"CreationDate": None} if suffix == "pdf" else None  # Same results, same bytes.
    figure.savefig(buffer, format=suffix, dpi=110, metadata=undated)
    return buffer.getvalue()


def save(figure: Figure, out: Path, name: str) -> None:
    for suffix in ("png", "pdf"):
        OutputFolder(out).publish(f"plots/{name}.{suffix}", _encode(figure, suffix))


def uri(figure: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(_encode(figure)).decode("ascii")


def canvas(height: float, columns: int = 1) -> tuple[Figure, Any]:
    figure = _Shown(figsize=(8.5, height), layout="constrained")
    row = figure.subplots(1, columns, squeeze=False)[0]
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row if columns > 1 else row[0]


def errors_of(values: Sequence[float], intervals: Sequence[Sequence[float]]) -> np.ndarray:
    return np.asarray(np.abs(np.array(intervals).T - values))


def bars(rows: Mapping[str, tuple[float, Sequence[float]]], chance: float | None) -> Figure:
    """One bar for each row, with its interval. The first is the one that matters."""
    figure, axes = canvas(0.9 + 0.4 * len(rows))
    values, intervals = zip(*rows.values(), strict=True)
    colours = [BLUE] + [GREY] * (len(rows) - 1)
    axes.barh(
        [*map(label, rows)], values, xerr=errors_of(values, intervals), color=colours, capsize=3
    )
    if chance is not None:
        axes.axvline(chance, color="black", linestyle="--", linewidth=1)
        place = {"xycoords": ("data", "axes fraction"), "ha": "center", "va": "bottom"}
        axes.annotate("chance", (chance, 1), **place)
    axes.set(xlim=(0, max(100, np.max(intervals))), xlabel="score (%), with 95% intervals")
    axes.invert_yaxis()
    return figure


def loss_curves(losses: Mapping[str, Sequence[float]]) -> Figure:
    figure, _ = canvas(2.8, len(losses))
    for axes, (name, values) in zip(figure.axes, losses.items(), strict=True):
        steps, window = np.arange(1, len(values) + 1), max(1, len(values) // 20)
        smooth = np.convolve(values, np.ones(window) / window, "valid")
        axes.plot(steps, values, color=GREY, linewidth=0.7, label="each step")
        axes.plot(steps[window - 1 :], smooth, color=BLUE, label=f"mean of the last {window}")
        axes.set(title=label(name), xlabel="step", ylabel="loss per target token", ylim=(0, None))
        axes.legend(frameon=False)
    return figure


def shot_curves(trials: Sequence[Results], metric: str) -> Figure:
    figure, axes = canvas(3)
    for ways in dict.fromkeys(trial.get("ways") for trial in trials):
        line = [trial for trial in trials if trial.get("ways") == ways]
        values = [trial["metrics"][metric] for trial in line]
        errors = errors_of(values, [trial["intervals"][metric] for trial in line])
        name = f"{ways}-way" if ways else "the model, with 95% intervals"
        axes.errorbar([t["shots"] for t in line], values, errors, marker="o", capsize=3, label=name)
    if "ways" not in trials[0] and (chance := trials[0]["baselines"]["chance"].get(metric)):
        axes.axhline(chance, color="black", linestyle="--", linewidth=1, label="chance")
    axes.set(xlabel="shots", ylabel=label(metric), xticks=[trial["shots"] for trial in trials])
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return figure


def coverage_curve(trial: Results) -> Figure:
    figure, axes = canvas(3)
    axes.plot(*np.array(trial["coverage_curve"]).T, color=BLUE, label="surest questions first")
    if "accuracy_answered" in (metrics := trial["metrics"]):
        point = metrics["coverage"], metrics["accuracy_answered"]
        axes.plot(*point, "o", color=_COLOURS[1], label="its own choice", clip_on=False)
    axes.set(xlabel="coverage (%)", ylabel="accuracy (%)", xlim=(0, 100), ylim=(0, 102))
    axes.legend(frameon=False)
    return figure


def radar(spokes: Mapping[str, Results]) -> Figure:
    """Each condition's score around the benchmarks, or around one benchmark's categories."""
    figure = _Shown(figsize=(8.5, 4.8), layout="constrained")
    axes: Any = figure.add_subplot(projection="polar", theta_offset=np.pi / 2, theta_direction=-1)
    angles = np.linspace(0, 2 * np.pi, len(spokes), endpoint=False)
    for name, colour in zip(next(iter(spokes.values()))["metrics"], _COLOURS, strict=True):
        values = [audit["metrics"][name] for audit in spokes.values()]
        axes.plot([*angles, 0], [*values, values[0]], "o-", color=colour, label=label(name), ms=3)
    axes.set_xticks(angles, [*map(label, spokes)])
    for text, angle in zip(axes.get_xticklabels(), angles, strict=True):
        side = "left" if angle < np.pi else "right"
        text.set_ha("center" if abs(np.sin(angle)) < 0.1 else side)
    axes.set_ylim(bottom=0)
    axes.set_rlabel_position(180 / len(spokes))
    figure.legend(frameon=False, loc="outside right center")
    return figure


def by_model(models: Mapping[str, Results]) -> Figure:
    figure, axes = canvas(3.2)
    ordered = sorted(models.items(), key=lambda pair: pair[1]["parameters"] or 0)
    places = np.arange(len(ordered))
    for number, name in enumerate(ordered[0][1]["metrics"]):
        values = [audit["metrics"][name] for _, audit in ordered]
        errors = errors_of(values, [audit["intervals"][name] for _, audit in ordered])
        style = {"color": _COLOURS[number], "label": label(name), "capsize": 2}
        axes.bar(places + (number - 1.5) * 0.2, values, 0.2, yerr=errors, **style)
    sizes = (
        f"\n{f['parameters'] / 1e6:,.0f}M weights" if f["parameters"] else "" for _, f in ordered
    )
    axes.set_xticks(places, [label(n) + size for (n, _), size in zip(ordered, sizes, strict=True)])
    axes.set_ylabel("score (%)")
    figure.legend(frameon=False, loc="outside upper center", ncols=4)
    return figure


def arms(means: Mapping[str, Results]) -> Figure:
    """For each table, how each arm differs from the first. Ticks mark single seeds."""
    first, *_ = names = list(next(iter(means.values()))["arms"])
    figure, row = canvas(1.3 + 0.33 * len(names), len(means))
    for axes, (title, table) in zip(row, means.items(), strict=True):
        reference = table["arms"][first]["score"]
        for place, arm in enumerate(table["arms"].values()):
            difference = arm["difference"] or {"points": 0, "interval": (0, 0)}
            errors = errors_of([difference["points"]], [difference["interval"]])
            axes.errorbar(difference["points"], place, xerr=errors, fmt="o", color=BLUE, ms=4)
            seeds = np.array(arm["seeds"])
            if len(seeds) > 1:
                axes.plot(seeds - reference, [place + 0.3] * len(seeds), "|", color=_COLOURS[1])
        axes.axvline(0, color="black", linewidth=0.6)
        ticks = [label(name) if axes is row[0] else "" for name in names]
        axes.set_yticks(range(len(names)), ticks)
        axes.set(title=f"{label(title)}: {reference:.0f}%", ylim=(len(names) - 0.4, -0.6))
    figure.supxlabel(
        f"points from {label(first)}, with paired 95% intervals; ticks are single seeds",
        size="medium",
    )
    return figure


def _shares(axes: Any, points: Mapping[str, Results], name: str) -> None:
    places = [*map(int, points)]
    shares = [100 * point["share1"] for point in points.values()]
    low, high = 100 * np.array([point["interval1"] for point in points.values()]).T
    axes.fill_between(places, low, high, color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(places, shares, color=BLUE)
    faces = ["white" if point["verdict"] == "undetermined" else BLUE for point in points.values()]
    axes.scatter(places, shares, c=faces, edgecolors=BLUE, zorder=3, clip_on=False)
    axes.set(xlabel=name, ylabel="text share (%)", ylim=(0, 100))
    axes.xaxis.get_major_locator().set_params(integer=True)


def unique_information(results: Results) -> Figure:
    figure, axes = canvas(2.8)
    swapped = {f"{name} swapped": unique for name, unique in results["unique_swapped"].items()}
    rows = {"as asked": results["unique"]} | swapped
    colours = _COLOURS[0], _COLOURS[1], _COLOURS[3]
    for number, (key, name) in enumerate(UNIQUE_PARTS.items()):
        values = [unique["bits"][key] for unique in rows.values()]
        errors = errors_of(values, [unique["intervals"][key] for unique in rows.values()])
        style = {"color": colours[number], "label": name, "capsize": 3}
        axes.bar(np.arange(len(rows)) + (number - 1) * 0.25, values, 0.25, yerr=errors, **style)
    axes.set(xticks=range(len(rows)), xticklabels=list(rows), ylabel="bits about the answer")
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return figure


def information(results: Results) -> Figure:
    figure, (bits, shares, sweep) = canvas(3.3, 3)
    layers = results["layers"]
    for (key, name), colour in zip(_PARTS.items(), (_COLOURS[3], *_COLOURS[:3]), strict=True):
        values = [layer["parts"][key] - layer["null"][key] for layer in layers.values()]
        bits.plot([*map(int, layers)], values, "o-", color=colour, label=name, ms=3)
    bits.axhline(0, color="black", linewidth=0.6)
    bits.set(xlabel="layer", ylabel="bits above the permutation null")
    _shares(shares, layers, "layer (hollow: undetermined)")
    _shares(sweep, results["clusters"], f"clusters, at layer {results['layer']}")
    figure.legend(frameon=False, loc="outside upper left", ncols=4)
    sweep.set_title("the published pipeline", loc="right", size="medium")
    return figure


def validation(rules: Mapping[str, Results]) -> Figure:
    figure, (left, right) = canvas(3.4, 2)
    gaussian = {name: rule for name, rule in rules.items() if isinstance(rule["theory"], str)}
    shares = [rule["share2"] for rule in gaussian.values()]
    errors = errors_of(shares, [[1 - v for v in f["interval1"][::-1]] for f in gaussian.values()])
    left.bar(list(gaussian), shares, yerr=errors, color=BLUE, capsize=3, label="measured")
    ideal = [0.5 if rule["theory"] == "symmetric" else 1 for rule in gaussian.values()]
    left.plot(list(gaussian), ideal, "k_", markersize=30, label="theory")
    left.set(ylabel="share of X2", ylim=(0, 1.05))
    left.tick_params("x", labelrotation=20)
    gates = {name: rule for name, rule in rules.items() if name not in gaussian}
    colours = _COLOURS[3], *_COLOURS
    for number, key in enumerate(_PARTS):
        places = np.arange(len(gates)) + (number - 1.5) * 0.2
        values = [rule["parts"][key] for rule in gates.values()]
        right.bar(places, values, 0.2, color=colours[number], label=key)
        right.plot(places, [f["theory"][number] for f in gates.values()], "k_", markersize=13)
    right.set(xticks=range(len(gates)), xticklabels=list(gates), ylabel="bits")
    left.legend(frameon=False)
    right.legend(frameon=False)
    return figure


def evaluation_figures(results: Results) -> dict[str, Figure]:
    trials, figures = results["trials"], {}
    if len({trial["shots"] for trial in trials}) > 1 and results["metrics"]:
        figures["shots"] = shot_curves(trials, next(iter(results["metrics"])))
    if "coverage_curve" in trials[-1]:
        figures["coverage"] = coverage_curve(trials[-1])
    return figures


def score_figures(results: Results) -> dict[str, Figure]:
    """The first metric of an evaluation's last setting, beside its baselines and categories."""
    trial = results["trials"][-1]
    if (metric := next(iter(trial["metrics"]), None)) not in trial["intervals"]:
        return {}
    rows = {f"{metric}, {trial['name']}": (trial["metrics"][metric], trial["intervals"][metric])}
    if "nearest_neighbour" in trial:
        rows["nearest neighbour"] = trial["nearest_neighbour"]
    for name, category in trial.get("categories", {}).items():
        if len(trial["categories"]) <= 24 and metric in category["intervals"]:
            rows[name] = category["metrics"][metric], category["intervals"][metric]
    return {"scores": bars(rows, trial["baselines"]["chance"].get(metric))}


def audit_figures(results: Results) -> dict[str, Figure]:
    if (kind := results["kind"]) == "pid":
        probed = {"unique": unique_information(results)} if "unique" in results else {}
        return probed | {"layers": information(results)}
    if kind == "pid_validation":
        return {"rules": validation(results["rules"])}
    if kind == "overview":
        return {"radar": radar(results["audits"])}
    rows = {name: (value, results["intervals"][name]) for name, value in results["metrics"].items()}
    figures = {"conditions": bars(rows, results["chance"])}
    if len(results.get("models", ())) > 1:
        figures["models"] = by_model(results["models"])
    if 3 <= len(results.get("categories", ())) <= 24:
        figures["categories"] = radar(results["categories"])
    return figures
