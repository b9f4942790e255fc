"""Benchmarks whose questions have their own options."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from mmicl.episodes.records import Sample, Template
from mmicl.episodes.templates import ASK_PLAINLY
from mmicl.io.files import to_json
from mmicl.io.tables import delimited_lines, text_encoding
from mmicl.layouts.base import Rows
from mmicl.layouts.rows import Row
from mmicl.layouts.splits import Split
from mmicl_eval.benchmarks import submissions
from mmicl_eval.benchmarks.official import Sizes
from mmicl_eval.benchmarks.published import Published
from mmicl_eval.benchmarks.submissions import ReplyFile
from mmicl_eval.metrics import scores
from mmicl_eval.metrics.questions import Item, Prediction, Question, Trial

_ROTATION = 1_000_000


class Choices(Published):
    splits: ClassVar[tuple[Split, ...]] = ("test", "validation", "train")


class ScienceQa(Choices):
    """ScienceQA, with the language-bias gap."""

    kind: ClassVar[str] = "scienceqa"
    needs: ClassVar[str] = "problems.json and images/"
    origin: ClassVar[str] = "scienceqa.github.io"
    hub: ClassVar[str] = "derek-thomas/ScienceQA"
    published_sizes: ClassVar[Sizes] = {"test": {4241: "test"}, "validation": {4241: "val"}}
    needs_image: Path | None = None
    """The ids of the questions that need their image, one on each line. The paper's own list
    was never released; without one, the gap is between questions with and without an image."""

    def _listed(self) -> set[str] | None:
        if not (path := self.needs_image):
            return None
        lines = delimited_lines(path, ",", text_encoding(path, self.encoding))
        return {cells[0].strip() for _, cells in lines if cells}

    def without_effect(self, trials: Sequence[Trial]) -> dict[str, str]:
        reasons, listed = super().without_effect(trials), self._listed()
        if listed is not None and listed.isdisjoint(
            q.episode.query.id for q in trials[0].questions
        ):
            reasons["needs_image"] = f"{self.needs_image} has the id of no question that is asked"
        return reasons

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.with_gap(items, self._listed())


class IconQa(Choices):
    """IconQA: text choices, image choices and blanks, each a category."""

    kind: ClassVar[str] = "iconqa"
    needs: ClassVar[str] = "{split}/{choose_img,choose_txt,fill_in_blank}/"
    origin: ClassVar[str] = "iconqa.github.io"
    hub: ClassVar[str] = "lmms-lab-encoder/ICON-QA"
    published_sizes: ClassVar[Sizes] = {"test": {21_489: "test"}, "validation": {21_488: "val"}}


class PuzzleVqa(Choices):
    """PuzzleVQA."""

    kind: ClassVar[str] = "puzzlevqa"
    needs: ClassVar[str] = "data/{pattern}.json and data/images/"
    origin: ClassVar[str] = "github.com/declare-lab/LLM-PuzzleTest"
    hub: ClassVar[str] = "declare-lab/PuzzleVQA"
    published_sizes: ClassVar[Sizes] = {"train": {2000: "all"}}


class NextQa(Choices):
    """NExT-QA."""

    kind: ClassVar[str] = "nextqa"
    needs: ClassVar[str] = "val.csv, map_vid_vidorID.json and the clips"
    origin: ClassVar[str] = "github.com/doc-doc/NExT-QA"
    published_sizes: ClassVar[Sizes] = {"validation": {4996: "val"}, "test": {8564: "test"}}
    splits: ClassVar[tuple[Split, ...]] = ("validation", "test", "train")


class MmBench(Choices):
    """MMBench, with circular scoring."""

    kind: ClassVar[str] = "mmbench"
    needs: ClassVar[str] = "mmbench_dev_*.tsv"
    origin: ClassVar[str] = "github.com/open-compass/MMBench"
    hub: ClassVar[str] = "lmms-lab-encoder/MMBench"
    official_parts: ClassVar[tuple[str, ...]] = (r"(?i).*_en", r"(?i).*_en_.*")
    published_sizes: ClassVar[Sizes] = {"validation": {1164: "dev"}, "test": {1784: "test"}}
    rule: ClassVar[str] = "right under every rotation of the options"
    splits: ClassVar[tuple[Split, ...]] = ("validation", "test", "train")
    letters: bool | None = True

    def rows(self, path: str, split: Split) -> Rows:
        """A file's own rotated copies are used. If it has none, they are made."""
        rows = list(super().rows(path, split))
        has_copies = any(isinstance(row, Row) and self.unit(row) != row.id for row in rows)
        for row in rows:
            yield row
            if isinstance(row, Row) and not has_copies and row.id.isdecimal():
                for turn in range(1, len(row.options)):
                    options = row.options[turn:] + row.options[:turn]
                    yield replace(row, id=str(int(row.id) + turn * _ROTATION), options=options)

    def unit(self, row: Row | Sample) -> str:
        return str(int(row.id) % _ROTATION) if row.id.isdecimal() else row.id

    def count_questions(self, rows: Sequence[Row]) -> int:
        return len(set(map(self.unit, rows)))

    def parts(self, question: Question) -> list[Question]:
        query = question.episode.query
        episode = replace(question.episode, query=replace(query, id=self.unit(query)))
        return [replace(question, episode=episode, part=query.id)]

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        rows = [
            (submissions.plain_id(p.part), p.question, p.answer or "") for i in items for p in i
        ]
        return {
            "submission.xlsx": submissions.xlsx_bytes([("index", "question", "prediction"), *rows])
        }

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        blanks = self.blank_predictions()
        keys = {blank.part: f"{blank.id}/{blank.part}" for blank in blanks}
        answers = {keys.get(name, name): v for name, v in file.answers().items()}
        return submissions.join(blanks, answers, file.path)


class VisDial(Choices):
    """Visual Dialog."""

    kind: ClassVar[str] = "visdial"
    needs: ClassVar[str] = "visdial_1.0_val.json and VisualDialog_val2018/"
    origin: ClassVar[str] = "visualdialog.org"
    published_sizes: ClassVar[Sizes] = {"validation": {20_640: "v1.0 val"}}
    rule: ClassVar[str] = "mean reciprocal rank of the answer among its 100 options"
    splits: ClassVar[tuple[Split, ...]] = ("validation", "train")
    scored_only: ClassVar[bool] = True
    wording: ClassVar[Template | None] = ASK_PLAINLY
    show_options: bool = False

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.reciprocal_rank(items)

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        rounds = []
        for first, *_ in items:
            values, (image, turn) = first.scores or [], first.id.split("#")
            order = sorted(range(len(values)), key=values.__getitem__, reverse=True)
            ranks = [order.index(option) + 1 for option in range(len(values))]
            rounds.append({"image_id": int(image), "round_id": int(turn), "ranks": ranks})
        return {"ranks.json": to_json(rounds)}

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        rows = [
            replace(
                r, cells=r.cells | {"id": f"{r.cells.get('image_id')}#{r.cells.get('round_id')}"}
            )
            for r in file.rows(["ranks"])
        ]
        answers = {
            name: {"scores": [-float(rank) for rank in submissions.cell(row, ["ranks"])]}
            for name, row in submissions.by_id(rows).items()
        }
        return submissions.join(self.blank_predictions(), answers, file.path)
