"""The gate's measurements: two builds of fastreg, timed in alternation."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.base_build import GateError
from benchmarks.decision import Measurement
from benchmarks.gate_worker import Worker, WorkerError

# A measurement has at least this many rounds, and lasts at least this many seconds.
SCREENING_EFFORT = 5, 0.35
REPEAT_EFFORT = 11, 1.0


@dataclass(frozen=True)
class BuildPair:
    """The two builds to compare. ``head_path=None`` is the installed fastreg."""

    head_path: Path | None
    base_path: Path
    pytest_arguments: Sequence[str]
    include_numpy: bool

    def measure_cases(self, names: list[str] | None) -> Iterator[tuple[str, Measurement]]:
        """Repeat the cases in ``names``, or screen all, in one new pair of processes."""
        effort = REPEAT_EFFORT if names else SCREENING_EFFORT
        with (
            closing(Worker(self.head_path, self.pytest_arguments)) as head,
            closing(Worker(self.base_path, self.pytest_arguments)) as base,
        ):
            try:
                collected_names, collection_errors = head.receive_response()
                if collection_errors:
                    raise GateError("\n".join(collection_errors))
                base.receive_response()
                for name in names or collected_names:
                    include_numpy = self.include_numpy and not names
                    yield name, _measure_case(name, head, base, *effort, include_numpy)
            except (EOFError, ConnectionError) as error:
                raise GateError("A worker process exited unexpectedly.") from error


def _measure_case(
    name: str, head: Worker, base: Worker, min_rounds: int, min_seconds: float, include_numpy: bool
) -> Measurement:
    errors: dict[Worker, str] = {}
    seconds: dict[Worker, list[float]] = {head: [], base: []}

    def receive_response(worker: Worker) -> float | None:
        try:
            return worker.receive_response()
        except WorkerError as error:
            errors[worker] = str(error)
            return None

    def run_request(worker: Worker, request: str) -> float | None:
        if worker in errors:
            return None
        with (base if worker is head else head).suspend():
            worker.send_request(request)
            return receive_response(worker)

    # Strict alternation: every sample follows one of the other build, so caches favor neither.
    order = head, base
    for worker in order:  # both generate their data concurrently
        worker.send_request(name)
    for worker in order:
        receive_response(worker)
    deadline = time.perf_counter() + min_seconds
    while head not in errors and (
        len(seconds[head]) < min_rounds or time.perf_counter() < deadline
    ):
        for worker in order:
            seconds[worker].append(run_request(worker, "fastreg"))
    numpy_seconds = run_request(head, "numpy") if include_numpy else None
    for worker in order:
        run_request(worker, "finish")
    return Measurement(
        seconds[head], seconds[base], numpy_seconds, errors.get(head), errors.get(base)
    )
