"""The embeddings of a source's rows, for choosing demonstrations by similarity."""

from dataclasses import dataclass

import numpy as np

from mmicl.layouts.pictures import PictureReader
from mmicl.media import load_image
from mmicl.models.embedding import Embedder
from mmicl.selection import Guard, SelectionConfig, SimilarSelector
from mmicl_data.catalog import Catalog
from mmicl_data.pictures import Findings


@dataclass(frozen=True)
class _RowVectors:
    """A row's vector is the mean of its items'. A row with none is as far from all as from any."""

    vectors: np.ndarray
    items: dict[int, list[int]]

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        means = np.zeros((len(rows), self.vectors.shape[1]), dtype=np.float32)
        for position, row in enumerate(rows.tolist()):
            means[position] = self.vectors[self.items[row]].sum(axis=0, dtype=np.float32)
        means /= np.maximum(np.linalg.norm(means, axis=1, keepdims=True), 1e-12)
        return means


def similar_selector(
    config: SelectionConfig,
    catalog: Catalog,
    findings: Findings,
    members: np.ndarray,
    pool: np.ndarray,
    guard: Guard,
) -> SimilarSelector:
    """`members` are all the rows that may be queries or demonstrations."""
    positions: dict[int, int] = {}
    items = {
        row: [positions.setdefault(picture, len(positions)) for picture in catalog.pictures_of(row)]
        for row in members.tolist()
    }
    hashes, reader = [findings.hash(picture) for picture in positions], PictureReader()
    numbers = dict(zip(hashes, positions, strict=True))
    vectors = Embedder(config.image_encoder).images(
        hashes,
        lambda digest: load_image(reader.read(catalog.pictures[numbers[digest]], check=False)[0]),
    )
    texts = None
    if config.method == "mmices":
        questions: dict[str, int] = {}
        asked = {
            row: [questions.setdefault(catalog.sample(row).question, len(questions))]
            for row in items
        }
        texts = _RowVectors(Embedder(config.text_encoder).texts(list(questions)), asked)
    return SimilarSelector(pool, guard, _RowVectors(vectors, items), texts, config.shortlist)
