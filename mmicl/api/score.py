"""Scoring predictions that were saved, ours or in a benchmark's official format."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmicl.api.arguments import PathLike, as_text, gather, workflow, wrong_type
from mmicl.api.evaluate import as_benchmark
from mmicl.api.in_memory import Data
from mmicl.api.shared.models import images_unseen_by
from mmicl.api.shared.results import Scored
from mmicl.io.config import validate
from mmicl.io.errors import UserError, shorten
from mmicl_eval.benchmarks import find_benchmark, scoring
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.published import Published
from mmicl_eval.benchmarks.submissions import ReplyFile
from mmicl_eval.compare.comparing import predictions_in
from mmicl_eval.metrics.questions import Prediction
from mmicl_eval.reports import views

_SETTINGS_OF_ASKING = {
    *("answer_by", "max_new_tokens", "calibrate", "declarations", "template", "after_image"),
    *("constrain", "conditions"),
    *("instruction", "selection", "block", "seeds", "training_images"),
    *("model", "device", "precision", "answers", "ranks", "rank"),
}
_SETTINGS_OF_CHOOSING = {
    *("limit", "split", "categories", "pictured", "layout", "letters", "show_options"),
    *("shots", "ways", "labels", "demonstrations", "pool", "seed", "unseen_by"),
}
"""They choose the questions, which our own predictions files hold."""


@dataclass(frozen=True)
class Scores(Scored):
    """Its path is the predictions file."""

    def __str__(self) -> str:
        return views.trial_text(self.to_dict())


@workflow
def score(
    benchmark: str,
    predictions: PathLike,
    data: "Data | None" = None,
    *,
    column: str | None = None,
    numbered_from: int | None = None,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Scores:
    """Compute metrics from saved predictions, as `mmicl score` does.

    A file in the official format needs `data`, the annotations. `column` holds its replies. With
    `numbered_from`, they are options' places, counted from 0 or from 1.
    """
    name = as_text("benchmark", benchmark, "the name of a benchmark")
    values = gather(overrides, settings)
    column = "" if column is None else as_text("column", column, "a column's name")
    if numbered_from not in (None, 0, 1):
        raise wrong_type("numbered_from", numbered_from, "0 or 1")
    chosen = validate(find_benchmark(name), values | {"data": ""})
    path = predictions_in(Path(as_text("predictions", predictions)))
    with nullcontext(chosen) if data is None else as_benchmark(name, data, values) as chosen:
        is_data = path.resolve() == Path(chosen.data).resolve()
        replies = ReplyFile(path, chosen.encoding, column, numbered_from, is_data)
        if scoring.is_ours(path):
            answered = _read_ours(replies, name, chosen)
        else:
            _refuse_unused(chosen, _SETTINGS_OF_ASKING, "mmicl score asks no model")
            if chosen.origin:
                _refuse_unused(chosen, {"unseen_by"}, "a published benchmark stays whole")
            asked = chosen.leaving_out(images_unseen_by(chosen.unseen_by))
            answered = replies.checked(asked.read_submission(replies))
        summary = scoring.summarise(chosen, answered)
    return Scores(path, {"benchmark": name, "rule": chosen.rule} | summary)


def _read_ours(file: ReplyFile, name: str, benchmark: Benchmark) -> list[Prediction]:
    if file.column or file.numbered_from is not None:
        flag = "--column" if file.column else "--numbered-from"
        raise UserError(f"{file.path} is a predictions file of mmicl eval. Leave out {flag}.")
    unused = _SETTINGS_OF_ASKING | _SETTINGS_OF_CHOOSING
    _refuse_unused(benchmark, unused, f"{file.path} holds its own questions")
    saved_name, answered = scoring.read_predictions(file.path)
    if saved_name != name:
        raise UserError(f"{file.path} holds predictions for {saved_name}, not {name}.")
    _refuse_other_truths(answered, benchmark, file.path)
    return answered


def _refuse_other_truths(answered: list[Prediction], benchmark: Benchmark, path: Path) -> None:
    """Ours are scored by their own true answers, so data that was corrected since is refused."""
    if not isinstance(benchmark, Published) or benchmark.origin or not benchmark.data:
        return
    now: dict[tuple[str, str], Prediction] = {}
    with suppress(UserError):  # It may need settings of the reader, which ours do not take.
        now = {(blank.id, blank.question): blank for blank in benchmark.blank_predictions()}
    for saved in answered:
        blank = now.get((saved.id, saved.question))
        if not blank or not blank.truths or any("image" in truth for truth in blank.truths):
            continue  # An image's number depends on the demonstrations before it.
        if blank.candidates in ([], saved.candidates) and blank.truths != saved.truths:
            raise UserError(
                f"The true answer of '{saved.id}' is {shorten(saved.truths)} in {path}, and "
                f"{shorten(blank.truths)} in {benchmark.data}. To score by the second, give the "
                "answers.jsonl in the evaluation's submission folder. Or leave out --data."
            )


def _refuse_unused(benchmark: Benchmark, names: set[str], reason: str) -> None:
    if unused := sorted(names & benchmark.changed_settings()):
        raise UserError(f"{unused[0]} has no effect: {reason}. Leave it out.")
