"""What `mmicl classify` writes: a table of labels, its page, and a hidden journal of answers."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from mmicl.classifier.batch import Answer
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import content_hash
from mmicl.io.tables import TABLE_SUFFIXES
from mmicl.outputs import migrations
from mmicl.outputs.answer_file import ADVICE, AnswerFile
from mmicl.outputs.owning import OutputFile


def page_of(table: Path) -> Path:
    return table.with_name(f"{table.name}.html")


class LabelTable(AnswerFile):
    """It belongs to one classifier, and its answers are keyed by the images' hashes."""

    FORMAT = "mmicl-classified"
    VERSION = 2
    """Version 2 gives each answer a checksum, and leaves the table's digest to its receipt."""
    ANSWERER = "classifier"
    HOLDS = "labels"

    def __init__(self, path: Path) -> None:
        if path.is_dir() or path.suffix.lower() in {*TABLE_SUFFIXES} - {".csv", ".txt"}:
            raise UserError(f"{path} cannot be a CSV file. Name one, such as labels.csv.")
        super().__init__(path)
        self._page = OutputFile(page_of(path))

    @property
    def answers(self) -> dict[str, Answer]:
        """Those that are saved."""
        answers = {}
        for digest, fields in self.saved.items():
            with suppress(TypeError):
                answers[digest] = Answer(*fields)
        return answers

    def _read_journal(self) -> None:
        super()._read_journal()
        self._head, written = migrations.labels_journal(self._head)
        if written and self.path.is_file() and content_hash(self.path.read_bytes()) in written:
            for output in (self._file, self._page):
                if output.path.is_file():
                    output.adopt()

    def check_work(self, examples: str, inputs: Sequence[Path], *, has_page: bool) -> None:
        """Refuse, before a model loads, to replace the labels of other examples or images."""
        self._work["examples"] = examples
        if has_page:
            self._page.check()
        if self._is_written() and self._head.get("examples", examples) != examples:
            raise UserError(f"{self.path} was made with other examples. {ADVICE}")
        self.check_inputs(inputs)

    def save(self, answers: Mapping[str, Answer]) -> None:
        self.add({digest: astuple(answer) for digest, answer in answers.items()})

    def write(self, table: bytes, page: bytes | None, hashes: Collection[str]) -> None:
        """`hashes` are those of its images. The labels of others that it had are kept beside it."""
        if page:
            self._page.check()
        with self.publishing(self.saved.keys() - hashes) as stream:
            stream.write(table)
        if page is None:
            self._page.withdraw()  # It would be about another table.
        else:
            self._page.publish(page)
