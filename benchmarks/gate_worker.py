"""A process that runs this checkout's cases on one build of fastreg, on request."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import pytest

from benchmarks.comparison import Case, check_agreement
from benchmarks.timing import sample_and_wait, sample_calls

SAMPLE_SECONDS = 0.015


class WorkerError(Exception):
    """A case raised an exception, or its worker process exited."""


class _WorkerPlugin:
    """Replaces pytest's test loop. Each request from ``Worker`` has exactly one response."""

    __name__ = "gate_worker"

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._errors: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if not report.passed:
            self._errors.append(report.longreprtext)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.pytest_runtest_logreport(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {
            f"{item.path.stem.removeprefix('test_')} {item.name.removeprefix('test_')}": item
            for item in session.items
        }
        self._connection.send((list(items), self._errors))
        for name in iter(self._connection.recv, None):
            self._errors = []
            if name in items:
                session.ihook.pytest_runtest_protocol(item=items[name], nextitem=None)
            else:
                self._errors.append("The case's module cannot be imported.")
            self._connection.send(WorkerError(*self._errors[:1]) if self._errors else None)
        return True

    def serve_case(self, case: Case) -> None:
        output = case.fastreg()  # also the warm-up call
        self._connection.send(case.title)
        for request in iter(self._connection.recv, "finish"):
            if request == "fastreg":
                self._connection.send(sample_calls(case.fastreg, SAMPLE_SECONDS).min_seconds)
            elif case.numpy:
                check_agreement("NumPy", output, case.numpy(), case.check)
                self._connection.send(sample_and_wait(case.numpy, SAMPLE_SECONDS).min_seconds)
            else:
                self._connection.send(None)


def _run_worker(connection: Connection, build: Path | None, arguments: list[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if build:
        sys.path.insert(0, str(build))
    imported_path = Path(import_module("fastreg").__file__)
    if build and not imported_path.is_relative_to(build):
        sys.exit(f"Expected fastreg in {build}; imported {imported_path}.")
    options = ["--tb=short", "--capture=no", "--assert=plain", "-p", "no:cacheprovider"]
    pytest.main([*arguments, *options], [_WorkerPlugin(connection)])


class Worker:
    """The parent's handle on a worker. ``build=None`` uses the installed fastreg.

    A case name prepares that case. Then "fastreg" and "numpy" each return a minimum call time,
    until "finish" or a ``WorkerError`` ends the case.
    """

    def __init__(self, build: Path | None, pytest_arguments: Sequence[str]) -> None:
        context = get_context("spawn")
        self._connection, child_connection = context.Pipe()
        arguments = child_connection, build, list(pytest_arguments)
        self._process = context.Process(target=_run_worker, args=arguments)
        self._process.start()
        child_connection.close()

    def send_request(self, request: str) -> None:
        self._connection.send(request)

    def receive_response(self) -> Any:
        response = self._connection.recv()
        if isinstance(response, WorkerError):
            raise response
        return response

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Stop the process, whose BLAS threads would otherwise spin while another is timed."""
        process = psutil.Process(self._process.pid)
        process.suspend()
        try:
            yield
        finally:
            process.resume()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()
