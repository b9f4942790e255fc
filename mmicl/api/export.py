"""Exporting a model in a form that stock transformers loads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from mmicl.api.arguments import PathLike, as_text, workflow, wrong_type
from mmicl.api.models import freeing_models
from mmicl.api.results import Export
from mmicl.io.errors import note
from mmicl.models.checkpoint import EXPORT_INFO
from mmicl.models.config import ModelConfig
from mmicl.outputs.owning import check_new_folder
from mmicl.release.provenance import find_provenance


@workflow
@freeing_models()
def export(
    run: PathLike,
    out: PathLike,
    *,
    form: Literal["full", "small", "adapter"] = "full",
    precision: str = "auto",
    results: PathLike | Sequence[PathLike] = (),
) -> Export:
    """Write a run's model and its card to a new folder, as `mmicl export` does.

    `results` are evaluations and audits for the card.
    """
    path, folder = Path(as_text("run", run)), Path(as_text("out", out))
    if form not in ("full", "small", "adapter"):
        raise wrong_type("form", form, "full, small or adapter")
    if precision not in ("auto", "fp32", "bf16", "fp16"):  # fp16 is refused with its reason.
        raise wrong_type("precision", precision, "auto, fp32 or bf16")
    listed = results if isinstance(results, list | tuple) else [results]
    shown = [Path(as_text("results", each, "evaluations or audits")) for each in listed]
    exported = (path / EXPORT_INFO).is_file()
    check_new_folder(folder)
    if not exported:
        find_provenance(path, shown)  # What is wrong with them is named before torch loads.
    from mmicl.release import export as release

    source = ModelConfig(pretrained=str(path)) if exported else path
    result = Export(folder, release.export(source, folder, form, precision, shown))
    note(str(result))
    return result
