"""The embeddings of a source's rows, for choosing demonstrations by similarity."""

import numpy as np

from mmicl.episodes.selection import Guard, MeanVectors, SelectionConfig, SimilarSelector
from mmicl.io.images import load_image
from mmicl.layouts.images import PictureReader
from mmicl.models.embedding import Embedder
from mmicl_data.catalog import Catalog
from mmicl_data.images import Findings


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
        texts = MeanVectors(Embedder(config.text_encoder).texts(list(questions)), asked)
    return SimilarSelector(pool, guard, MeanVectors(vectors, items), texts, config.shortlist)
