"""The `mmicl` command. Each subcommand imports what it needs, so that `--help` is quick."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import mmicl
from mmicl.errors import UserError, exit_on_error, note
from mmicl.processes import follow_supervisors

app = typer.Typer(
    help="Teach vision-language models to learn from their context, and show whether they did.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)
]
Seed = Annotated[int | None, typer.Option(help="Seeds every random choice.  [default: 0]")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]


def _settings(overrides: list[str] | None, **options: object) -> list[str]:
    """Options are short forms of settings."""
    given = [f"{key}={value}" for key, value in options.items() if value is not None]
    return [*(overrides or []), *given]


def _print_version(asked: bool) -> None:
    if asked:
        print(mmicl.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command()
def run(
    recipe: Annotated[str, typer.Argument(help="A preset, such as quickstart, or a YAML file.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="[default: runs/DATA-seedN]")] = None,
    data: Annotated[
        str | None, typer.Option(help="Class folders.  [default: generated scenes]")
    ] = None,
    seed: Seed = None,
) -> None:
    """Build, train both stages, evaluate and report. Finished steps are skipped."""
    from mmicl_cli.recipe import run_recipe

    run_recipe(recipe, _settings(overrides, data=data, seed=seed), out)


@app.command()
def build(
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="A config, a preset, a folder or a table.")
    ],
    out: Annotated[str, typer.Option(help="A folder or an fsspec URL.")],
    overrides: Overrides = None,
    shots: Annotated[
        str | None, typer.Option(help="Demonstrations: K, or a list such as 0,2,4.")
    ] = None,
    seed: Seed = None,
    workers: Annotated[int | None, typer.Option(help="[default: all cores]")] = None,
) -> None:
    """Turn raw data into episodes in webdataset shards."""
    from mmicl_data.build import build
    from mmicl_data.inputs import load_data_config

    build(
        load_data_config(source, _settings(overrides, shots=shots, seed=seed, workers=workers)), out
    )


@app.command()
def inspect(
    folder: Annotated[str, typer.Argument(metavar="DIR")],
    as_json: Json = False,
    verify: Annotated[bool, typer.Option("--verify", help="Read and check every shard.")] = False,
    html: Annotated[
        Path | None, typer.Option(help="Write a page of episodes with their pictures.")
    ] = None,
) -> None:
    """Show a data set's counts, check it, or preview it."""
    from mmicl.files import write_bytes
    from mmicl.shards import Dataset
    from mmicl.shards.verify import verify as find_problems
    from mmicl_data import inspection

    dataset = Dataset(folder)
    counts = inspection.counts(dataset)
    if verify:
        counts["problems"] = find_problems(dataset)
    print(json.dumps(counts, indent=2) if as_json else inspection.counts_text(counts))
    if counts.get("problems"):
        raise UserError("\n".join(counts["problems"]))
    if html:
        if html.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"--html needs a file name that ends in .html, not {html}.")
        write_bytes(html, inspection.preview(dataset))
        note(f"Preview: {html}")


@app.command()
def train(
    config: Annotated[str, typer.Option(help="A YAML file, or a preset's name.")],
    overrides: Overrides = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, help="Processes.  [default: all GPUs]")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print groups, steps and memory; load no weights.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train one stage on this machine, through the DeepSpeed launcher."""
    from mmicl.config import load_config
    from mmicl.training.config import TrainConfig
    from mmicl.training.job import prepare_job
    from mmicl.training.launch import launch

    if dry_run:
        from mmicl.training.dry_run import describe_job, job_text

        settings = load_config(
            TrainConfig, config, "train", overrides or [], {"data": "", "out": ""}
        )
        found = describe_job(settings, ranks or 1)
        print(json.dumps(found, indent=2) if as_json else job_text(found))
        return
    if not prepare_job(config, overrides or []).report_if_finished():
        raise typer.Exit(launch(["--config", config, *(overrides or [])], ranks))


@app.command("eval")
def evaluate(
    benchmark: Annotated[str, typer.Argument(help="fewshot")],
    model: Annotated[Path, typer.Option(help="A run, a checkpoint or a recipe's output.")],
    data: Annotated[str, typer.Option()],
    out: Annotated[Path, typer.Option()],
    overrides: Overrides = None,
    shots: Annotated[str | None, typer.Option(help="K, or a list such as 1,2,4.")] = None,
    limit: Annotated[int | None, typer.Option(help="Questions for each setting.")] = None,
    seed: Seed = None,
) -> None:
    """Evaluate a model: predictions, results.json and report.html."""
    from mmicl.config import parse_overrides, validate
    from mmicl.models.checkpoint import find_checkpoint
    from mmicl_eval import reports, runner
    from mmicl_eval.benchmarks import find_benchmark

    values = parse_overrides(_settings(overrides, shots=shots, limit=limit, seed=seed)) | {
        "data": data
    }
    chosen, checkpoint = validate(find_benchmark(benchmark), values), find_checkpoint(model)
    load = partial(mmicl.load, checkpoint, device=chosen.device, precision=chosen.precision)
    results = runner.evaluate(benchmark, chosen, load, out)
    print(*map(reports.trial_text, results["trials"]), sep="\n")


@app.command()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write summary.json and report.html from a recipe's finished steps."""
    from mmicl_eval import reports

    print(reports.trial_text(reports.report_recipe(folder)))
    print(f"Report: {folder / reports.REPORT}")


@app.command()
def scenes(
    out: Annotated[Path, typer.Option()], overrides: Overrides = None, seed: Seed = None
) -> None:
    """Generate class folders of simple scenes."""
    from mmicl.config import parse_overrides, validate
    from mmicl_data.scenes import ScenesConfig, write_scenes

    write_scenes(validate(ScenesConfig, parse_overrides(_settings(overrides, seed=seed))), out)


@app.command("export-mic")
def export_mic(
    folder: Annotated[str, typer.Argument(metavar="DIR")],
    out: Annotated[Path, typer.Option()],
    embed: Annotated[
        bool, typer.Option("--base64", help="Put the pictures in the records.")
    ] = False,
    skip: Annotated[
        bool, typer.Option("--skip", help="Leave out what MIC cannot express.")
    ] = False,
) -> None:
    """Write a data set as the original MIC JSON Lines."""
    from mmicl.shards import Dataset
    from mmicl_data.mic_export import export_mic

    export_mic(Dataset(folder), out, embed=embed, skip=skip)


def main() -> None:
    follow_supervisors()
    with exit_on_error():
        app(prog_name="mmicl")
