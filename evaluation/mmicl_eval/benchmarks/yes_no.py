"""Benchmarks that are answered with yes or no."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal

from mmicl.episodes.records import Template
from mmicl.episodes.templates import ASK_PLAINLY
from mmicl.io.errors import UserError, note
from mmicl.io.files import to_json_lines
from mmicl.io.tables import delimited_lines, text_encoding
from mmicl.layouts.base import Rows
from mmicl.layouts.published import yes_no
from mmicl.layouts.rows import Row
from mmicl.layouts.splits import Split
from mmicl_eval.benchmarks import submissions
from mmicl_eval.benchmarks.official import Sizes
from mmicl_eval.benchmarks.published import ASK_YES_OR_NO, YES_NO, Published
from mmicl_eval.benchmarks.submissions import ReplyFile
from mmicl_eval.metrics import scores
from mmicl_eval.metrics.questions import Item, Prediction

MME_QUESTIONS = {
    **dict.fromkeys(("existence", "count", "position", "color"), 60),
    **dict.fromkeys(("scene", "landmark", "artwork"), 400),
    **dict.fromkeys(("OCR", "numerical_calculation", "text_translation", "code_reasoning"), 40),
    **{"posters": 294, "celebrity": 340, "commonsense_reasoning": 140},
}


class YesNo(Published):
    candidates: ClassVar[tuple[str, ...]] = YES_NO
    splits: ClassVar[tuple[Split, ...]] = ("test", "validation", "train")


class Mme(YesNo):
    """MME, all 14 subtasks."""

    kind: ClassVar[str] = "mme"
    needs: ClassVar[str] = "one folder for each subtask"
    origin: ClassVar[str] = "github.com/BradyFU/Awesome-Multimodal-Large-Language-Models"
    hub: ClassVar[str] = "lmms-lab-encoder/MME"
    published_sizes: ClassVar[Sizes] = {"test": {sum(MME_QUESTIONS.values()): "all"}}
    rule: ClassVar[str] = "MME's accuracy plus accuracy+, with the official parser"
    answer_by: Literal["auto", "scoring", "generation"] = "generation"
    wording: ClassVar[Template | None] = ASK_PLAINLY

    def unit(self, row: Row) -> str:
        return row.id.rsplit("#", 1)[0]

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.mme(items)

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for first, *_ in items:
            image = first.id.rsplit("#", 1)[0].split("/", 1)[-1]
            cells = image, first.question, first.truths[0].title(), first.said or first.answer
            line = "\t".join(" ".join((text or "").split()) for text in cells) + "\n"
            name = f"{Path(first.category).name}.txt"
            files[name] = files.get(name, b"") + line.encode()
        return files

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        """A folder of `{subtask}.txt`. With no data to check against, it must be all of MME."""
        if not (path := file.path).is_dir():
            raise UserError(f"{path} must be a folder with one answer file for each subtask.")
        answers = [
            p for each in sorted(path.glob("*.txt")) for p in _mme_answers(each, file.encoding)
        ]
        if self.data:
            replies = {p.id: {"reply": p.reply} for p in answers}
            return submissions.join(self.blank_predictions(), replies, path)
        counts = Counter(prediction.category for prediction in answers)
        for name in counts | Counter(MME_QUESTIONS):
            if counts[name] != MME_QUESTIONS.get(name):
                raise UserError(
                    f"{path}/{name}.txt has {counts[name]} answers, where MME has "
                    f"{MME_QUESTIONS.get(name, 0)}. To score a subset, give its --data."
                )
        return answers


def _mme_answers(path: Path, encoding: str | None) -> list[Prediction]:
    answers, seen = [], Counter[str]()
    for number, cells in delimited_lines(path, "\t", text_encoding(path, encoding), quoted=False):
        if any(cell.strip() for cell in cells):
            where, name = f"{path}, line {number}", f"{path.stem}/{cells[0]}"
            if len(cells) < 4 or cells[2].lower() not in YES_NO or seen[name] == 2:
                raise UserError(
                    f"{where}: expected image, question, Yes or No, and a reply, twice."
                )
            record = Prediction(f"{name}#{seen[name]}", [cells[2].lower()], cells[3], list(YES_NO))
            seen[name] += 1
            answers.append(replace(record, category=path.stem, group=name))
    return answers


class Pope(YesNo):
    """POPE, by subset."""

    kind: ClassVar[str] = "pope"
    needs: ClassVar[str] = "coco_pope_{random,popular,adversarial}.json, and COCO val2014"
    origin: ClassVar[str] = "github.com/RUCAIBox/POPE"
    hub: ClassVar[str] = "lmms-lab-encoder/POPE"
    published_sizes: ClassVar[Sizes] = {
        "test": {9000: "COCO", 8910: "COCO, with 2,910 random", 3000: "one subset", 2910: "random"},
    }
    rule: ClassVar[str] = "F1 of yes, with POPE's parser"
    answer_by: Literal["auto", "scoring", "generation"] = "generation"

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.pope(items)

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        firsts = (item[0] for item in items)
        lines = [
            {"question_id": submissions.plain_id(p.id), "text": p.said or p.answer} for p in firsts
        ]
        return {"answers.jsonl": to_json_lines(lines)}


class HatefulMemes(YesNo):
    """Hateful Memes."""

    kind: ClassVar[str] = "hateful_memes"
    needs: ClassVar[str] = "dev_seen.jsonl and img/"
    origin: ClassVar[str] = "hatefulmemeschallenge.com"
    official_parts: ClassVar[tuple[str, ...]] = ("(dev|test)_seen",)
    published_sizes: ClassVar[Sizes] = {
        "validation": {500: "dev_seen", 540: "dev_unseen"},
        "test": {1000: "test_seen", 2000: "test_unseen"},
    }
    rule: ClassVar[str] = "ROC AUC of the probability of yes"
    splits: ClassVar[tuple[Split, ...]] = ("validation", "test", "train")
    scored_only: ClassVar[bool] = True
    wording: ClassVar[Template | None] = ASK_YES_OR_NO

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.auc(items)

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        rows = [(p.id, p.probability_of_yes, int(p.answer == "yes")) for p, *_ in items]
        return {"submission.csv": submissions.csv_bytes([("id", "proba", "label"), *rows])}

    def read_submission(self, file: ReplyFile) -> list[Prediction]:
        answers = {
            name: submissions.yes_scores(submissions.number(row, "proba") - 0.5)
            for name, row in submissions.by_id(file.rows()).items()
        }
        return submissions.join(self.blank_predictions(), answers, file.path)


class Vsr(YesNo):
    """Visual Spatial Reasoning."""

    kind: ClassVar[str] = "vsr"
    needs: ClassVar[str] = "splits/random/test.jsonl, and COCO 2017"
    origin: ClassVar[str] = "github.com/cambridgeltl/visual-spatial-reasoning"
    published_sizes: ClassVar[Sizes] = {
        "test": {2195: "random test", 1222: "zero-shot test", 616: "the paper's zero-shot test"},
        "validation": {1097: "random dev", 340: "zero-shot dev", 231: "the paper's zero-shot dev"},
    }


class Nlvr(YesNo):
    """NLVR."""

    kind: ClassVar[str] = "nlvr"
    needs: ClassVar[str] = "{split}/{split}.json and its images/"
    origin: ClassVar[str] = "github.com/lil-lab/nlvr"
    published_sizes: ClassVar[Sizes] = {"test": {990: "test-P"}, "validation": {989: "dev"}}


class Nlvr2(Nlvr):
    """NLVR2."""

    kind: ClassVar[str] = "nlvr2"
    needs: ClassVar[str] = "test1.json or dev.json, and the photographs"
    hub: ClassVar[str] = "lmms-lab/NLVR2"
    official_parts: ClassVar[tuple[str, ...]] = (
        "test1|dev|train",
        "unbalanced_(test_public|dev|train)",
    )
    published_sizes: ClassVar[Sizes] = {
        "test": {6967: "test-P", 6970: "test-U"},
        "validation": {6982: "dev"},
    }


class BongardHoi(YesNo):
    """Bongard-HOI, by test split."""

    kind: ClassVar[str] = "bongard_hoi"
    needs: ClassVar[str] = "bongard_hoi_test_*.json and the images"
    origin: ClassVar[str] = "github.com/NVlabs/Bongard-HOI"
    rule: ClassVar[str] = "accuracy, as the mean over the splits"
    wording: ClassVar[Template | None] = ASK_PLAINLY

    def rows(self, path: str, split: Split) -> Rows:
        """The examples are in the files of their queries."""
        if split != "train":
            return super().rows(path, split)
        everything = self.read_as(yes_no.BongardHoi, path, None).rows()
        return (row for row in everything if isinstance(row, Row) and row.split == "train")

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.mean_over_categories(items)

    def count_questions(self, rows: Sequence[Row]) -> int:
        """Also warn unless all four splits are there, since published scores are their mean."""
        if (count := len({row.category for row in rows})) != 4:
            note(f"Warning: {self.data} has {count} of Bongard-HOI's 4 splits.")
        return len(rows)
