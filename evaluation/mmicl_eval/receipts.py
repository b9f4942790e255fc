"""The receipt of a finished evaluation or audit: a digest of each file that it wrote."""

import hashlib
from pathlib import Path

from mmicl.errors import UserError
from mmicl.io.files import Folder, NewerFormatError, to_json, write_bytes
from mmicl.io.results import RESULTS, read_results
from mmicl_eval.reports.views import REPORT
from mmicl_eval.scoring import read_predictions

RECEIPT = ".mmicl-files.json"
FORMAT = "mmicl-files"
OUTPUTS = (RESULTS, REPORT, "predictions", "submission", "plots", "needs-both")
"""Saved answers are not among them: they are what the rest is made from."""


def write_receipt(out: Path) -> None:
    """Record the outputs in a folder, once all are written."""
    paths = (path for name in OUTPUTS for path in (out / name, *sorted((out / name).rglob("*"))))
    files = {
        path.relative_to(out).as_posix(): _digest(path)
        for path in paths
        if path.is_file() and not path.name.startswith(".")
    }
    write_bytes(out / RECEIPT, to_json({"format": FORMAT, "version": 1, "files": files}))


def find_damage(out: Path) -> str | None:
    """Say which output of a finished folder is missing or altered, if any is."""
    try:
        if (out / RECEIPT).exists():
            _check_digests(out)
        else:
            _check_readable(out)
    except NewerFormatError:
        raise
    except UserError as error:
        return str(error)
    return None


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _check_digests(out: Path) -> None:
    files = Folder(out).read_record(RECEIPT, FORMAT).get("files")
    if not isinstance(files, dict) or RESULTS not in files:
        raise UserError(f"{out / RECEIPT} is damaged.")
    for name, digest in files.items():
        if not (out / name).is_file():
            raise UserError(f"{out / name} is missing.")
        if _digest(out / name) != digest:
            raise UserError(f"{out / name} was altered or cut short.")


def _check_readable(out: Path) -> None:
    """Check a folder that has no receipt, as those of the first release have none."""
    trials = read_results(out).get("trials", ())
    report, predictions = out / REPORT, sorted(out.glob("predictions/*.jsonl"))
    if not report.is_file() or not report.read_bytes().rstrip().endswith(b"</html>"):
        raise UserError(f"{report} is missing or cut short.")
    if len(predictions) < len(trials):
        raise UserError(f"{out / 'predictions'} lacks a file.")
    for path in predictions:
        read_predictions(path)
