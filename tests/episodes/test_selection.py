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
    MeanVectors,
    NearestNeighbours,
    RandomSelector,
    SimilarSelector,
    WhitenedVectors,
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


def test_retrieval_shows_each_image_once_while_there_are_others():
    pool, images = np.arange(7), [0, 1, 1, 1, 2, 2, 3]
    shown = {row: [number] for row, number in enumerate(images)}
    vectors = on_circle([0, 10, 11, 12, 20, 21, 30])
    selector = SimilarSelector(pool, guard_of(images), vectors, shown=shown)
    assert selector.choose([0, 0], [3, 4], random.Random()) == [[6, 4, 1], [2, 6, 4, 1]]


def test_the_few_rows_outside_a_group_are_all_drawn_equally():
    selector = RandomSelector(np.arange(5000), guard_of([0] * 4995 + [1, 2, 3, 4, 5]))
    drawn = Counter(row for (row,) in selector.choose(range(1000), [1] * 1000, random.Random(0)))
    assert sorted(drawn) == [4995, 4996, 4997, 4998, 4999] and min(drawn.values()) > 150


@pytest.mark.parametrize("kind", [dict, Classes])
def test_a_seed_keeps_its_classes(kind):
    members = kind({f"c{n}": [2 * n, 2 * n + 1] for n in range(100)})
    draw = draw_episode(members, 80, "c40", (4, 1), random.Random(0))
    assert draw == Draw(["c54", "c98", "c50", "c40"], [81, 197, 100, 109])


@pytest.mark.parametrize("labels", [None, 2, 2000], ids=["random", "two labels", "distinct labels"])
@pytest.mark.parametrize("outside", [0, 3])
def test_a_query_does_not_look_at_each_member_of_its_group(monkeypatch, labels, outside):
    looks, keys_of = [], Guard.keys_of
    monkeypatch.setattr(Guard, "keys_of", lambda self, n: looks.append(n) or keys_of(self, n))
    pool, guard = np.arange(2000), guard_of([0] * (2000 - outside) + [1] * outside)
    selector = (
        BalancedSelector(pool, guard, pool % labels) if labels else RandomSelector(pool, guard)
    )
    chosen = selector.choose(range(50), [4] * 50, random.Random(0))
    assert [sorted(shown) for shown in chosen] == [list(range(2000 - outside, 2000))] * 50
    assert len(looks) < 2 * 2000 + 50 * 200


def test_whitening_finds_the_same_shop_under_a_strong_common_variation():
    rng = np.random.default_rng(0)
    shops = np.tile(rng.normal(size=(10, 64)), (4, 1))
    lighting = 3 * rng.normal(size=(40, 2)) @ rng.normal(size=(2, 64))
    plain = MeanVectors(20 + shops + lighting, {n: [n] for n in range(40)})
    pool, queries = np.arange(30), np.arange(30, 40)

    def same_shop(vectors):
        return ((vectors[queries] @ vectors[pool].T).argmax(1) % 10 == queries % 10).sum()

    assert same_shop(plain) <= 3 and same_shop(WhitenedVectors(plain, pool)) >= 7
