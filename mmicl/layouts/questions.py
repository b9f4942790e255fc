"""Open questions on one picture: VQAv2, OK-VQA, TextVQA, VizWiz, ST-VQA, GQA and WebSRC."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from mmicl.errors import UserError
from mmicl.files import fingerprint
from mmicl.jsonfiles import read_json
from mmicl.layouts import coco
from mmicl.layouts.base import (
    Layout,
    Records,
    Rows,
    commonest_first,
    keyed_records,
    list_records,
    split_name,
)
from mmicl.layouts.rows import BadRow, LeftOut, Picture, Row, convert, text_of
from mmicl.tables import read_table

_UNANSWERED = "its answers are not published"


class VqaV2(Layout):
    """`v2_OpenEnded_mscoco_{split}_questions.json` beside `v2_mscoco_{split}_annotations.json`."""

    licence: ClassVar[str] = coco.LICENCE
    default_task: ClassVar[str] = "vqa"
    pattern: ClassVar[str] = "*OpenEnded_mscoco_*_questions.json"

    def read(self) -> Rows:
        for path, split in self.split_files(self.pattern):
            name = path.name.replace("OpenEnded_", "").replace("questions", "annotations")
            answers: dict[Any, tuple[str, str]] = {}
            if split != "test" or (path.parent / name).exists():
                annotations = list_records(path.parent / name, "annotations")
                yield from convert(annotations, partial(_note, answers))
            elif not self.unanswered:
                yield BadRow(str(path), _UNANSWERED, fault=False)
                continue
            folder = path.name.split("mscoco_")[-1].split("_")[0]
            yield from convert(
                list_records(path, "questions"), partial(self._rows, answers, folder, split)
            )

    def _rows(
        self, answers: dict[Any, Any], folder: str, split: str, where: str, record: Any
    ) -> list[Row]:
        if answers and record["question_id"] not in answers:
            raise UserError(f"question {record['question_id']} has no annotation")
        joined, category = answers.get(record["question_id"], ("", ""))
        photo = text_of(record["image_id"])
        row = Row(
            where,
            id=text_of(record["question_id"]),
            task=self.default_task,
            pictures=(self._photo(photo, folder),),
            answers=tuple(filter(None, joined.split("\0"))),
            question=text_of(record["question"]),
            category=category,
            group=self._group(photo),
            split=split,
        )
        return [row]

    def _photo(self, name: str, folder: str) -> Picture:
        return coco.coco_picture(self, name, "test2015" if folder == "test-dev2015" else folder)

    def _group(self, name: str) -> str:
        return coco.coco_group(name)


def _note(answers: dict[Any, tuple[str, str]], _where: str, record: Any) -> list[Row]:
    """Remember a question's answers, as one string: there are millions of them."""
    chosen = record.get("multiple_choice_answer")
    texts = sorted(commonest_first(record["answers"]), key=lambda text: text != chosen)
    answers[record["question_id"]] = "\0".join(texts), text_of(record.get("answer_type"))
    return []


class OkVqa(VqaV2):
    """As VQAv2, without `v2_`."""

    default_task: ClassVar[str] = "knowledge_vqa"


class VqaForm(VqaV2):
    """TextVQA or VizWiz as OpenFlamingo converts them: `{split}_questions_vqa_format.json`."""

    licence: ClassVar[str] = "CC BY 4.0"
    pattern: ClassVar[str] = "*_questions_vqa_format.json"

    def _photo(self, name: str, folder: str) -> Picture:
        file = name if "." in name else f"{name}.jpg"
        return self.picture(f"{folder}/{file}", f"train_images/{file}", file)

    def _group(self, name: str) -> str:
        return name


