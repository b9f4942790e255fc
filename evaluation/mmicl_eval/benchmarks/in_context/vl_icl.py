"""VL-ICL Bench's six image-to-text tasks."""

import random
import re
from collections.abc import Sequence
from typing import ClassVar, TypeVar

from mmicl.episodes.records import Sample
from mmicl.io.errors import UserError
from mmicl.io.files import derive_seed, to_json
from mmicl.io.text import text_of
from mmicl.layouts.published.vl_icl import OPEN_MI, OPERATORS, answer_forms
from mmicl_eval.benchmarks import submissions
from mmicl_eval.benchmarks.in_context.prescribed import Prescribed
from mmicl_eval.benchmarks.submissions import ReplyFile
from mmicl_eval.metrics.in_context import OFFICIAL, as_said, right_number_or_text, with_means
from mmicl_eval.metrics.questions import Item, Prediction, Question
from mmicl_eval.metrics.scores import Scores

T = TypeVar("T")
_YES_NO = ("Yes", "No")


class VlIcl(Prescribed):
    """One task of VL-ICL Bench. In open_mi and matching_mi, a shot is two demonstrations."""

    kind: ClassVar[str] = "vl_icl"
    needs: ClassVar[str] = "a task's folder, with query.json, support.json and the images"
    origin: ClassVar[str] = "github.com/ys-zong/VL-ICL"
    rule: ClassVar[str] = f"accuracy; {OFFICIAL} loses minus signs, and takes any nonsense for no"

    def question(self, query: Sample, pool: Sequence[Sample], shots: int, seed: int) -> Question:
        rng = random.Random(derive_seed(seed, "shots", query.id))
        if query.category == OPEN_MI:
            return Question(self.episode(query, self._two_classes(query, pool, shots, rng)))
        if not pool or not pool[0].id.endswith(("/same", "/diff")):
            return Question(self.episode(query, rng.sample(self._enough(pool, shots), shots)))
        entries: dict[str, list[Sample]] = {}
        for sample in pool:
            entries.setdefault(sample.id.split("/")[0], []).append(sample)
        pairs = self._enough([pair for pair in entries.values() if len(pair) == 2], shots)
        shown = (sample for pair in rng.sample(pairs, shots) for sample in pair)
        return Question(self.episode(query, shown), _YES_NO)

    def _two_classes(
        self, query: Sample, pool: Sequence[Sample], shots: int, rng: random.Random
    ) -> list[Sample]:
        """The first images of the query's class and of one other, in turn."""
        others = sorted({sample.answers for sample in pool} - {query.answers})
        labels = rng.sample([query.answers, rng.choice(self._enough(others, 1))], 2)
        sides = [self._enough([s for s in pool if s.answers == label], shots) for label in labels]
        return [side[number] for number in range(shots) for side in sides]

    def _enough(self, pool: Sequence[T], shots: int) -> Sequence[T]:
        if len(pool) < shots:
            raise UserError(f"{self.data} has support for {len(pool)} shots. Lower --shots.")
        return pool

    def score(self, items: Sequence[Item]) -> Scores:
        official = [_officially_right(item[0]) for item in items]
        return with_means(right_number_or_text(items), {OFFICIAL: official})

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        records = [
            {"image": p.group, "question": p.question, "answer": p.truths[0]}
            | {"operator" if p.category in OPERATORS else "feature": p.category}
            | {"prediction": as_said(p)}
            for p, *_ in items
        ]
        return {"results.json": to_json(records)}

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        """The queries' records, each with its `prediction`."""
        rows = file.rows(["prediction"])
        truths = [answer_forms(submissions.cell(row, ["answer"])) for row in rows]
        closed = all(forms[0] in _YES_NO for forms in truths)
        predictions = [
            Prediction(
                str(number),
                list(forms),
                text_of(submissions.cell(row, ["prediction"])),
                list(_YES_NO) if closed else [],
                category=text_of(row.cells.get("operator") or row.cells.get("feature")),
                group=str(row.cells.get("image", "")),
            )
            for number, (row, forms) in enumerate(zip(rows, truths, strict=True))
        ]
        return self.checked(predictions, file.path)


def _officially_right(prediction: Prediction) -> bool:
    """The released scorer, with its faults. It reads up to a new line, or else a full stop."""
    if prediction.cut:
        return False
    reply, truth = as_said(prediction).strip().lower(), prediction.truths[0].lower()
    reply = reply.split("\n" if "\n" in reply else ".")[0] or reply
    if prediction.candidates:
        return ("yes" in reply) == (truth == "yes")
    if prediction.category in OPERATORS:
        return re.findall(r"\d+", reply)[:1] == [truth]
    return reply == truth
