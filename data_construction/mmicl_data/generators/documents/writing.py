"""The folder of documents: for each split, its images and a table of episodes on them."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from mmicl.io.config import Section, as_list
from mmicl.io.files import derive_seed, to_json_lines, write_bytes
from mmicl.io.images.decoding import is_whole
from mmicl.io.progress import track
from mmicl.outputs.owning import OutputFolder
from mmicl.shards.format import SPLITS
from mmicl_data.generators.documents.contents import Document, compose
from mmicl_data.generators.documents.issuers import invent_issuer, namesake_of
from mmicl_data.generators.documents.printing import scan
from mmicl_data.generators.documents.requests import draw_request
from mmicl_data.generators.wording import Record

OWN, NAMESAKE, OTHER = RELATIONS = "own issuer", "namesake", "other issuers"
"""Whose document the last demonstration is. They are the rows' categories."""
_DOCUMENTS_OF_AN_ISSUER = (2, 1, 1, 3, 1, 2)
_NAMESAKE_EVERY = 4
_Shots = list[Annotated[int, Field(ge=1, le=8)]]


class DocumentsConfig(Section):
    train: int = Field(9000, ge=10, le=1_000_000)
    """Training episodes."""
    images: int = Field(600, ge=12, le=100_000)
    """The documents that those show. Each recurs with other fields and keys, since encoding it
    costs more than training on it."""
    held_out: int = Field(90, ge=3, le=100_000)
    """Episodes of validation, and of the test. Their issuers and keys are not training's."""
    held_out_images: int = Field(45, ge=12, le=100_000)
    """The documents that each of those two shows."""
    shots: Annotated[_Shots, BeforeValidator(as_list), Field(min_length=1)] = [2]
    """Demonstrations, from 1 to 8. One value is drawn for each episode."""
    seed: int = 0
    """The same seed generates the same files."""


def write_documents(config: DocumentsConfig, out: Path) -> None:
    """Write the tables and their images. The same command finishes an interrupted folder."""
    tables, documents = plan_documents(config)
    folder = OutputFolder(out)
    with folder.claim("folder of documents", config.model_dump(exclude_defaults=True)):
        for name, document in track(documents.items(), "Printing", len(documents)):
            if not is_whole(out / name):
                write_bytes(out / name, scan(document), durable=False)
        for name, rows in tables.items():
            folder.publish(name, to_json_lines(rows))


def plan_documents(config: DocumentsConfig) -> tuple[dict[str, list[Record]], dict[str, Document]]:
    """The rows of each table, and what each image shows, by their paths in the folder."""
    splits = {split: _Split(config, split) for split in SPLITS}
    tables = {f"{name}.jsonl": list(split.rows()) for name, split in splits.items()}
    return tables, {path: d for split in splits.values() for path, d in split.documents.items()}


def _invent_documents(count: int, rng: random.Random) -> list[Document]:
    """More of them start with the same ones."""
    documents: list[Document] = []
    for number in range(count):
        is_namesake = number % _NAMESAKE_EVERY == 1
        issuer = namesake_of(documents[-1].issuer, rng) if is_namesake else invent_issuer(rng)
        issued = _DOCUMENTS_OF_AN_ISSUER[number % len(_DOCUMENTS_OF_AN_ISSUER)]
        documents += [compose(issuer, rng) for _ in range(issued)]
        if len(documents) >= count:
            break
    return documents[:count]


def _relation(query: Document, shown: Document) -> str:
    if shown.issuer == query.issuer:
        return OWN
    return NAMESAKE if shown.issuer.style == query.issuer.style else OTHER


class _Split:
    def __init__(self, config: DocumentsConfig, split: str) -> None:
        self._config, self._split = config, split
        self._rng = random.Random(derive_seed(config.seed, "episodes", split))
        count = config.images if split == "train" else config.held_out_images
        invented = _invent_documents(count, random.Random(derive_seed(config.seed, split)))
        self.documents = {f"{split}/{n:05}.jpg": each for n, each in enumerate(invented)}
        self._paths = list(self.documents)
        self._lookalikes: dict[int, list[str]] = {}
        for path, document in self.documents.items():
            self._lookalikes.setdefault(document.issuer.style, []).append(path)
        self._queries = {
            relation: [path for path in self._paths if self._related(path, relation)]
            for relation in (OWN, NAMESAKE)
        } | {OTHER: self._paths}

    def rows(self) -> Iterator[Record]:
        if self._split != "train":
            for number in range(self._config.held_out):
                yield from self._held_out_rows(number, RELATIONS[number % len(RELATIONS)])
            return
        count = 0
        while count < self._config.train:
            relation = self._rng.choices(RELATIONS, (9, 3, 8))[0]
            rows = self._training_rows(count, self._draw_images(relation))
            count += len(rows)
            yield from rows

    def _related(self, query: str, relation: str) -> list[str]:
        document = self.documents[query]
        alike = (path for path in self._lookalikes[document.issuer.style] if path != query)
        return [path for path in alike if _relation(document, self.documents[path]) == relation]

    def _draw_images(self, relation: str) -> list[str]:
        """An episode's, in order. Related ones are next to the query, as retrieval puts them."""
        rng = self._rng
        query, shots = rng.choice(self._queries[relation]), rng.choice(self._config.shots)
        related = self._related(query, relation)
        near = rng.sample(related, min(len(related), rng.randint(1, shots)))
        alike = self._lookalikes[self.documents[query].issuer.style]
        drawn = rng.sample(self._paths, min(len(self._paths), shots + len(alike)))
        far = [path for path in drawn if path not in alike][: shots - len(near)]
        return [*far, *near, query]

    def _training_rows(self, first: int, paths: Sequence[str]) -> list[Record]:
        """Every training row may be drawn as a query, so they are each other's demonstrations."""
        documents = [self.documents[path] for path in paths]
        request = draw_request(documents, self._split, self._rng)
        ids = [f"train-{first + place}" for place in range(len(paths))]
        return [
            {
                "id": own,
                "image": path,
                "answer": request.form(request.answer(document)),
                "demonstrations": [other for other in ids if other != own],
            }
            for own, path, document in zip(ids, paths, documents, strict=True)
        ]

    def _held_out_rows(self, number: int, relation: str) -> list[Record]:
        """Answers are objects, to be scored by field. No evaluation asks the rows of `train`."""
        paths = self._draw_images(relation)
        request = draw_request([self.documents[path] for path in paths], self._split, self._rng)
        *shown, query = (
            {
                "id": f"{self._split}-{number}-{place}",
                "image": path,
                "answer": request.answer(self.documents[path]),
                "category": relation,
                "split": "train",
                "demonstrations": [],
            }
            for place, path in enumerate(paths)
        )
        return [*shown, query | {"split": self._split, "demonstrations": [r["id"] for r in shown]}]
