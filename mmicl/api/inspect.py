"""Looking at a built data set: its counts, its soundness, and its prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmicl.api.arguments import (
    PathLike,
    as_flag,
    as_location,
    as_text,
    gather,
    words,
    workflow,
)
from mmicl.api.shared.prompts import prompts_text, read_prompts
from mmicl.api.shared.results import Stored
from mmicl.io.errors import UserError, note
from mmicl.outputs.owning import OutputFile, publish_file
from mmicl.shards.reader import Dataset
from mmicl.shards.verify import verify as find_problems
from mmicl_data import inspection


@dataclass(frozen=True)
class Inspection(Stored):
    path: Path | str
    """The data set's folder, or its URL."""
    _counts: dict[str, Any] = field(repr=False)

    @property
    def episodes(self) -> dict[str, int]:
        """How many each split has."""
        return dict(self._counts["splits"])

    @property
    def prompts(self) -> list[dict[str, Any]]:
        """With a model: the `id`, `text`, `tokens` and `images` of the first few."""
        return list(self._counts.get("prompts", []))

    def to_dict(self) -> dict[str, Any]:
        return self._counts

    def __str__(self) -> str:
        text = inspection.counts_text(self._counts)
        return text + prompts_text(self.prompts) if "prompts" in self._counts else text


class DamagedData(UserError):
    """What `verify` found. The counts could still be read."""

    def __init__(self, inspected: Inspection) -> None:
        super().__init__("\n".join(inspected.to_dict()["problems"]))
        self.inspection = inspected


@workflow
def inspect(
    data: PathLike,
    *,
    verify: bool = False,
    model: PathLike | None = None,
    html: PathLike | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Inspection:
    """Count a data set's episodes, as `mmicl inspect` does.

    `verify` reads every shard, and raises `UserError` for damage. `model` adds a few prompts as it
    reads them. `html` names a page to write, of episodes with their images.
    """
    values, page = gather(overrides, settings), None if html is None else _checked_page(html)
    if values and model is None:
        raise UserError(f"{words(values)[0]} goes with --model.")
    dataset = Dataset(url := as_text("data", data, "a path or URL"))
    counts = inspection.counts(dataset)
    if as_flag("verify", verify):
        counts["problems"] = find_problems(dataset)
    if model is not None:
        counts["prompts"] = read_prompts(dataset, as_text("model", model, "a path or name"), values)
    result = Inspection(as_location(url), counts)
    if counts.get("problems"):
        raise DamagedData(result)
    if page:
        publish_file(page, inspection.preview(dataset))
        note(f"Preview: {page}")
    return result


def _checked_page(html: PathLike) -> Path:
    page = Path(as_text("html", html))
    if page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--html needs a file name that ends in .html, not {page}.")
    OutputFile(page).check()
    return page
