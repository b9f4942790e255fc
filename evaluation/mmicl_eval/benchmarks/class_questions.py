"""Ordinary questions on class folders, to measure what a tuned model has kept."""

from typing import ClassVar

from mmicl.layouts import Layout
from mmicl.layouts.folders.class_questions import ClassQuestions as Reader
from mmicl.layouts.splits import ClassSplit, Split
from mmicl_eval.benchmarks.published import YES_NO, Published


class ClassQuestions(Published):
    """Choices and statements about the images of held-out classes, by their names."""

    kind: ClassVar[str] = "class_questions"
    needs: ClassVar[str] = "one folder of images for each class, named in words"
    splits: ClassVar[tuple[Split, ...]] = ("test", "validation", "train")
    candidates: ClassVar[tuple[str, ...]] = YES_NO
    class_split: ClassSplit = ClassSplit()
    """Must be the build's."""

    def reader(self, path: str, split: Split) -> Layout:
        return self.read_as(Reader, path, split, class_split=self.class_split)
