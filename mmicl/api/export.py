"""Exporting a model in a form that stock transformers loads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from mmicl.api.arguments import (
    PathLike,
    as_choice,
    as_flag,
    as_paths,
    as_text,
    workflow,
    wrong_type,
)
from mmicl.api.freeing import freeing_models
from mmicl.api.shared.results import Export
from mmicl.io.errors import UserError, note
from mmicl.io.startup import collector_paused
from mmicl.models.checkpoint import EXPORT_INFO
from mmicl.models.config import ModelConfig
from mmicl.models.hub import adapter_base
from mmicl.outputs.owning import check_new_folder
from mmicl.release.provenance import find_provenance
from mmicl.release.ways import find_exported_way

Form = Literal["full", "small", "adapter", "gguf"]


@workflow
@freeing_models
def export(
    run: PathLike,
    out: PathLike,
    *,
    form: Form = "full",
    precision: str = "auto",
    results: PathLike | Sequence[PathLike] = (),
    push: str | None = None,
    public: bool = False,
    tiling: bool | None = None,
    llama_cpp: PathLike | None = None,
    with_examples: bool = False,
) -> Export:
    """Write a run's model and its card to a new folder, as `mmicl export` does.

    `results` are evaluations and audits for the card. `push` uploads it to a repository of the
    hub, a private one unless `public`. With `out` the same as `run`, an export is only pushed.
    `tiling` chooses the layout of a model that has two. The gguf form needs `llama_cpp`, a
    checkout of llama.cpp, and also takes the precision `q8_0`. An adapted folder's examples go
    into the export only `with_examples`.
    """
    path, folder = Path(as_text("run", run)), Path(as_text("out", out))
    as_choice("form", form, get_args(Form))
    if precision not in ("auto", "fp32", "bf16", "fp16", "q8_0"):  # fp16 is refused, with why.
        raise wrong_type("precision", precision, "auto, fp32 or bf16, or for gguf q8_0")
    if form != "gguf" and (llama_cpp or precision == "q8_0"):
        raise UserError("--llama-cpp and --precision q8_0 go with --form gguf.")
    tiling = None if tiling is None else as_flag("tiling", tiling)
    checkout = as_text("llama_cpp", llama_cpp) if llama_cpp else None
    shown = as_paths("results", results, "evaluations or audits")
    if as_flag("public", public) and not push:
        raise UserError("--public goes with --push USER/NAME.")
    write = partial(
        _write,
        tiling=tiling,
        llama_cpp=checkout,
        with_examples=as_flag("with_examples", with_examples),
    )
    if not push:
        return write(path, folder, form, precision, shown)
    from mmicl.release import pushing

    pushing.check_repository(as_text("push", push, "USER/NAME"), public=public)
    if path.resolve() != folder.resolve():
        result = write(path, folder, form, precision, shown)
    elif shown or form != "full" or precision != "auto" or tiling is not None or with_examples:
        raise UserError(
            f"{folder} is pushed as it is. Leave out --form, --precision, --tiling, --results and "
            "--with-examples."
        )
    else:
        pushing.check_export(folder)
        result = Export(folder, None)
    url = pushing.push(folder, push, public=public)
    note(f"Pushed to {url}")
    return replace(result, url=url)


@collector_paused()
def _write(
    path: Path,
    folder: Path,
    form: Form,
    precision: str,
    shown: list[Path],
    *,
    tiling: bool | None,
    llama_cpp: str | None,
    with_examples: bool,
) -> Export:
    check_new_folder(folder)
    way = find_exported_way(path, form, with_examples=with_examples)
    if way and form == "small" and not way.is_trained:
        if shown or precision != "auto" or tiling is not None:
            raise UserError(
                f"{path} has no weights. Leave out --precision, --tiling and --results."
            )
        way.write_alone(folder)
        note(str(result := Export(folder, None)))
        return result
    source = way.source() if way else _source(path)
    if isinstance(source, Path):
        find_provenance(source, shown)  # What is wrong with them is named before torch loads.
    from mmicl.release import export as release
    from mmicl.release.gguf import Conversion

    conversion = Conversion.of(llama_cpp, precision) if form == "gguf" else None
    if form == "gguf":  # It is the full form, with two more files.
        form, precision = "full", "auto"
    gap = release.export(
        source, folder, form, precision, shown, tiling=tiling, conversion=conversion, way=way
    )
    result = Export(folder, gap)
    note(str(result))
    return result


def _source(path: Path) -> Path | ModelConfig:
    """A run as its path, and an export or a peft adapter as a pretrained model."""
    is_whole = (path / EXPORT_INFO).is_file() or (path.is_dir() and adapter_base(str(path)))
    return ModelConfig(pretrained=str(path)) if is_whole else path
