"""The commands that evaluate and audit."""

import json
import os
from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import mmicl
from mmicl.config import YAML_SUFFIXES, load_config, parse_overrides, preset_names, validate
from mmicl.errors import UserError, note
from mmicl_cli.options import MODEL_HELP, Json, Model, Overrides, Seed, only_one, settings

Data = Annotated[str, typer.Option(help="The benchmark's folder or file, or its name on the hub.")]
Shots = Annotated[str | None, typer.Option(help="K, or a list such as 0,4.")]
Limit = Annotated[int | None, typer.Option(help="Ask a random subset of this size.")]


def _find_model(
    model: str, values: Mapping[str, Any], out: Path
) -> tuple[Callable[[], mmicl.Predictor], str]:
    """How to load it, and what stands for a local checkpoint unloaded. Others have nothing."""
    from mmicl.identity import of_settings
    from mmicl.models.checkpoint import read_info
    from mmicl.predictors.loading import check_local
    from mmicl_eval.asking import has_only_flat_answers

    checkpoint = check_local(model)
    hardware = {key: values[key] for key in ("device", "precision") if key in values}
    changes = values.get("model", {})
    if not isinstance(changes, dict):
        raise UserError("Name the model with --model, and change its settings with model.KEY=…")
    weights = of_settings(read_info(checkpoint)) if checkpoint else ""
    load = partial(mmicl.load, model, **hardware, **changes)

    def load_as_before() -> mmicl.Predictor:
        """A folder that was begun in the `mic` format is finished in it."""
        if not (predictor := load()).format.turns or predictor.trained_weights:
            return predictor
        del predictor
        note(
            f"{out} holds answers in the mic format, so this run uses it too. For the model's own "
            "format, which usually scores higher, choose a new folder."
        )
        return load(format="mic")

    begun_flat = "format" not in changes and has_only_flat_answers(out)
    return load_as_before if begun_flat else load, weights


def _list_benchmarks(asked: bool) -> None:
    if asked:
        from mmicl_eval.benchmarks import listing

        print(f"{listing()}\nSuites: {', '.join(preset_names('suites'))}")
        raise typer.Exit


def _launcher_ranks() -> dict[str, str]:
    """Under torchrun, each process takes its own GPU and its share of the questions."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return {}
    import torch

    found = {"rank": os.environ["RANK"], "ranks": os.environ["WORLD_SIZE"]}
    gpu = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    return found | ({"device": gpu} if torch.cuda.is_available() else {})


def evaluate(
    benchmark: Annotated[str, typer.Argument(help="A benchmark or a suite: see --list.")],
    model: Model,
    data: Data,
    out: Annotated[Path, typer.Option()],
    overrides: Overrides = None,
    shots: Shots = None,
    limit: Limit = None,
    seed: Seed = None,
    as_json: Json = False,
    _list: Annotated[
        bool, typer.Option("--list", callback=_list_benchmarks, is_eager=True, help="List them.")
    ] = False,
) -> None:
    """Evaluate a model: predictions, results.json and report.html."""
    from mmicl_eval import runner, suites
    from mmicl_eval.benchmarks import find_benchmark
    from mmicl_eval.reports import views

    values = _launcher_ranks() | parse_overrides(
        settings(overrides, shots=shots, limit=limit, seed=seed)
    )
    load, weights = _find_model(only_one(model), values, out)
    if benchmark in preset_names("suites") or benchmark.endswith(YAML_SUFFIXES):
        suite = load_config(suites.Suite, benchmark, "suites")
        if found := suites.run_suite(suite, Path(data), values, load, out, weights):
            print(json.dumps(found, indent=2) if as_json else suites.suite_text(found))
        return
    chosen = validate(find_benchmark(benchmark), values | {"data": data})
    if results := runner.evaluate(benchmark, chosen, load, out, weights):
        results.pop("examples")
        text = "\n".join(map(views.trial_text, results["trials"]))
        print(json.dumps(results, indent=2) if as_json else text)
        note(f"Report: {out / views.REPORT}")


class AuditKind(StrEnum):
    shuffle = "shuffle"
    pid = "pid"
    demos = "demos"
    overview = "overview"


def audit(
    kind: AuditKind,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="BENCHMARK [KEY=VALUE]...", help="For overview: shuffle audits."),
    ] = None,
    model: Annotated[list[str] | None, typer.Option(help=f"{MODEL_HELP} Several vote.")] = None,
    data: Data = "",
    out: Annotated[Path | None, typer.Option()] = None,
    shots: Shots = None,
    limit: Limit = None,
    seed: Seed = None,
    layer: Annotated[int, typer.Option(help="For pid: the layer of the verdict.")] = 0,
    known: Annotated[
        bool, typer.Option("--validate", help="For pid: run rules with a known answer.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Test whether a model uses the image, the text and the demonstrations."""
    from mmicl_eval.audits import runner
    from mmicl_eval.benchmarks import find_benchmark
    from mmicl_eval.reports import views

    if kind != "pid" and (known or layer):
        raise UserError("--validate and --layer go with the audit pid.")
    if known:
        results = runner.run_validation(out := out or Path("runs/pid-validation"), seed or 0)
    elif words and out and kind == "overview":
        results = runner.run_overview([*map(Path, words)], out)
    elif words and out and model and data:
        values = parse_overrides(settings(words[1:], shots=shots, limit=limit, seed=seed))
        benchmark = find_benchmark(words[0])
        usual = {"shots": 4} if kind == "demos" and not benchmark.text_is_labels else {}
        chosen = validate(benchmark, usual | values | {"data": data})
        short = [Path(name).name or name for name in model]
        names = short if len(set(short)) == len(short) else model
        loaders, weights = zip(*(_find_model(path, values, out) for path in model), strict=True)
        models = dict(zip(names, loaders, strict=True))
        results = runner.run_audit(kind.value, words[0], chosen, models, out, layer, weights)
    else:
        raise UserError("Give a benchmark, --model, --data and --out.")
    print(json.dumps(results, indent=2) if as_json else views.audit_text(results))
    note(f"Report: {out / views.REPORT}")


def report(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write the summary and report.html from a recipe's finished steps."""
    from mmicl.models.checkpoint import read_recipe
    from mmicl_eval.reports import arms, views
    from mmicl_workflows.recipes.summary import summarise

    named = read_recipe(folder).get("arms")
    text = arms.report_arms(folder, named) if named else summarise(folder)
    print(f"{text}\nReport: {folder / views.REPORT}")
