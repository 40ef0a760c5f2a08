"""Timing on a noisy machine: implementations alternate, and the minimum call time counts."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

ROUND_COUNT = 5
SAMPLE_SECONDS = 0.08
MIN_CALL_COUNT = 3  # timed calls of each implementation, after its warm-up call
BUDGET_SECONDS = 2.0  # a baseline stops once it has used this much and has MIN_CALL_COUNT calls


@dataclass(frozen=True)
class Sample:
    """Consecutive calls of one function. ``output`` is that of the last."""

    output: Any
    min_seconds: float
    total_seconds: float
    call_count: int


type Sampler = Callable[[float], Sample]


def wait_until_idle() -> None:
    """Wait for this process's threads to sleep. OpenBLAS's spin for 0.1 s after each call."""
    window = 0.01
    for _ in range(50):
        before = time.process_time()
        time.sleep(window)
        if time.process_time() - before < window / 4:
            return


def sample_calls(function: Callable[[], Any], duration: float) -> Sample:
    """Call ``function`` until ``duration`` seconds have elapsed, and at least once."""
    min_seconds, call_count, sample_start = math.inf, 0, time.perf_counter()
    while True:
        start = time.perf_counter()
        output = function()
        end = time.perf_counter()
        min_seconds, call_count = min(min_seconds, end - start), call_count + 1
        if end - sample_start >= duration:
            return Sample(output, min_seconds, end - sample_start, call_count)


def sample_and_wait(function: Callable[[], Any], duration: float) -> Sample:
    """Like ``sample_calls``, and leave no spinning thread to slow the next implementation."""
    sample = sample_calls(function, duration)
    wait_until_idle()
    return sample


class Baseline:
    """An implementation to compare with. Its untimed warm-up call gives ``output``."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._total_seconds = 0.0
        self._call_count = 0
        self.min_seconds = math.inf
        self.output = sampler(0).output

    def measure(self) -> None:
        if self._call_count < MIN_CALL_COUNT or self._total_seconds < BUDGET_SECONDS:
            sample = self._sampler(SAMPLE_SECONDS)
            self._total_seconds += sample.total_seconds
            self._call_count += sample.call_count
            self.min_seconds = min(self.min_seconds, sample.min_seconds)
