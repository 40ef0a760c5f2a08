"""The one thread pool that runs nogil kernels, and BLAS's thread limit while it does.

Work is counted in multiply-adds at a core's full rate; reading one value from memory counts as
``READ_COST``. There is no OpenMP runtime, because libgomp hangs after ``fork``.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from itertools import pairwise

import joblib
import scipy.linalg.cython_blas  # noqa: F401  (loads the BLAS that the controller must find)
from threadpoolctl import LibController, ThreadpoolController

READ_COST = 12
_TASK_WORK = 4e6  # a fifth of a millisecond: below this, waking a thread costs more than it saves
_CHUNK_WORK = 1e9  # a twentieth of a second between checks for Ctrl-C
_LONG_CALL_WORK = 5e9
_MAX_WORKERS = 256
_NULL_CONTEXT = nullcontext()

_requested_thread_count: ContextVar[int | None] = ContextVar("n_jobs", default=None)
_cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


class _BlasLibrary:
    """One library's thread limit, and the number of callers that hold it at 1."""

    def __init__(self, controller: LibController) -> None:
        self.get_limit = controller.get_num_threads
        # For OpenBLAS, set_num_threads ignores every thread but the first to call it. The last
        # holder could then not restore the limit, and the first would disable threadpool_limits
        # in all other threads.
        self.set_limit = getattr(controller, "_real_set_num_threads", controller.set_num_threads)
        self.holder_count = 0
        self.original_limit = 1

    def acquire(self) -> None:
        if not self.holder_count:
            self.original_limit = self.get_limit()
            self.set_limit(1)
        self.holder_count += 1

    def release(self) -> None:
        self.holder_count -= 1
        if not self.holder_count and self.get_limit() == 1:  # else the user has set a newer limit
            self.set_limit(self.original_limit)


class _ThreadLocalBlasLibrary(_BlasLibrary, threading.local):
    """MKL, and OpenBLAS on OpenMP, have a separate limit in each thread."""


def _create_blas_library(controller: LibController) -> _BlasLibrary:
    api, layer = controller.internal_api, getattr(controller, "threading_layer", None)
    is_thread_local = api == "mkl" or (api, layer) == ("openblas", "openmp")
    return (_ThreadLocalBlasLibrary if is_thread_local else _BlasLibrary)(controller)


@cache
def _get_blas_libraries() -> list[_BlasLibrary]:
    controllers = ThreadpoolController().select(user_api="blas").lib_controllers
    return [_create_blas_library(controller) for controller in controllers]


class _SingleThreadedBlas:
    """Holds BLAS to one thread, from the first holder's entry until the last holder's exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def get_original_limit(self) -> int:
        """The limit that BLAS has when nobody holds it."""
        with self._lock:
            limits = [
                library.original_limit if library.holder_count else library.get_limit()
                for library in _get_blas_libraries()
            ]
        return min(limits) if limits else _get_cpu_count(os.process_cpu_count())

    def __enter__(self) -> None:
        with self._lock:
            for library in _get_blas_libraries():
                library.acquire()

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            for library in _get_blas_libraries():
                if library.holder_count:  # 0 in a child that was forked inside this block
                    library.release()

    def reset(self) -> None:
        """Release all holders: none of their threads exists in a forked child."""
        self._lock = threading.Lock()
        if _get_blas_libraries.cache_info().currsize:
            for library in _get_blas_libraries():
                while library.holder_count:
                    library.release()


single_threaded_blas = _SingleThreadedBlas()


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_WORKERS, thread_name_prefix="fastreg")


def _submit_task[Result](function: Callable[[], Result]) -> Future[Result] | None:
    """None once the main thread has exited, because Python then shuts down every executor."""
    try:
        return _get_pool().submit(function)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
        return None


@cache
def _get_cpu_count(affinity_count: int | None) -> int:
    """The CPUs that affinity and quota allow. Reading the quota is slow, so it is cached."""
    return joblib.cpu_count()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
    os.register_at_fork(after_in_child=single_threaded_blas.reset)


def use_threads(n_jobs: int | None) -> AbstractContextManager[None]:
    """Set the thread count of the enclosed work. Negative counts are joblib's: -1 is every core."""
    return _NULL_CONTEXT if n_jobs is None else _set_thread_count(n_jobs)