class FlatQuestions(Layout):
    """Files whose records each hold a question, its answers and its picture's name."""

    patterns: ClassVar[tuple[str, ...]]
    default_task: ClassVar[str] = "text_vqa"

    def records(self, path: Path) -> Records:
        return list_records(path, "data")

    @abstractmethod
    def describe(self, record: Any) -> tuple[Any, Picture, Any]:
        """A record's id, picture and answers."""

    def read(self) -> Rows:
        seen: set[str] = set()

        def rows(split: str, where: str, record: Any) -> Iterator[Row]:
            name, picture, answers = self.describe(record)
            if not answers and split == "test" and not self.unanswered:
                raise LeftOut(_UNANSWERED)
            if (name := text_of(name)) in seen:
                raise LeftOut("it repeats an earlier question")
            seen.add(name)
            question, texts = text_of(record["question"]), commonest_first(answers or ())
            yield Row(where, name, self.default_task, (picture,), texts, question, split=split)

        for path, split in self.split_files(*self.patterns):
            yield from convert(self.records(path), partial(rows, split))


class TextVqa(FlatQuestions):
    """`TextVQA_0.5.1_{split}.json`, with `train_images/` for validation too."""

    licence: ClassVar[str] = "CC BY 4.0"
    patterns: ClassVar[tuple[str, ...]] = ("TextVQA_*.json",)

    def describe(self, record: Any) -> tuple[Any, Picture, Any]:
        name = f"{record['image_id']}.jpg"
        picture = self.picture(f"train_images/{name}", f"test_images/{name}", name)
        return record["question_id"], picture, record.get("answers")


class VizWiz(FlatQuestions):
    """`{split}.json`, or `Annotations/{split}.json`, with pictures in `{split}/`."""

    licence: ClassVar[str] = "CC BY 4.0"
    patterns: ClassVar[tuple[str, ...]] = ("Annotations/*.json", "*.json")
    default_task: ClassVar[str] = "vqa"

    def records(self, path: Path) -> Records:
        return list_records(path)

    def describe(self, record: Any) -> tuple[Any, Picture, Any]:
        name = record["image"]
        return name, self.picture(f"{name.split('_')[1]}/{name}", name), record.get("answers")


class StVqa(FlatQuestions):
    """`train_task_{1,2,3}.json`. The tasks overlap, and a question is taken once."""

    patterns: ClassVar[tuple[str, ...]] = ("*_task_*.json",)

    def describe(self, record: Any) -> tuple[Any, Picture, Any]:
        name = record["file_path"]
        digest = fingerprint([name, record["question"]])[:12]
        return digest, self.picture(name, f"images/{name}"), record.get("answers")


class Gqa(FlatQuestions):
    """`{split}_balanced_questions.json` and `images/`."""

    licence: ClassVar[str] = "CC BY 4.0"
    patterns: ClassVar[tuple[str, ...]] = (
        "*_balanced_questions.json",
        "*/*_balanced_questions.json",
    )
    default_task: ClassVar[str] = "vqa"

    def records(self, path: Path) -> Records:
        for where, (name, record) in keyed_records(path):
            yield where, record | {"id": name} if isinstance(record, dict) else record

    def describe(self, record: Any) -> tuple[Any, Picture, Any]:
        name = f"{record['imageId']}.jpg"
        answers = [record["answer"]] if "answer" in record else None
        return record["id"], self.picture(f"images/{name}", name), answers


class WebSrc(Layout):
    """`{domain}/{site}/dataset.csv`, with screenshots in `processed_data/`."""

    def read(self) -> Rows:
        listed = [
            path
            for path in (self.folder, self.folder / "data")
            if (path / "dataset_split.json").exists()
        ]
        sites = read_json(listed[0] / "dataset_split.json") if listed else {}

        def rows(folder: Path, where: str, row: Any) -> list[Row]:
            if row.problem:
                raise UserError(row.problem)
            name = row.cells["id"]
            held_out = (split for split in ("dev", "test") if name[:4] in sites.get(split, ()))
            split = split_name(next(held_out, "train"))
            if "answer" not in row.cells and not self.unanswered:
                raise LeftOut(_UNANSWERED)
            pictures = (Picture.at(folder, f"processed_data/{name[2:9]}.png"),)
            answers, question = commonest_first([row.cells.get("answer")]), row.cells["question"]
            return [Row(where, name, "text_vqa", pictures, answers, question, split=split)]

        for path in self.files("*/*/dataset.csv", "data/*/*/dataset.csv"):
            table = read_table(path, {"id", "question"}.issubset, "the columns id and question")
            yield from convert(((row.where, row) for row in table), partial(rows, path.parent))
