"""The definition of a benchmark case, and its comparison with NumPy and the peers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.external import EXTERNAL_PACKAGES, create_external_sampler, get_external_versions
from benchmarks.results import NUMPY, Result
from benchmarks.timing import (
    ROUND_COUNT,
    SAMPLE_SECONDS,
    Baseline,
    Sampler,
    sample_and_wait,
    wait_until_idle,
)

type Check = float | Callable[[Any, Any], bool]


@dataclass(frozen=True)
class Peer:
    """Another library's implementation of a case. It is omitted if ``module`` is not installed.

    ``run`` receives the imported module. ``check`` replaces the case's check, and
    ``is_checked=False`` skips it and labels the result. ``algorithm`` describes the peer's
    algorithm where it is not fastreg's.
    """

    name: str
    module: str
    run: Callable[[ModuleType], Any]
    _: KW_ONLY
    check: Check | None = None
    is_checked: bool = True
    algorithm: str = ""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_installed(self) -> bool:
        if self.package in EXTERNAL_PACKAGES:
            return EXTERNAL_PACKAGES[self.package] in get_external_versions()
        return find_spec(self.package) is not None

    def create_sampler(self) -> Sampler:
        if self.package in EXTERNAL_PACKAGES:
            return create_external_sampler(self.module, self.run)
        return partial(sample_and_wait, partial(self.run, import_module(self.module)))


def create_refitting_peers(module: str, run: Callable[..., Any]) -> list[Peer]:
    """A scikit-learn search ``run(module, n_jobs)``, both serial and in worker processes."""
    return [
        Peer(name, module, partial(run, n_jobs=n_jobs), algorithm="refits every candidate and fold")
        for name, n_jobs in [("scikit-learn", 1), ("scikit-learn, n_jobs=-1", -1)]
    ]


@dataclass(frozen=True)
class Case:
    """Implementations of one task, each of which returns its output.

    ``references`` are related fastreg calls, timed for comparison and not checked. ``check`` is
    a predicate of fastreg's output and another, or a bound on their largest difference relative
    to fastreg's largest value. ``numpy_algorithm`` is ``Peer.algorithm`` for ``numpy``.
    ``targets`` maps an implementation's name, or "peers" for the fastest peer, to the target
    ratio of its time to fastreg's. ``work`` maps "bytes", "flops" or "rows" to the amount per call.
    """

    title: str
    _: KW_ONLY
    fastreg: Callable[[], Any]
    numpy: Callable[[], Any] | None
    numpy_algorithm: str = ""
    peers: Sequence[Peer] = ()
    references: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    check: Check = 1e-8
    targets: Mapping[str, float] = field(default_factory=dict)
    work: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = {NUMPY, "peers", *self.references, *(peer.name for peer in self.peers)}
        if unknown := self.targets.keys() - names:
            raise ValueError(f"targets names {unknown}; expected a subset of {names}.")


@dataclass(frozen=True)
class Comparison:
    """The ``compare_timings`` fixture. A test calls it once, with the arguments of ``Case``."""

    is_quick: bool
    run_case: Callable[[Case], None]

    def select_size[Size](self, full: Size, *, quick: Size) -> Size:
        return quick if self.is_quick else full

    def __call__(self, title: str, **arguments: Any) -> None:
        self.run_case(Case(title, **arguments))


def check_agreement(name: str, ours: Any, theirs: Any, check: Check) -> None:
    if callable(check):
        assert check(ours, theirs), f"{name} and fastreg disagree"
        return
    ours, theirs = (np.asarray(output, dtype=float).ravel() for output in (ours, theirs))
    assert ours.size == theirs.size, f"{name} returns {theirs.size} values, fastreg {ours.size}"
    difference = np.abs(ours - theirs).max() / np.abs(ours).max()
    assert difference <= check, f"{name} and fastreg differ by {difference:.1e}; limit {check:g}"


def measure_case(case: Case, benchmark: BenchmarkFixture, name_filter: str) -> Result:
    """Time fastreg, NumPy, and the peers and references whose names contain ``name_filter``."""
    peers = [peer for peer in case.peers if name_filter in peer.name and peer.is_installed]
    functions = {NUMPY: case.numpy} if case.numpy else {}
    functions |= {name: call for name, call in case.references.items() if name_filter in name}
    checks = {NUMPY: case.check} if case.numpy else {}
    checks |= {peer.name: peer.check or case.check for peer in peers if peer.is_checked}

    samplers = {name: partial(sample_and_wait, call) for name, call in functions.items()}
    samplers |= {peer.name: peer.create_sampler() for peer in peers}
    wait_until_idle()
    baselines = {name: Baseline(sampler) for name, sampler in samplers.items()}
    warm_up = sample_and_wait(case.fastreg, SAMPLE_SECONDS)
    for name, check in checks.items():
        check_agreement(name, warm_up.output, baselines[name].output, check)

    calls_per_round = math.ceil(SAMPLE_SECONDS / warm_up.min_seconds)
    call_indices = iter(range(ROUND_COUNT * calls_per_round))

    def measure_baselines() -> None:
        if next(call_indices) % calls_per_round == 0:
            wait_until_idle()
            for baseline in baselines.values():
                baseline.measure()

    call_count = ROUND_COUNT * calls_per_round
    benchmark.pedantic(case.fastreg, setup=measure_baselines, rounds=call_count)

    algorithms = {NUMPY: case.numpy_algorithm} | {peer.name: peer.algorithm for peer in peers}
    return Result(
        title=case.title,
        seconds=benchmark.stats["min"],
        baselines={name: baseline.min_seconds for name, baseline in baselines.items()},
        peers=[peer.name for peer in peers],
        unchecked=[peer.name for peer in peers if not peer.is_checked],
        algorithms={name: algorithm for name, algorithm in algorithms.items() if algorithm},
        targets=dict(case.targets),
        work={unit: float(amount) for unit, amount in case.work.items()},
    )
