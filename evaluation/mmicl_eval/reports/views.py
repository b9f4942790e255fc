"""Reports and summaries, made from saved results alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from mmicl.io.errors import one_line
from mmicl.outputs.pages import render_page
from mmicl.outputs.results import subject
from mmicl_eval.benchmarks.leaks import LEFT_OUT, WITHOUT_SHOWN_IMAGES, WITHOUT_TRAINING_IMAGES
from mmicl_eval.reports import plots

REPORT = "report.html"
FEW_DRAWS = 10
WITHOUT = {
    WITHOUT_TRAINING_IMAGES: "Without the images that the model was trained on",
    WITHOUT_SHOWN_IMAGES: "Without the images that their own demonstrations show",
}
Results = Mapping[str, Any]


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """The last parts of the paths, as few as tell them apart. A repeated one is numbered."""
    parts, depth = [path.resolve().parts for path in paths], 1
    while len({own[-depth:] for own in parts}) < len(set(parts)):
        depth += 1
    names = [str(Path(*own[-depth:])) for own in parts]
    return [f"{name} ({n + 1})" if name in names[:n] else name for n, name in enumerate(names)]


def figure(value: float, interval: Sequence[float]) -> str:
    return f"{value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})"


def signed_figure(value: float, interval: Sequence[float]) -> str:
    return f"{value:+.1f} ({interval[0]:+.1f} to {interval[1]:+.1f})"


def aligned(grid: Sequence[Sequence[str]], named: int) -> list[list[str]]:
    """Cells padded to their column's width: the first `named` left, and the rest right."""
    widths = [max(3, *map(len, column)) for column in zip(*grid, strict=True)]
    return [
        [(str.ljust if n < named else str.rjust)(cell, widths[n]) for n, cell in enumerate(row)]
        for row in grid
    ]


def markdown_table(grid: Sequence[Sequence[str]], named: int) -> str:
    head, *rows = aligned(grid, named)
    rule = ["-" * (len(cell) - 1) + ("-" if n < named else ":") for n, cell in enumerate(head)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))


def few_draws(count: int) -> str:
    """A warning, if the intervals are wide because they rest on few draws of demonstrations."""
    if not 0 < count < FEW_DRAWS:
        return ""
    draws = "one draw" if count == 1 else f"only {count} draws"
    return f"The queries share {draws} of demonstrations. More draws would narrow the intervals."


def metrics_text(scored: Results) -> list[str]:
    """Each metric on a line, with its interval and baselines where it has them."""
    lines = []
    for name, value in scored["metrics"].items():
        interval, baselines = scored["intervals"].get(name), scored.get("baselines", {})
        beside = "".join(f"  {kind} {b[name]:.2f}" for kind, b in baselines.items() if name in b)
        lines.append(
            f"  {name:<24}{figure(value, interval) if interval else f'{value:.2f}'}{beside}"
        )
    return lines


def cut_replies(count: int, *, of_json: bool = False) -> str:
    outcome = "count only if they are JSON" if of_json else "count as no answer"
    return f"{count:,} replies had not ended at max_new_tokens, and {outcome}."


def _without_text(scored: Results) -> list[str]:
    lines = []
    for key, title in WITHOUT.items():
        if rest := scored.get(key):
            lines += [f"{title}: {rest['n']:,} questions", *metrics_text(rest)]
    return lines


def trial_text(trial: Results) -> str:
    lines = [f"{trial.get('name', 'Scored')}: {trial['n']:,} questions", *metrics_text(trial)]
    if "nearest_neighbour" in trial:
        lines.append(f"  {'nearest neighbour':<24}{figure(*trial['nearest_neighbour'])}")
    if "by_field" in trial:
        lines.append("  By field:")
    for name, field in trial.get("by_field", {}).items():
        (value,), (interval,) = field["metrics"].values(), field["intervals"].values()
        lines.append(f"    {one_line(name):<21} {figure(value, interval)}")
    lines += _without_text(trial)
    if count := trial.get(LEFT_OUT):
        lines.append(f"  {count:,} rows were left out: the model was trained on their images.")
    if not trial["metrics"]:
        lines.append("  The answers are not published. See the submission folder.")
    if trial.get("unparsable"):
        lines.append(f"  {trial['unparsable']:.1f}% of the answers were unparsable or tied.")
    if count := trial.get("only_reasoning"):
        lines.append(f"  {count:,} replies hold only reasoning, and no answer.")
    if count := trial.get("cut_replies"):
        lines.append(f"  {cut_replies(count, of_json='valid_json' in trial['metrics'])}")
    if warning := few_draws(trial.get("draws", 0)):
        lines.append(f"  {warning}")
    if trial["truncated"]:
        lines.append(f"  {trial['truncated']} prompts were too long, and lost demonstrations.")
    return "\n".join(lines)


def audit_text(results: Results) -> str:
    if results["kind"] == "pid_validation":
        return "\n".join(_rule_text(name, rule) for name, rule in results["rules"].items())
    rows = results.get("audits") or results.get("categories", {})
    verdicts = [f"  {one_line(name):<24}{audit['verdict']}" for name, audit in rows.items()]
    if results["kind"] == "overview":
        return "\n".join(verdicts)
    lines = [f"{results['trial']}: {results['n']:,} questions"]
    lines += _unique_text(results) if "unique" in results else metrics_text(results)
    lines += [results["verdict_text"], *verdicts, *_without_text(results)]
    lines += [results["power"]["text"]] if "power" in results else []
    return "\n".join([*lines, *results.get("notes", ())])


def _rule_text(name: str, rule: Results) -> str:
    if isinstance(rule["theory"], str):
        measured = f"share of X2 {rule['share2']:.2f}, {rule['verdict']}"
    else:
        parts = "R {redundancy:.3f}, U1 {unique1:.3f}, U2 {unique2:.3f}, S {synergy:.3f}"
        measured = parts.format_map(rule["parts"])
    faults = f"DISAGREES with theory: {'; '.join(rule['faults'])}"
    return f"{name:<13}{measured:<40}{'agrees with theory' if rule['agrees'] else faults}"


def _unique_text(results: Results) -> list[str]:
    unique = results["unique"]
    rows = {
        f"{name}, bits": figure(unique["bits"][key], unique["intervals"][key])
        for key, name in plots.UNIQUE_PARTS.items()
    }
    rows["the clustered answer, bits"] = f"{unique['entropy']:.2f}"
    rows["text share, %"] = figure(100 * unique["share1"], [100 * v for v in unique["interval1"]])
    published = results["metrics"]["text_share"], results["intervals"]["text_share"]
    rows["  by the published pipeline"] = figure(*published)
    return [f"  {name:<29}{value}" for name, value in rows.items()]


def audit_view(results: Results, figures: Mapping[str, Figure] | None = None) -> dict[str, Any]:
    drawn = figures or plots.audit_figures(results)
    return {**results, "plots": {name: plots.uri(plot) for name, plot in drawn.items()}}


def _evaluation_view(results: Results) -> dict[str, Any]:
    drawn = plots.evaluation_figures(results)
    return {**results, "plots": {name: plots.uri(plot) for name, plot in drawn.items()}}


def evaluation_page(results: Results) -> bytes:
    values: dict[str, Any] = {
        "title": f"Evaluation: {subject(results)}",
        "results": _evaluation_view(results),
    }
    values["without"] = WITHOUT
    return render_page("mmicl_eval", "evaluation.html", values)
