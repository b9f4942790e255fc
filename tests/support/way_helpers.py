"""Receipts of three shops, each of one colour, and retrieval by colour."""

import json

import numpy as np
import pytest

from fakes import Fake
from helpers import save_lines, tinted
from mmicl.episodes.formats import TURNS
from mmicl.models import retrieval

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


@pytest.fixture
def by_colour(monkeypatch):
    """Images are embedded as their mean colours. Gives the size of each call."""
    calls = []

    class Colours:
        def __init__(self, name, settings, encoding):
            pass

        def images(self, hashes, images):
            calls.append(len(hashes))
            return np.array([np.asarray(images(digest)).mean((0, 1)) for digest in hashes])

    monkeypatch.setattr(retrieval, "image_embedder", Colours)
    return calls


def receipts(path, count, first=0):
    (path.parent / path.stem).mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(first, first + count):
        shop, colour = list(COLOURS.items())[number % 3]
        name = f"{path.stem}/{shop}-{number}.png"
        tinted(colour, number).save(path.parent / name)
        rows.append({"image": name, "answer": {"shop": shop, "total": f"{number}.00"}})
    return save_lines(path, rows)


def with_way(way=None, rule=lambda prompt, candidates: '{"shop": "red", "total": "1.00"}'):
    model = Fake(rule)
    model.format, model.way = TURNS, way
    return model


def predictions(out):
    (file,) = (out / "predictions").iterdir()
    return [row for row in map(json.loads, file.read_text().splitlines()) if "truths" in row]
