"""Open questions on one image: VQAv2, OK-VQA, TextVQA, VizWiz, ST-VQA, GQA and WebSRC."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from mmicl.io.errors import UserError
from mmicl.io.files import fingerprint
from mmicl.io.images.sources import ImageSource
from mmicl.io.opener import Opener, Records
from mmicl.io.text import text_of
from mmicl.layouts.base import commonest_first
from mmicl.layouts.hub.containers import DataSet, Fields, Part, Record, file_part
from mmicl.layouts.published import coco
from mmicl.layouts.rows import BadRow, LeftOut, Row, convert
from mmicl.layouts.splits import split_in_name

_UNANSWERED = "its answers are not published"


class Questions(DataSet):
    """The columns `image`, `question`, and `answers` or `answer`, in the Hugging Face form."""

    default_task: ClassVar[str] = "vqa"

    def file_parts(self) -> Iterable[Part]:
        raise UserError(f"{self.path} is not in the Hugging Face form.")

    def rows_of(self, record: Record) -> Iterator[Row]:
        given = record.first("answers", "answer", default=None)
        answers = commonest_first(given if isinstance(given, list) else [given])
        if not answers and record.split == "test" and not self.unanswered:
            raise LeftOut(_UNANSWERED)
        if chosen := record.first("chosen_answer", default=None):
            answers = tuple(sorted(answers, key=lambda text: text != chosen))
        yield record.row(
            record.first("question_id", "id", default=record.number),
            self.default_task,
            [self.image(record)],
            answers=answers,
            question=text_of(record["question"]),
            category=record.text("category", "answer_type"),
        )


class VqaV2(Questions):
    """`v2_OpenEnded_mscoco_{split}_questions.json` beside `v2_mscoco_{split}_annotations.json`."""

    licence: ClassVar[str] = coco.LICENCE
    pattern: ClassVar[str] = "*OpenEnded_mscoco_*_questions.json"

    def split_of(self, name: str) -> str:
        """Here `testdev` is a share of the hidden test set. In GQA it is for validation."""
        return "test" if name == "testdev" else split_in_name(name)

    def file_parts(self) -> Iterator[Part]:
        for path in self.files(self.pattern):
            split = self.split_of(path.name)
            notes = dict[Any, tuple[str, Any, str]]()
            folder = path.name.split("mscoco_")[-1].split("_")[0]
            read = partial(self._questions, notes, split)
            yield file_part(path, split, read, partial(self._joined, notes, folder))

    def _questions(
        self, notes: dict[Any, Any], split: str, path: Path
    ) -> Iterator[tuple[str, Any] | BadRow]:
        """A file's questions. While they are read, `notes` holds their annotations."""
        name = path.name.replace("OpenEnded_", "").replace("questions", "annotations")
        if split != "test" or (path.parent / name).exists():
            noted = convert(
                self.opener.list_records(path.parent / name, "annotations"), partial(_note, notes)
            )
            yield from (row for row in noted if isinstance(row, BadRow))
        elif not self.unanswered:
            yield BadRow(str(path), _UNANSWERED, fault=False)
            return
        yield from self.opener.list_records(path, "questions")
        notes.clear()

    def _joined(self, notes: dict[Any, Any], folder: str, record: Any) -> Fields:
        if notes and record["question_id"] not in notes:
            raise UserError(f"question {record['question_id']} has no annotation")
        answers, chosen, category = notes.get(record["question_id"], ("", None, ""))
        name = text_of(record["image_id"])
        yield {
            "question_id": record["question_id"],
            "question": record["question"],
            "image": self._photo(name, folder),
            "answers": answers.split("\0"),
            "chosen_answer": chosen,
            "category": category,
            "row_group": self._group(name),
        }

    def _photo(self, name: str, folder: str) -> ImageSource:
        return coco.coco_image(self, name, "test2015" if folder == "test-dev2015" else folder)

    def _group(self, name: str) -> str:
        return coco.coco_group(name)


def _note(notes: dict[Any, tuple[str, Any, str]], _where: str, record: Any) -> list[Row]:
    """Remember a question's answers, as one string: there are millions of them."""
    texts = (text_of(a["answer"] if isinstance(a, dict) else a) for a in record["answers"])
    chosen = record.get("multiple_choice_answer")
    category = text_of(record.get("answer_type"))
    notes[record["question_id"]] = "\0".join(texts), chosen, category
    return []


class OkVqa(VqaV2):
    """As VQAv2, without `v2_`."""

    default_task: ClassVar[str] = "knowledge_vqa"


