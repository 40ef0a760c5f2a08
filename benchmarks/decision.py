"""The gate's decision rule and report.

One short measurement screens every case. A suspect is then measured repeatedly, each time in a
new pair of processes, because a process's memory layout biases all of its timings.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import median

from benchmarks.base_build import GateError
from benchmarks.results import format_number, format_seconds

# A sequential sign test on the repeats: the count over the limit minus the count within it.
FAIL_MARGIN = 4
PASS_MARGIN = -2
MAX_REPEAT_COUNT = 10


class Status(StrEnum):
    PASSED = "ok"
    SUSPECT = "suspect"
    SLOWER = "SLOWER"
    NEW = "new"
    ERROR = "ERROR"


@dataclass(frozen=True)
class Measurement:
    """One case in one pair of processes. Times with equal indices come from the same round."""

    head_seconds: Sequence[float] = ()
    base_seconds: Sequence[float] = ()
    numpy_seconds: float | None = None
    head_error: str | None = None
    base_error: str | None = None

    @property
    def ratio(self) -> float:
        """The median of the paired ratios: pairing cancels drift, and the median drops outliers."""
        pairs = zip(self.head_seconds, self.base_seconds, strict=True)
        return median(head / base for head, base in pairs)


def classify_case(measurements: Sequence[Measurement], threshold: float) -> Status:
    """Decide from the screening measurement and its repeats. SUSPECT requests another repeat."""
    screening, *repeats = measurements
    if any(measurement.head_error for measurement in measurements):
        return Status.ERROR
    if screening.base_error:
        return Status.NEW
    if any(repeat.base_error for repeat in repeats):
        return Status.ERROR
    if screening.ratio <= 1 + threshold / 2:
        return Status.PASSED
    # The screening ratio was selected for being high, so it has no vote.
    margin = sum(1 if repeat.ratio > 1 + threshold else -1 for repeat in repeats)
    if PASS_MARGIN < margin < FAIL_MARGIN and len(repeats) < MAX_REPEAT_COUNT:
        return Status.SUSPECT
    return Status.SLOWER if margin > 0 else Status.PASSED


def format_row(name: str, measurements: Sequence[Measurement], status: Status) -> str:
    screening, *repeats = measurements
    if status is Status.ERROR:
        error = measurements[-1].head_error or f"In the base: {measurements[-1].base_error}"
        return f"{name:<58}{status}\n{error}"
    head_seconds = median(screening.head_seconds)
    numpy_seconds = screening.numpy_seconds
    speedup = (
        f"{format_number(numpy_seconds / min(screening.head_seconds))}×" if numpy_seconds else ""
    )
    row = f"{name:<58}{speedup:>8}{format_seconds(head_seconds):>10}"
    if status is Status.NEW:
        return f"{row}{'':>17}  {status}: {screening.base_error.splitlines()[-1]}"
    ratio = median(measurement.ratio for measurement in repeats or [screening])
    row += f"{format_seconds(median(screening.base_seconds)):>10}{ratio:>7.2f}  {status}"
    return row + (f" ({' '.join(f'{repeat.ratio:.2f}' for repeat in repeats)})" if repeats else "")


type MeasureCases = Callable[[list[str] | None], Iterable[tuple[str, Measurement]]]


def run_gate(measure_cases: MeasureCases, threshold: float) -> dict[str, Status]:
    """Print and return each case's status. ``measure_cases(None)`` screens every case."""
    history: dict[str, list[Measurement]] = {}
    statuses: dict[str, Status] = {}
    suspects = None
    print(f"{'case':<58}{'vs NumPy':>8}{'head':>10}{'base':>10}{'ratio':>7}", flush=True)
    while suspects is None or suspects:
        for name, measurement in measure_cases(suspects):
            history.setdefault(name, []).append(measurement)
            statuses[name] = classify_case(history[name], threshold)
            if suspects is None or statuses[name] is not Status.SUSPECT:
                print(format_row(name, history[name], statuses[name]), flush=True)
        suspects = [name for name, status in statuses.items() if status is Status.SUSPECT]
        if suspects:
            print(f"Suspects to measure again in new processes: {len(suspects)}", flush=True)
    if not statuses:
        raise GateError("No case matches the selection.")
    if Status.NEW in statuses.values() and {Status.PASSED, Status.SLOWER}.isdisjoint(
        statuses.values()
    ):
        raise GateError("The base cannot run any of the selected cases.")
    return statuses
