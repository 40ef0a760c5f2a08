import _thread
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from fastreg import LinearRegression
from fastreg._runtime import threads
from fastreg._runtime.threads import (
    call_lapack,
    get_thread_count,
    iter_chunks,
    parallel_map,
    single_threaded_blas,
    use_threads,
)


def fit(n_jobs=2):
    rng = np.random.default_rng(0)
    return LinearRegression(n_jobs=n_jobs).fit(rng.random((50_000, 20)), rng.random(50_000)).coef_


def get_blas_limits():
    return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this platform")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_after_a_fit():
    expected = fit()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(fit).get(timeout=120), expected)


def test_fits_from_several_threads():
    before, expected = get_blas_limits(), fit(None)
    with ThreadPoolExecutor(4) as pool:
        for coef in pool.map(fit, [None] * 12):
            assert_array_equal(coef, expected)
    assert get_blas_limits() == before


@pytest.mark.parametrize("n_jobs", [1, 5, -1])
def test_thread_count_changes_only_rounding(n_jobs):
    assert_allclose(fit(n_jobs), fit(), atol=1e-13)


def test_last_holder_restores_blas_limit_from_another_thread():
    with threadpool_limits(3), ThreadPoolExecutor(1) as pool:
        with single_threaded_blas:
            pool.submit(single_threaded_blas.__enter__).result()
        assert set(pool.submit(get_blas_limits).result()) == {1}
        pool.submit(single_threaded_blas.__exit__).result()
        assert set(get_blas_limits()) == {3}


def test_dask_fit_restores_blas_limit(rng):
    X = da.from_array(rng.random((4000, 3)), (200, 3))
    with threadpool_limits(3):
        LinearRegression().fit(X, X[:, 0])
        assert set(get_blas_limits()) == {3}


def test_threadpool_limits_works_after_fit_in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fit).result()
        with threadpool_limits(3):
            assert set(get_blas_limits()) == {3}


def test_blas_limit_set_during_fit_is_kept():
    with threadpool_limits(3), ThreadPoolExecutor(1) as pool:
        with threadpool_limits(2):
            pool.submit(single_threaded_blas.__enter__).result()
        pool.submit(single_threaded_blas.__exit__).result()
        assert set(get_blas_limits()) == {3}


def test_thread_local_blas_limit_is_restored_in_each_thread(monkeypatch):
    state = threading.local()
    controller = SimpleNamespace(
        internal_api="mkl",
        get_num_threads=lambda: getattr(state, "limit", 4),
        set_num_threads=lambda limit: setattr(state, "limit", limit),
    )
    libraries = [threads._create_blas_library(controller)]
    monkeypatch.setattr(threads, "_get_blas_libraries", lambda: libraries)
    with ThreadPoolExecutor(1) as pool:
        with single_threaded_blas:
            pool.submit(single_threaded_blas.__enter__).result()
        assert controller.get_num_threads() == 4
        assert pool.submit(controller.get_num_threads).result() == 1
        pool.submit(single_threaded_blas.__exit__).result()
        assert pool.submit(controller.get_num_threads).result() == 4


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity")
def test_negative_n_jobs_obeys_cpu_affinity():
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(affinity)})
    try:
        with use_threads(-1):
            assert get_thread_count() == 1
    finally:
        os.sched_setaffinity(0, affinity)


def test_negative_n_jobs_obeys_cpu_quota(monkeypatch):
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda _: 1)
    monkeypatch.setattr(threads, "_get_cpu_count", threads._get_cpu_count.__wrapped__)
    with use_threads(-1):
        assert get_thread_count() == 1


def test_fit_after_main_thread_exit_finishes():
    script = """if True:
        import atexit, threading
        import dask.array as da
        import numpy as np
        from fastreg import LinearRegression
        from fastreg._runtime.threads import call_lapack

        def print_slope():
            threading.main_thread().join() if threading.current_thread().name == "late" else None
            X = np.random.default_rng(0).random((50_000, 20))
            model = LinearRegression(n_jobs=2).fit(X, 3 * X[:, 0])
            print(call_lapack(1e12, lambda: round(model.coef_[0])))
            print(round(model.fit(da.from_array(X, (25_000, 20)), 4 * X[:, 0]).coef_[0]))

        threading.Thread(target=print_slope, name="late").start()
        atexit.register(print_slope)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout.split(), result.stderr) == (["3", "4", "3", "4"], "")


def test_thread_count_follows_blas_limit():
    with threadpool_limits(1):
        assert get_thread_count() == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_failing_task_cancels_other_tasks(error):
    before, both_started = get_blas_limits(), threading.Barrier(2, timeout=60)

    def task(number):
        both_started.wait()
        if number == 0:
            raise error
        for _ in iter_chunks(0, 10**15, 1e12):
            pass

    with use_threads(2), pytest.raises(error):
        parallel_map(task, [0, 1])
    assert get_blas_limits() == before


def test_ctrl_c_does_not_wait_for_a_long_call():
    released, finished = threading.Event(), threading.Event()

    def run_long_call():
        _thread.interrupt_main()
        released.wait(60)
        finished.set()

    with pytest.raises(KeyboardInterrupt):
        call_lapack(1e12, run_long_call)
    assert not finished.is_set()
    released.set()
