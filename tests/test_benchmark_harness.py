"""The benchmark harness's decisions, on synthetic timings."""

import subprocess

import numpy as np
import pytest

from benchmarks.base_build import GateError, select_base_commit
from benchmarks.decision import MAX_REPEAT_COUNT, Measurement, Status, classify_case, run_gate
from benchmarks.results import Result, select_chart_rows
from benchmarks.timing import ROUND_COUNT, Baseline, Sample

NEW_CASE = Measurement([1.0], base_error="ImportError")


def create_measurement(ratio):
    return Measurement([ratio] * 3, [1.0] * 3)


def test_ratio_ignores_drift_and_outliers():
    base_seconds = np.array([1.0, 2, 4, 8, 16])
    head_seconds = 1.25 * base_seconds * [9, 1, 1, 0.1, 1]
    assert Measurement(head_seconds, base_seconds).ratio == 1.25


@pytest.mark.parametrize(
    ("ratios", "threshold", "expected"),
    [
        ([0.5], 0.2, Status.PASSED),
        ([1.09], 0.2, Status.PASSED),
        ([1.09], 0.05, Status.SUSPECT),
        ([1.11], 0.2, Status.SUSPECT),
        ([3, 1], 0.2, Status.SUSPECT),
        ([3, 1.19, 1.19], 0.2, Status.PASSED),
        ([3, 1.3, 1.3, 1.3], 0.2, Status.SUSPECT),
        ([1.11, 1.21, 1.21, 1.21, 1.21], 0.2, Status.SLOWER),
        ([1.3, 1, 1.3, 1.3, 1.3, 1.3, 1.3], 0.2, Status.SLOWER),
        ([1.3, *[1.3, 1] * (MAX_REPEAT_COUNT // 2)], 0.2, Status.PASSED),
        ([1.3, 1.3, 1.3, *[1.3, 1] * (MAX_REPEAT_COUNT // 2 - 1)], 0.2, Status.SLOWER),
    ],
)
def test_classify_case_by_ratios(ratios, threshold, expected):
    assert classify_case([create_measurement(ratio) for ratio in ratios], threshold) is expected


@pytest.mark.parametrize(
    ("measurements", "expected"),
    [
        ([NEW_CASE], Status.NEW),
        ([Measurement(head_error="ValueError")], Status.ERROR),
        ([Measurement(head_error="ValueError", base_error="ValueError")], Status.ERROR),
        ([create_measurement(2), NEW_CASE], Status.ERROR),
    ],
)
def test_classify_case_with_exceptions(measurements, expected):
    assert classify_case(measurements, 0.2) is expected


def test_gate_repeats_only_suspects():
    cases = {"same": create_measurement(1), "slow": create_measurement(1.3), "added": NEW_CASE}
    requests = []

    def measure_cases(names):
        requests.append(names)
        return [(name, cases[name]) for name in names or cases]

    statuses = run_gate(measure_cases, 0.2)
    assert statuses == {"same": Status.PASSED, "slow": Status.SLOWER, "added": Status.NEW}
    assert requests == [None, *[["slow"]] * 4]


@pytest.mark.parametrize(
    ("cases", "message"), [([], "No case matches"), ([("added", NEW_CASE)], "base cannot run any")]
)
def test_gate_without_comparable_cases_raises(cases, message):
    with pytest.raises(GateError, match=message):
        run_gate(lambda names: cases, 0.2)


def test_gate_under_noise_fails_only_the_slow_cases():
    """Each process has a 3% bias, and a fifth of the samples take up to twice as long."""
    rng = np.random.default_rng(0)
    ratios = {f"same {i}": 1.0 for i in range(500)} | {f"slow {i}": 1.3 for i in range(20)}

    def draw_seconds(mean, count):
        interference = np.where(rng.random(count) < 0.2, rng.uniform(1, 2, count), 1)
        return mean * rng.normal(1, 0.03) * interference

    def measure_cases(names):
        count = 11 if names else 5
        for name in names or ratios:
            yield name, Measurement(draw_seconds(ratios[name], count), draw_seconds(1, count))

    statuses = run_gate(measure_cases, 0.2)
    slower = {name for name, status in statuses.items() if status is Status.SLOWER}
    assert slower == {name for name, ratio in ratios.items() if ratio > 1}


def test_slow_baseline_has_a_warm_up_and_three_timed_calls():
    durations = [1.0, 30, 20, 25, 2, 2]
    baseline = Baseline(lambda _: Sample(None, durations[0], durations.pop(0), 1))
    for _ in range(ROUND_COUNT):
        baseline.measure()
    assert (baseline.min_seconds, durations) == (20, [2, 2])


def test_chart_includes_losses_without_targets():
    def create_result(title, peer_seconds, targets):
        return Result(title, 1, {"R": peer_seconds}, ["R"], ["R"], {"R": "QR"}, targets, {})

    results = [create_result("a", 3, {"peers": 2}), create_result("b", 3, {})]
    results.append(create_result("c", 0.5, {}))
    assert select_chart_rows(results) == [("a", "R †‡", 3), ("c", "R †‡", 0.5)]


def test_select_base_commit(tmp_path):
    def run_git(*arguments):
        settings = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *settings, *arguments], cwd=tmp_path, text=True)

    def create_commit(message):
        run_git("commit", "--quiet", "--allow-empty", "--no-gpg-sign", "-m", message)
        return run_git("rev-parse", "HEAD").strip()

    run_git("init", "--quiet", "--initial-branch=main")
    root = create_commit("root")
    assert select_base_commit(tmp_path, None) == root

    parent, tip = create_commit("parent"), create_commit("tip")
    assert select_base_commit(tmp_path, None) == parent
    run_git("update-ref", "refs/remotes/origin/main", tip)
    assert select_base_commit(tmp_path, None) == parent

    (tmp_path / "meson.build").touch()
    assert select_base_commit(tmp_path, None) == tip
    (tmp_path / "meson.build").unlink()

    run_git("switch", "--quiet", "--create", "feature", root)
    create_commit("first")
    create_commit("second")
    assert select_base_commit(tmp_path, None) == root
    assert select_base_commit(tmp_path, "main~") == parent
    with pytest.raises(GateError, match="'absent' is not a commit"):
        select_base_commit(tmp_path, "absent")
