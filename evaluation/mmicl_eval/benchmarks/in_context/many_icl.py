"""ManyICL's protocol: classification after many demonstrations, the same for every query."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from mmicl.episodes.fewshot import Shots
from mmicl.episodes.records import Sample
from mmicl.io.errors import UserError
from mmicl.io.files import derive_seed, to_json_lines
from mmicl_eval.benchmarks import submissions
from mmicl_eval.benchmarks.in_context.prescribed import Prescribed
from mmicl_eval.benchmarks.submissions import ReplyFile
from mmicl_eval.metrics.in_context import OFFICIAL, as_said, with_means
from mmicl_eval.metrics.questions import Item, Prediction, Question
from mmicl_eval.metrics.scores import Scores, accuracy


class ManyIcl(Prescribed):
    """Many-shot classification, in ManyICL's layout."""

    kind: ClassVar[str] = "many_icl"
    needs: ClassVar[str] = "demo.csv, test.csv and images/"
    origin: ClassVar[str] = "github.com/stanfordmlgroup/ManyICL"
    rule: ClassVar[str] = f"accuracy; {OFFICIAL} omits replies that are empty or match two classes"
    shots: Shots = [1]
    """For each class."""

    def question(self, query: Sample, pool: Sequence[Sample], shots: int, seed: int) -> Question:
        """The first rows of each class, in one order for all queries, so they are read once."""
        members: dict[str, list[Sample]] = {name: [] for name in query.options}
        for sample in pool:
            members[sample.answers[0]].append(sample)
        name, fewest = min(members.items(), key=lambda entry: len(entry[1]))
        if len(fewest) < shots:
            raise UserError(f"{self.data}: demo.csv has {len(fewest)} of '{name}'. Lower --shots.")
        shown = [sample for own in members.values() for sample in own[:shots]]
        random.Random(derive_seed(seed, "order")).shuffle(shown)
        text = f"{query.question}\nChoices: {', '.join(query.options)}"
        asked, *shown = (replace(sample, question=text, options=()) for sample in (query, *shown))
        return Question(self.episode(asked, shown), query.options, draw=str(seed) if shown else "")

    def score(self, items: Sequence[Item]) -> Scores:
        official = [_official_credit(item[0]) for item in items]
        left_out = [math.isnan(credit) for credit in official]
        return with_means(accuracy(items), {OFFICIAL: official, "officially_left_out": left_out})

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        return {
            "answers.jsonl": to_json_lines({"id": p.id, "answer": as_said(p)} for p, *_ in items)
        }

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        """A table of file names and replies. ManyICL's own results, pickles, are not read."""
        blanks = [
            Prediction(row.id, list(row.answers), None, list(row.options), category=row.category)
            for row in self.asked_rows()
        ]
        return submissions.join(blanks, file.answers(), file.path)


def _official_credit(prediction: Prediction) -> float:
    """A class is named if it occurs in the answer's line. NaN for a reply that is left out."""
    line = as_said(prediction).strip().split("\n")[0]
    named = [name for name in prediction.candidates if name.lower() in line.lower()]
    if not line or line.startswith("ERROR") or len(named) > 1:
        return float("nan")
    return float(named == prediction.truths)