@contextmanager
def _set_thread_count(n_jobs: int) -> Iterator[None]:
    count = n_jobs if n_jobs > 0 else max(1, _get_cpu_count(os.process_cpu_count()) + 1 + n_jobs)
    token = _requested_thread_count.set(min(count, _MAX_WORKERS))
    try:
        if count == 1:
            with single_threaded_blas:
                yield
        else:
            yield
    finally:
        _requested_thread_count.reset(token)


def limit_blas_threads(work: float) -> AbstractContextManager[None]:
    """Keep BLAS calls of medium size on one thread.

    OpenBLAS threads them for little gain, and its threads then spin and slow the next pass over
    the data. It runs tiny calls on one thread by itself.
    """
    return single_threaded_blas if 2e4 < work < _CHUNK_WORK else _NULL_CONTEXT


def call_lapack[Result](work: float, function: Callable[[], Result]) -> Result:
    """Make one call that cannot be split into chunks, and that releases the GIL.

    A long one runs in the pool. Ctrl-C then leaves it to end there, and its result is dropped.
    """
    if work > _LONG_CALL_WORK and (call := _submit_task(function)):
        while not wait([call], 0.1).done:
            raise_if_cancelled()
        return call.result()
    with limit_blas_threads(work):
        return function()


def get_thread_count() -> int:
    """The threads that work started here may use. Inside a parallel task that is one."""
    if _cancel_event.get() is not None:
        return 1
    return _requested_thread_count.get() or single_threaded_blas.get_original_limit()


def raise_if_cancelled() -> None:
    """Stop this task if Ctrl-C or another task's error has ended the work it belongs to."""
    cancel_event = _cancel_event.get()
    if cancel_event is not None and cancel_event.is_set():
        raise CancelledError


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """``function`` of each item, in order, computed by the pool and the calling thread."""
    tasks = list(items)
    n_threads = min(len(tasks), get_thread_count()) if len(tasks) > 1 else 1
    if n_threads == 1:
        return [function(task) for task in tasks]

    queue = iter(range(len(tasks)))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    cancel_event = threading.Event()

    def run_tasks() -> None:
        token = _cancel_event.set(cancel_event)
        try:
            with single_threaded_blas:  # for a library whose limit is thread-local
                for index in queue:
                    raise_if_cancelled()
                    results[index] = function(tasks[index])
        except BaseException as error:
            errors.append(error)
            cancel_event.set()
        finally:
            _cancel_event.reset(token)

    with single_threaded_blas:
        workers = [worker for _ in range(n_threads - 1) if (worker := _submit_task(run_tasks))]
        try:
            run_tasks()
            for worker in workers:
                if not worker.cancel():
                    worker.result()
        except KeyboardInterrupt:
            cancel_event.set()
            wait(workers)
            raise
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(tasks))]


def partition_range(count: int, work_per_item: float) -> list[tuple[int, int]]:
    """Split ``range(count)`` into one (start, stop) per thread, each of ``_TASK_WORK`` or more."""
    max_task_count = min(count, int(count * work_per_item / _TASK_WORK))
    if max_task_count < 2:
        return [(0, count)]
    range_count = min(max_task_count, get_thread_count())
    # The calling thread takes the first range, and starts while the others are still waking.
    first_range_extra = int(_TASK_WORK / 2 / work_per_item)
    ends = (
        first_range_extra + (count - first_range_extra) * part // range_count
        for part in range(1, range_count + 1)
    )
    return list(pairwise([0, *ends]))


def iter_chunks(
    start: int, stop: int, work_per_item: float, multiple: int = 1
) -> Iterator[tuple[int, int]]:
    """Split a range into chunks short enough for Ctrl-C, each a ``multiple`` long but the last."""
    step = max(1, int(_CHUNK_WORK / max(work_per_item, 1) / multiple)) * multiple
    for first in range(start, stop, step):
        raise_if_cancelled()
        yield first, min(first + step, stop)


def parallel_ranges[Result](
    function: Callable[[int, int], Result], count: int, work_per_item: float
) -> list[Result]:
    """``function(start, stop)`` over chunks that cover ``range(count)``; results in order."""
    if count * work_per_item < 2 * _TASK_WORK:
        return [function(0, count)]
    ranges = [
        bounds
        for thread_range in partition_range(count, work_per_item)
        for bounds in iter_chunks(*thread_range, work_per_item)
    ]
    return parallel_map(lambda bounds: function(*bounds), ranges)
