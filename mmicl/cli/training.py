"""The commands that train."""

from pathlib import Path
from typing import Annotated

import typer

from mmicl.cli.options import Json, Overrides, Seed, settings, show
from mmicl.io.errors import UserError

GpuGb = Annotated[
    float | None,
    typer.Option(min=1, help="With --dry-run: plan for GPUs of this size, not for this machine."),
]


def run(
    recipe: Annotated[str, typer.Argument(help="A preset, such as quickstart, or a YAML file.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="[default: runs/DATA-seedN]")] = None,
    data: Annotated[
        str | None, typer.Option(help="Class folders, labelled rows, or a folder of data sets.")
    ] = None,
    seed: Seed = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the commands and what each stage needs.")
    ] = False,
    gpu_gb: GpuGb = None,
) -> None:
    """Run a recipe: build, train, evaluate and report.

    Finished steps are skipped.
    """
    from mmicl.recipes import running

    given = settings(overrides, data=data, seed=seed)
    if dry_run:
        print(running.describe(recipe, given, out, gpu_gb))
    else:
        _refuse_gpu_gb(gpu_gb)
        result = running.run(recipe, out, overrides=given)
        print(f"{result}\nReport: {result.path / 'report.html'}")


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RECIPE KEY=VALUE...]", help="For steps that were run by hand."),
    ] = None,
) -> None:
    """Write a recipe's summary and report from its steps."""
    from mmicl.recipes.running import report

    result = report(folder, words[0], overrides=words[1:]) if words else report(folder)
    print(f"{result}\nReport: {folder / 'report.html'}")


def train(
    config: Annotated[str, typer.Option(help="A YAML file, or a preset's name.")],
    overrides: Overrides = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, help="Processes.  [default: all GPUs]")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print steps, memory and time; load no weights.")
    ] = False,
    gpu_gb: GpuGb = None,
    as_json: Json = False,
) -> None:
    """Train one stage on this machine, through DeepSpeed."""
    if dry_run:
        from mmicl.training.config import load_training
        from mmicl.training.dry_run import describe_job, job_text
        from mmicl.training.ranks.launch import usual_ranks

        chosen = load_training(config, overrides or [], {"data": "", "out": ""})
        job = describe_job(chosen, ranks or usual_ranks(), gpu_gb)
        show(job_text(job), job, as_json)
        return
    _refuse_gpu_gb(gpu_gb)
    if as_json:
        raise UserError("--json goes with --dry-run. A run writes its figures to metrics.jsonl.")
    from mmicl.api.train import train

    train(config, ranks=ranks, overrides=overrides or [])


def _refuse_gpu_gb(gpu_gb: float | None) -> None:
    if gpu_gb:
        raise UserError("--gpu-gb goes with --dry-run. A training takes memory_gb=N.")
