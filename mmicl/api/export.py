"""Exporting a model in a form that stock transformers loads."""

from collections.abc import Sequence
from dataclasses import replace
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
from mmicl.api.shared.models import freeing_models
from mmicl.api.shared.results import Export
from mmicl.io.errors import UserError, note
from mmicl.models.checkpoint import EXPORT_INFO
from mmicl.models.config import ModelConfig
from mmicl.models.hub import adapter_base
from mmicl.outputs.owning import check_new_folder
from mmicl.release.provenance import find_provenance

Form = Literal["full", "small", "adapter"]


@workflow
@freeing_models()
def export(
    run: PathLike,
    out: PathLike,
    *,
    form: Form = "full",
    precision: str = "auto",
    results: PathLike | Sequence[PathLike] = (),
    push: str | None = None,
    public: bool = False,
) -> Export:
    """Write a run's model and its card to a new folder, as `mmicl export` does.

    `results` are evaluations and audits for the card. `push` uploads it to a repository of the
    hub, a private one unless `public`. With `out` the same as `run`, an export is only pushed.
    """
    path, folder = Path(as_text("run", run)), Path(as_text("out", out))
    as_choice("form", form, get_args(Form))
    if precision not in ("auto", "fp32", "bf16", "fp16"):  # fp16 is refused with its reason.
        raise wrong_type("precision", precision, "auto, fp32 or bf16")
    shown = as_paths("results", results, "evaluations or audits")
    if as_flag("public", public) and not push:
        raise UserError("--public goes with --push USER/NAME.")
    if not push:
        return _write(path, folder, form, precision, shown)
    from mmicl.release import pushing

    pushing.check_repository(as_text("push", push, "USER/NAME"), public=public)
    if path.resolve() != folder.resolve():
        result = _write(path, folder, form, precision, shown)
    elif shown or form != "full" or precision != "auto":
        raise UserError(
            f"{folder} is pushed as it is. Leave out --form, --precision and --results."
        )
    else:
        pushing.check_export(folder)
        result = Export(folder, None)
    url = pushing.push(folder, push, public=public)
    note(f"Pushed to {url}")
    return replace(result, url=url)


def _write(path: Path, folder: Path, form: Form, precision: str, shown: list[Path]) -> Export:
    is_whole = (path / EXPORT_INFO).is_file() or bool(path.is_dir() and adapter_base(str(path)))
    check_new_folder(folder)
    if not is_whole:
        find_provenance(path, shown)  # What is wrong with them is named before torch loads.
    from mmicl.release import export as release

    source = ModelConfig(pretrained=str(path)) if is_whole else path
    result = Export(folder, release.export(source, folder, form, precision, shown))
    note(str(result))
    return result
