"""Benchmarks whose answers are generated: visual questions, captions and video questions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from mmicl.io.files import to_json
from mmicl.layouts import Layout, find_layout
from mmicl.layouts.base import Rows
from mmicl.layouts.hub.hub_form import is_hub_form
from mmicl.layouts.published import coco
from mmicl.layouts.published.captions import Karpathy
from mmicl.layouts.published.questions import VqaForm
from mmicl.layouts.rows import Row
from mmicl.layouts.splits import Split
from mmicl_eval.benchmarks.official import Sizes
from mmicl_eval.benchmarks.published import Published
from mmicl_eval.benchmarks.submissions import plain_id
from mmicl_eval.metrics import scores
from mmicl_eval.metrics.questions import Item


class VqaV2(Published):
    """VQAv2."""

    kind: ClassVar[str] = "vqav2"
    needs: ClassVar[str] = "the questions and annotations files, and COCO 2014"
    origin: ClassVar[str] = "visualqa.org"
    hub: ClassVar[str] = "lmms-lab-encoder/VQAv2"
    official_parts: ClassVar[tuple[str, ...]] = ("test", ".*_test2015_questions")
    published_sizes: ClassVar[Sizes] = {
        "validation": {214_354: "val"},
        "test": {447_793: "test", 107_394: "test-dev"},
    }
    rule: ClassVar[str] = "VQA soft accuracy, with both sides always normalised"
    fields: ClassVar[tuple[str, str]] = ("question_id", "answer")
    """Of the official results file."""

    def reader(self, path: str, split: Split) -> Layout:
        if VqaForm.pattern[1:] in path or any(Path(path).glob(f"{VqaForm.pattern}*")):
            return self.read_as(VqaForm, path, split)
        return super().reader(path, split)

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.soft_accuracy(items)

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        pairs = zip((plain_id(item[0].id) for item in items), self.answers_of(items), strict=True)
        return {"results.json": to_json([dict(zip(self.fields, p, strict=True)) for p in pairs])}


class OkVqa(VqaV2):
    """OK-VQA."""

    kind: ClassVar[str] = "okvqa"
    origin: ClassVar[str] = "okvqa.allenai.org"
    hub: ClassVar[str] = "lmms-lab-encoder/OK-VQA"
    published_sizes: ClassVar[Sizes] = {"validation": {5046: "val2014"}}


class TextVqa(VqaV2):
    """TextVQA."""

    kind: ClassVar[str] = "textvqa"
    needs: ClassVar[str] = "TextVQA_0.5.1_val.json and train_images/"
    origin: ClassVar[str] = "textvqa.org"
    hub: ClassVar[str] = "lmms-lab-encoder/textvqa"
    published_sizes: ClassVar[Sizes] = {"validation": {5000: "val"}, "test": {5734: "test"}}


class VizWiz(VqaV2):
    """VizWiz."""

    kind: ClassVar[str] = "vizwiz"
    needs: ClassVar[str] = "val.json and val/"
    origin: ClassVar[str] = "vizwiz.org"
    hub: ClassVar[str] = "lmms-lab-encoder/VizWiz-VQA"
    published_sizes: ClassVar[Sizes] = {"validation": {4319: "val"}, "test": {8000: "test"}}
    fields: ClassVar[tuple[str, str]] = ("image", "answer")
    template: str | None = '{question} Answer in a word or phrase, or "unanswerable". Answer:'


class Coco(VqaV2):
    """COCO captions."""

    kind: ClassVar[str] = "coco"
    needs: ClassVar[str] = "annotations/captions_val*.json or dataset_coco.json, and the images"
    origin: ClassVar[str] = "cocodataset.org"
    hub: ClassVar[str] = "lmms-lab-encoder/COCO-Caption"
    official_parts: ClassVar[tuple[str, ...]] = ("captions_(val|train)2017",)
    published_sizes: ClassVar[Sizes] = {
        "test": {5000: "Karpathy's test", 40_775: "test2014"},
        "validation": {40_504: "val2014", 5000: "val2017 or Karpathy's val"},
    }
    rule: ClassVar[str] = "CIDEr-D, with weights from the evaluated references"
    fields: ClassVar[tuple[str, str]] = ("image_id", "caption")
    splits: ClassVar[tuple[Split, ...]] = ("test", "validation", "train")

    def usual_splits(self) -> tuple[Split, ...]:
        """COCO's own test captions are hidden, and the hub form has no other test split."""
        hidden = self.kind == "coco" and is_hub_form(self.data)
        return ("validation", "test", "train") if hidden else self.splits

    def reader(self, path: str, split: Split) -> Layout:
        karpathy = "dataset_coco" in Path(path).name or any(Path(path).glob("dataset_coco.json"))
        layout = Karpathy if karpathy else find_layout(self.kind)
        return self.read_as(layout, path, split, one_row_per="picture")

    def rows(self, path: str, split: Split) -> Rows:
        for row in super().rows(path, split):
            number = coco.coco_id(row.id) if isinstance(row, Row) else None
            yield replace(row, id=str(number)) if isinstance(row, Row) and number else row

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.cider(items)


class Flickr30k(Coco):
    """Flickr30K captions."""

    kind: ClassVar[str] = "flickr30k"
    needs: ClassVar[str] = "dataset_flickr30k.json and flickr30k-images/"
    origin: ClassVar[str] = "shannon.cs.illinois.edu/DenotationGraph"
    hub: ClassVar[str] = "lmms-lab-encoder/flickr30k"
    published_sizes: ClassVar[Sizes] = {
        "test": {1000: "Karpathy's test"},
        "validation": {1014: "Karpathy's val"},
    }

    def size_advice(self) -> str:
        advice = "layout.karpathy=dataset_flickr30k.json divides the hub form so."
        return advice if is_hub_form(self.data) else ""


class WebSrc(Published):
    """WebSRC."""

    kind: ClassVar[str] = "websrc"
    needs: ClassVar[str] = "{domain}/{site}/dataset.csv with processed_data/"
    origin: ClassVar[str] = "x-lance.github.io/WebSRC"
    hub: ClassVar[str] = "rootsautomation/websrc"
    published_sizes: ClassVar[Sizes] = {"validation": {52_826: "dev"}, "test": {40_357: "test"}}
    rule: ClassVar[str] = "exact match and token F1, after SQuAD's normalising"

    def score(self, items: Sequence[Item]) -> scores.Scores:
        return scores.exact_match(items)

    def submission(self, items: Sequence[Item]) -> dict[str, bytes]:
        return {"answers.json": to_json({item[0].id: item[0].answer or "" for item in items})}


class VideoQa(Published):
    """MSRVTT-QA and MSVD-QA."""

    kind: ClassVar[str] = "msrvtt_qa"
    needs: ClassVar[str] = "test_qa.json and the clips; for MSVD, youtube_mapping.txt too"
    origin: ClassVar[str] = "github.com/xudejing/video-question-answering"
    published_sizes: ClassVar[Sizes] = {"test": {72_821: "MSRVTT-QA test", 13_157: "MSVD-QA test"}}
    splits: ClassVar[tuple[Split, ...]] = ("test", "validation", "train")
