import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmicl.episodes import selection
from mmicl.episodes.fewshot import Classes, Draw, draw_episode
from mmicl.episodes.selection import (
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


@pytest.mark.parametrize(
    ("balanced", "size", "expected", "after"),
    [
        (False, 200, [[199, 197, 198], [199, 197, 198], [98, 81, 147]], 253867),
        (True, 200, [[198, 197, 199], [197, 198, 199], [102, 68, 81]], 827979),
        (False, 197, [[], [], [98, 81, 147]], 253867),
        (True, 197, [[], [], [150, 184, 173]], 145182),
    ],
)
def test_a_seed_keeps_its_draws_where_one_group_fills_the_pool(balanced, size, expected, after):
    """Stored data sets depend on these, and on the generator's state after them."""
    pool, guard, rng = np.arange(size), guard_of([0] * 197 + [1, 2, 3]), random.Random(0)
    labels = np.arange(200) % 2
    selector = BalancedSelector(pool, guard, labels) if balanced else RandomSelector(pool, guard)
    assert (selector.choose([0, 1, 199], [3] * 3, rng), rng.randrange(10**6)) == (expected, after)


@pytest.mark.parametrize("kind", [dict, Classes])
def test_a_seed_keeps_its_classes(kind):
    members = kind({f"c{n}": [2 * n, 2 * n + 1] for n in range(100)})
    found = draw_episode(members, 80, "c40", (4, 1), random.Random(0))
    assert found == Draw(["c54", "c98", "c50", "c40"], [81, 197, 100, 109])


@pytest.mark.parametrize("balanced", [False, True])
def test_a_query_does_not_look_at_each_member_of_its_group(monkeypatch, balanced):
    looks, keys_of = [], Guard.keys_of
    monkeypatch.setattr(Guard, "keys_of", lambda self, n: looks.append(n) or keys_of(self, n))
    pool, guard = np.arange(2000), guard_of([0] * 2000)
    selector = BalancedSelector(pool, guard, pool % 2) if balanced else RandomSelector(pool, guard)
    assert selector.choose(range(50), [2] * 50, random.Random(0)) == [[]] * 50
    assert len(looks) < 2000 + 50 * 100
