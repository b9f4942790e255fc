import json

import numpy as np
import pytest

from mmicl.errors import UserError
from mmicl_eval.pid import contributions, decompose

PARTS = ("redundancy", "unique1", "unique2", "synergy")


def parts(found):
    return [found[name] for name in PARTS]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda a, b: a & b, [0.311278, 0, 0, 0.5]),
        (lambda a, b: a ^ b, [0, 0, 0, 1]),
        (lambda a, b: a, [0, 1, 0, 0]),
        (lambda a, b: 2 * a + b, [0, 1, 1, 0]),
        (lambda a, b: 0, [0, 0, 0, 0]),
    ],
)
def test_gates(rule, expected):
    table = np.zeros((2, 2, 4))
    for a, b in np.ndindex(2, 2):
        table[a, b, rule(a, b)] = 1
    assert parts(decompose(table)) == pytest.approx(expected, abs=1e-4)


def test_golden_cases(samples):
    for case in json.loads((samples.parent / "reference/pid-golden.json").read_text())["cases"]:
        expected = [case[key] for key in ("R", "U1", "U2", "S")]
        assert parts(decompose(case["counts"])) == pytest.approx(expected, abs=1e-4), case["name"]


@pytest.mark.parametrize("seed", range(12))
def test_the_certificate_holds_against_cvxpy(seed):
    rng = np.random.default_rng(seed)
    table = rng.poisson([5, 1, 0.2][seed % 3], rng.integers(3, 8, 3))
    ours, oracle = decompose(table), decompose(table, solver="cvxpy")
    assert ours.error <= 5e-5
    assert parts(ours) == pytest.approx(parts(oracle), abs=ours.error + 1e-6)


@pytest.mark.parametrize(
    "table", [np.ones((2, 2)), np.zeros((2, 2, 2)), np.full((2, 2, 2), np.nan)]
)
def test_bad_tables(table):
    with pytest.raises(UserError):
        decompose(table)


@pytest.mark.parametrize("dimensions", [1, 8])
def test_shares_follow_the_weights_and_never_pick_a_side_of_a_symmetric_rule(dimensions):
    x1, x2, other = np.random.default_rng(0).normal(size=(3, 8000, dimensions))
    weighted = [contributions(x1, x2, y) for y in (x1 + 10 * x2, x1 + 100 * x2, x2)]
    assert [found.verdict for found in weighted] == ["x2"] * 3
    assert np.diff([found.share2 for found in weighted]).min() > -0.01
    for y in (x1 + x2, x1 * x2):
        assert contributions(x1, x2, y).verdict in ("balanced", "undetermined")
    assert contributions(x1, x2, other)["verdict"] == "undetermined"


def test_validate_agrees_with_theory(cli, tmp_path):
    rules = json.loads(cli("audit", "pid", "--validate", "--out", tmp_path, "--json").out)["rules"]
    assert len(rules) == 8 and all(rule["agrees"] for rule in rules.values())
    assert rules["AND"]["verdict"] == "undetermined"
    assert parts(rules["XOR"]["parts"]) == pytest.approx([0, 0, 0, 1], abs=0.01)
