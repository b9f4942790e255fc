"""`results.json`: written by evaluations and audits, and read by reports and model cards."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError
from mmicl.io.files import Folder
from mmicl.outputs.receipts import check_unaltered

RESULTS = "results.json"
_FORMAT = "mmicl-results"


def results_head(kind: str) -> dict[str, Any]:
    return {"format": _FORMAT, "version": 1, "kind": kind}


def read_results(folder: Path, kind: str | None = None) -> dict[str, Any]:
    if not (folder / RESULTS).is_file():
        raise UserError(f"{folder / RESULTS} does not exist. Let its command finish first.")
    check_unaltered(folder / RESULTS)
    results = Folder(folder).read_record(RESULTS, _FORMAT)
    if kind not in (None, results["kind"]):
        raise UserError(f"{folder} holds results of the kind {results['kind']}, not {kind}.")
    return results


def subject(results: Mapping[str, Any]) -> str:
    """The benchmark, and the name of its data where that says more."""
    names = dict.fromkeys(filter(None, (results.get("benchmark"), results.get("data"))))
    return " on ".join(names)