class VqaForm(VqaV2):
    """TextVQA or VizWiz as OpenFlamingo converts them: `{split}_questions_vqa_format.json`."""

    licence: ClassVar[str] = "CC BY 4.0"
    pattern: ClassVar[str] = "*_questions_vqa_format.json"

    def _photo(self, name: str, folder: str) -> ImageSource:
        file = name if "." in name else f"{name}.jpg"
        return self.picture(f"{folder}/{file}", f"train_images/{file}", file)

    def _group(self, name: str) -> str:
        return name


class FlatQuestions(Questions):
    """Files whose records each hold a question, its answers and its image's name."""

    patterns: ClassVar[tuple[str, ...]]
    default_task: ClassVar[str] = "text_vqa"

    def records(self, path: Path) -> Records:
        return self.opener.list_records(path, "data")

    @abstractmethod
    def describe(self, record: Any) -> tuple[Any, ImageSource, Any]:
        """A record's id, image and answers."""

    def file_parts(self) -> Iterator[Part]:
        seen: set[str] = set()
        for path in self.files(*self.patterns):
            split = split_in_name(path.name)
            yield file_part(path, split, self.records, partial(self._fields, seen, split))

    def _fields(self, seen: set[str], split: str, record: Any) -> Fields:
        name, image, answers = self.describe(record)
        if answers or split != "test" or self.unanswered:
            if (name := text_of(name)) in seen:
                raise LeftOut("it repeats an earlier question")
            seen.add(name)
        yield {"id": name, "image": image, "question": record["question"], "answers": answers}


class TextVqa(FlatQuestions):
    """`TextVQA_0.5.1_{split}.json`, with `train_images/` for validation too."""

    licence: ClassVar[str] = "CC BY 4.0"
    patterns: ClassVar[tuple[str, ...]] = ("TextVQA_*.json",)

    def describe(self, record: Any) -> tuple[Any, ImageSource, Any]:
        name = f"{record['image_id']}.jpg"
        image = self.picture(f"train_images/{name}", f"test_images/{name}", name)
        return record["question_id"], image, record.get("answers")


class VizWiz(FlatQuestions):
    """`{split}.json`, or `Annotations/{split}.json`, with images in `{split}/`."""

    licence: ClassVar[str] = "CC BY 4.0"
    patterns: ClassVar[tuple[str, ...]] = ("Annotations/*.json", "*.json")
    default_task: ClassVar[str] = "vqa"

    def records(self, path: Path) -> Records:
        return self.opener.list_records(path)

    def describe(self, record: Any) -> tuple[Any, ImageSource, Any]:
        name = record["image"]
        return name, self.picture(f"{name.split('_')[1]}/{name}", name), record.get("answers")


class StVqa(FlatQuestions):
    """`train_task_{1,2,3}.json`. The tasks overlap, and a question is taken once."""

    patterns: ClassVar[tuple[str, ...]] = ("*_task_*.json",)

    def describe(self, record: Any) -> tuple[Any, ImageSource, Any]:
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
        return self.opener.keyed_records(path)

    def describe(self, record: Any) -> tuple[Any, ImageSource, Any]:
        name = f"{record['imageId']}.jpg"
        answers = [record["answer"]] if "answer" in record else None
        return record["id"], self.picture(f"images/{name}", name), answers

    def _fields(self, seen: set[str], split: str, record: Any) -> Fields:
        name, fields = record
        return super()._fields(seen, split, fields | {"id": name})


class WebSrc(Questions):
    """`{domain}/{site}/dataset.csv`, with screenshots in `processed_data/`."""

    default_task: ClassVar[str] = "text_vqa"

    def file_parts(self) -> Iterator[Part]:
        lists = (folder / "dataset_split.json" for folder in (self.folder, self.folder / "data"))
        sites: Any = next((self.opener.json(path) for path in lists if path.exists()), {})
        for path in self.files("*/*/dataset.csv", "data/*/*/dataset.csv"):
            fields = partial(self._fields, sites, path.parent)
            yield Part(
                "/".join(path.parts[-3:-1]), None, partial(_site_rows, self.opener, path), fields
            )

    def _fields(self, sites: Any, folder: Path, row: Any) -> Fields:
        if row.problem:
            raise UserError(row.problem)
        if "answer" not in row.cells and not self.unanswered:
            raise LeftOut(_UNANSWERED)
        name = row.cells["id"]
        held_out = (split for split in ("dev", "test") if name[:4] in sites.get(split, ()))
        yield {
            "id": name,
            "image": ImageSource.at(folder, f"processed_data/{name[2:9]}.png"),
            "question": row.cells["question"],
            "answer": row.cells.get("answer"),
            "split": next(held_out, "train"),
        }


def _site_rows(opener: Opener, path: Path) -> Records:
    table = opener.table(path, {"id", "question"}.issubset, "the columns id and question")
    return ((row.where, row) for row in table)
