import json
from dataclasses import replace

import numpy as np
import pytest

from mmicl.io.errors import UserError
from mmicl_eval.pid import contributions, decompose, shares, validation
from mmicl_eval.pid.resampling import Groups
from mmicl_eval.pid.unique import unique_information

PARTS = ("redundancy", "unique1", "unique2", "synergy")


def parts(decomposition):
    return [decomposition[name] for name in PARTS]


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


def test_a_table_on_which_momentum_diverges():
    digits = (
        "000000000002000000000000000000000000000000031031051007010000010036061014"
        "00000200200400200f000001007001035625000000000511042100001022000003000023"
        "0000000010741110300000320030410000b9000000010015000319000017010107014069"
    )
    table = np.reshape([int(digit, 16) for digit in digits], (6, 6, 6))
    ours = decompose(table, tolerance=5e-4)
    assert ours.error <= 5e-4
    assert parts(ours) == pytest.approx(parts(decompose(table, solver="cvxpy")), abs=5e-4)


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
    assert [each.verdict for each in weighted] == ["x2"] * 3
    assert np.diff([each.share2 for each in weighted]).min() > -0.01
    for y in (x1 + x2, x1 * x2):
        assert contributions(x1, x2, y).verdict in ("balanced", "undetermined")
    assert contributions(x1, x2, other)["verdict"] == "undetermined"


def test_validate_agrees_with_theory(cli, tmp_path):
    rules = json.loads(cli("audit", "pid", "--validate", "--out", tmp_path, "--json").out)["rules"]
    assert len(rules) == 8 and all(rule["agrees"] for rule in rules.values())
    assert rules["AND"]["verdict"] == "undetermined"
    assert parts(rules["XOR"]["parts"]) == pytest.approx([0, 0, 0, 1], abs=0.01)


def test_validate_fails_where_synergy_is_lost(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "GAUSSIAN", {"X2": validation.GAUSSIAN["X2"]})
    monkeypatch.setattr(validation, "GATES", {"AND": validation.GATES["AND"]})
    monkeypatch.setattr(validation, "SAMPLES", 1000)
    monkeypatch.setattr(shares, "decompose", lambda p, **k: replace(decompose(p, **k), synergy=0))
    shown = cli("audit", "pid", "--validate", "--out", tmp_path, status=1).out.splitlines()
    assert "agrees" in shown[0] and "DISAGREES with theory: synergy is 0.000 bits" in shown[1]
    assert "no: synergy" in (tmp_path / "report.html").read_text()


def test_groups_are_permuted_and_resampled_whole():
    names, rng = np.array(list("abcabdeeecff")), np.random.default_rng(0)
    moved = names[Groups(names).permuted(rng)]
    assert sorted(moved) == sorted(names) and (moved != names).any()
    assert len(set(zip(names, moved, strict=True))) == 6
    drawn = np.bincount(Groups(names).resampled(rng), minlength=12)
    assert len(set(zip(names, drawn, strict=True))) == 6


def test_probes_find_a_quiet_direction_that_clustering_misses():
    x1, x2 = np.random.default_rng(0).normal(size=(2, 250, 30))
    y, x2[:, 1:] = x2[:, 0] > 0, 10 * x2[:, 1:]
    assert contributions(x1, x2, y).verdict == "undetermined"
    unique = unique_information(x1, x2, y, Groups(range(250)))
    assert (
        unique.verdict == "x2" and unique.bits["unique1"] < 0.02 < 0.3 < unique.bits["unique2"] <= 1
    )


def test_an_answer_that_merely_repeats_with_its_image_is_not_owed_to_it():
    rng, names = np.random.default_rng(0), np.arange(240) // 8
    x1, (x2, y) = rng.normal(size=(240, 20)), rng.normal(size=(2, 30, 20))[:, names]
    for estimate in (unique_information, shares.grouped_contributions):
        assert estimate(x1, x2, y, Groups(range(240))).verdict == "x2"
        assert estimate(x1, x2, y, Groups(names)).verdict == "undetermined"
