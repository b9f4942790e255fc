"""Intervals hold the truth as often as they say, also where queries share their demonstrations."""

import numpy as np
import pytest

from fakes import configured
from mmicl_eval.benchmarks.scoring import summarise
from mmicl_eval.metrics import statistics
from mmicl_eval.metrics.questions import Prediction
from mmicl_eval.metrics.statistics import gain, mean_percent
from mmicl_eval.reports.views import trial_text

TRIES = 100


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 40)


def design(draws, each, crossed):
    """Each query's image and draw. Crossed, every draw is asked about the same images."""
    numbers = np.arange(draws * each)
    return numbers % each if crossed else numbers, numbers // each


def credits(rng, images, draws, luck):
    """Right half of the time in all. A draw's luck, and an image's, move that."""
    ease = luck * rng.normal(size=draws.max() + 1)[draws] + rng.normal(size=len(images))[images]
    return (ease + 0.5 * rng.normal(size=len(images)) > 0).astype(float)


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


@pytest.mark.parametrize(
    ("count", "crossed", "luck"),
    [(1, False, 1), (2, False, 1), (4, True, 1), (12, False, 1), (12, True, 0.1)],
)
def test_intervals_and_tests_count_draws_and_images(few_resamples, count, crossed, luck):
    images, draws = design(count, 40, crossed)
    groups, rng = np.array([images, draws]).T.astype(str), np.random.default_rng(count)
    means = differences = false = blind = 0
    for _ in range(TRIES):
        first, second = (credits(rng, images, draws, luck) for _ in range(2))
        means += holds(mean_percent(first, groups)[1], 50)
        differences += holds((estimate := gain(second, first, groups)).interval, 0)
        false += estimate.p < 0.05
        blind += holds(mean_percent(first, groups[:, 0 if luck == 1 else 1])[1], 50)
    assert min(means, differences) >= 90 and false <= 10, (means, differences, false)
    assert blind < 80  # Counting only the images, or only the draws, would not do.


def test_draws_that_do_not_matter_cost_little():
    values = (np.random.default_rng(0).random(1000) < 0.8).astype(float)
    groups = np.array(design(25, 40, False)).T.astype(str)
    low, high = mean_percent(values, groups)[1]
    assert 4.9 < high - low < 6.5  # 1,000 independent items give 5.0.
    assert gain(values, 0.5 * values, groups).p < 1e-6


def test_answers_of_several_fields_are_as_sure_as_their_fields():
    credits = np.random.default_rng(0).binomial(4, 0.5, 100) / 4
    low, high = mean_percent(credits, np.arange(100), np.full(100, 4.0))[1]
    assert (high - low) / 2 == pytest.approx(1.96 * 50 / 400**0.5, abs=0.8)


def test_one_draw_says_nothing_of_the_next():
    """Its interval is Wilson's for one observation."""
    predictions = [Prediction(str(n), ["a"], "a" if n % 5 else "b", draw="d") for n in range(500)]
    results = summarise(configured("table", ""), predictions)
    assert results["intervals"]["accuracy"] == pytest.approx([13.35, 99.05], abs=0.01)
    assert "one draw of demonstrations" in trial_text(results)
    single = gain(np.ones(500), np.zeros(500), np.array([[str(n), "d"] for n in range(500)]))
    assert (single.interval, single.p) == ((-100, 100), 0.5)


def test_a_difference_has_no_width_only_where_every_credit_is_the_same():
    values, images = np.arange(30) % 2.0, np.arange(30)
    assert gain(values, values, images).interval == (0, 0)
    assert gain(np.ones(30), np.zeros(30), images).interval == (90, 100)
    assert gain(values, 1 - values, images // 2).interval == (-20, 20)


def test_a_difference_is_as_wide_as_students():
    gains = np.repeat([1.0, 0, -1], [60, 110, 30])  # Mean 0.15, standard error 0.04635, t 1.972.
    estimate = gain((gains > 0).astype(float), (gains < 0).astype(float), np.arange(200))
    assert (estimate.points, *estimate.interval) == pytest.approx((15, 5.86, 24.14), abs=0.4)
