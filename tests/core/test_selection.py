import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmicl import selection
from mmicl.selection import (
    BalancedSelector,
    Guard,
    NearestNeighbours,
    RandomSelector,
    SimilarSelector,
)


def guard_of(keys):
    return Guard(np.arange(len(keys) + 1), np.array(keys))


def on_circle(degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=1)


@pytest.mark.parametrize("method", ["random", "balanced", "rices", "mmices"])
@given(keys=st.lists(st.integers(0, 6), min_size=1, max_size=60), shots=st.integers(0, 8))
def test_no_method_leaks_or_repeats(method, keys, shots):
    pool, guard = np.arange(len(keys)), guard_of(keys)
    vectors = on_circle(np.array(keys) * 20)
    selector = {
        "random": lambda: RandomSelector(pool, guard),
        "balanced": lambda: BalancedSelector(pool, guard, pool % 3),
        "rices": lambda: SimilarSelector(pool, guard, vectors),
        "mmices": lambda: SimilarSelector(pool, guard, vectors, vectors[::-1], 5),
    }[method]()
    chosen = selector.choose(pool.tolist(), [shots] * len(keys), random.Random(0))
    for query, shown in enumerate(chosen):
        allowed = {row for row, key in enumerate(keys) if key != keys[query]}
        assert set(shown) <= allowed
        assert len(shown) == len(set(shown)) == min(shots, len(allowed))


def test_balanced_spreads_over_rare_labels():
    labels = np.array([0] * 50 + [1] * 3 + [2] * 3)
    selector = BalancedSelector(np.arange(56), guard_of(range(56)), labels)
    (shown,) = selector.choose([0], [6], random.Random(0))
    assert Counter(labels[shown].tolist()) == {0: 2, 1: 2, 2: 2}


def test_the_most_similar_comes_last_and_text_reranks_the_shortlist():
    pool, guard = np.arange(5), guard_of(range(5))
    images, texts = on_circle([0, 30, 10, 20, 90]), on_circle([0, 5, 60, 20, 0])
    assert SimilarSelector(pool, guard, images).choose([0], [2], random.Random()) == [[3, 2]]
    mmices = SimilarSelector(pool, guard, images, texts, shortlist=3)
    assert mmices.choose([0], [2], random.Random()) == [[3, 1]]


def test_faiss_finds_what_numpy_finds(monkeypatch):
    vectors = np.random.default_rng(0).normal(size=(500, 16))
    plain = NearestNeighbours(vectors).search(vectors[:20], 7)
    monkeypatch.setattr(selection, "FAISS_FROM", 100)
    assert (NearestNeighbours(vectors).search(vectors[:20], 7) == plain).all()
