"""Threads, forks, Ctrl-C and global settings."""

import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest

import skdist
from helpers import FUNCTIONS, assert_same_bits, make_transformer, outputs, run_python
from samples import normal
from skdist._utils.threads import run_tasks

NO_THREAD_LIMITS = dict.fromkeys(
    ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]
)
# A compiled function that reports the thread it ran on, after enough work to share out.
COUNT_THREADS = """
    import ctypes
    import numba, numpy as np, skdist

    thread_id = ctypes.CDLL(None).pthread_self
    thread_id.restype, thread_id.argtypes = ctypes.c_size_t, []

    @numba.njit
    def identify(x, y):
        total = 0.0
        for k in range(len(x)):
            total += np.sin(x[k] - y[k])
        return float(thread_id()) if total < 1e9 else 0.0

    def threads(**options):
        XA, XB = np.random.default_rng(0).random((2, 600, 64))
        return len(np.unique(skdist.cdist(XA, XB, identify, **options)))
"""


def threaded_job(seed):
    X, Y = normal(2, 200, 70, seed=seed)
    return outputs(FUNCTIONS[seed % len(FUNCTIONS)], X, Y, n_jobs=2)


def test_many_threads_at_once():
    seeds = range(4 * len(FUNCTIONS))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(threaded_job, seeds))
    assert_same_bits(results, [threaded_job(seed) for seed in seeds])


def test_threads_that_meet_new_formulas_together():
    X, Y = normal(2, 20, 4)
    barrier = threading.Barrier(4)

    def job(factor):
        metric = skdist.Metric(lambda x, y: abs(x - factor * y))
        barrier.wait(60)
        return skdist.cdist(X, Y, metric)

    factors = [1.25, 1.75] * 2
    with ThreadPoolExecutor(4) as pool:
        for factor, result in zip(factors, pool.map(job, factors), strict=True):
            np.testing.assert_allclose(result, abs(X[:, None] - factor * Y).sum(2), rtol=1e-12)


def test_one_transformer_serves_many_threads():
    transformer = make_transformer(mode="knn").fit(normal(300, 40))
    queries = list(normal(12, 100, 40, seed=1))
    with ThreadPoolExecutor(4) as pool:
        for X, graph in zip(queries, pool.map(transformer.transform, queries), strict=True):
            assert_same_bits(graph.toarray(), transformer.transform(X).toarray())


def test_quick_calls_do_not_pile_up_threads():
    def threads_after(n_calls):
        for _ in range(n_calls):
            run_tasks(lambda task, progress: None, range(3), n_threads=3)
        return sum(thread.name == "skdist" for thread in threading.enumerate())

    assert 2 <= threads_after(1) == threads_after(300)


def test_an_error_on_another_thread_reaches_the_caller_and_stops_the_rest():
    caller, failed, done = threading.get_ident(), threading.Event(), []

    def work(task, progress):
        if threading.get_ident() != caller:
            failed.set()
            raise ZeroDivisionError
        assert failed.wait(60)
        done.append(task)
        progress.step()

    with pytest.raises(ZeroDivisionError):
        run_tasks(work, range(10**7), n_threads=2)
    assert len(done) < 10**7 - 1


def test_inside_joblib_workers():
    X, Y = normal(2, 200, 70)
    results = joblib.Parallel(2, max_nbytes=0)(
        joblib.delayed(skdist.cdist)(X, Y, n_jobs=n_jobs) for n_jobs in (None, 2)
    )
    assert_same_bits(results, [skdist.cdist(X, Y)] * 2)


def test_after_a_fork_even_in_the_middle_of_a_call():
    run_python("""
        import os, signal, threading
        import skdist
        from samples import normal

        X, Y = normal(2, 700, 70)
        expected = skdist.cdist(X, Y, n_jobs=2)

        def right():
            return (skdist.cdist(X, Y, n_jobs=2) == expected).all()

        def fork_and_call():
            child = os.fork()
            if child == 0:
                signal.alarm(30)  # A deadlocked child must not outlive the test.
                os._exit(0 if right() else 1)
            assert os.waitpid(child, 0)[1] == 0

        def keep_busy():
            while not finished.is_set():
                right()

        fork_and_call()
        finished = threading.Event()
        busy = threading.Thread(target=keep_busy, daemon=True)
        busy.start()
        for _ in range(5):
            fork_and_call()
        finished.set()
        busy.join()
        assert right()
    """)


def test_ctrl_c_stops_a_call_and_the_next_one_works():
    run_python("""
        import os, signal, threading, time
        from helpers import assert_same_bits, outputs
        from samples import normal

        signal.signal(signal.SIGINT, signal.default_int_handler)
        X, Y = normal(2, 5000, 2000, dtype="float32")
        sent = []

        def press():
            sent.append(time.monotonic())
            os.kill(os.getpid(), signal.SIGINT)

        for function, n_jobs in [("cdist", 1), ("pdist", 2), ("kneighbors", 2)]:
            def call(operands):
                # A general power is slow, so each call would take seconds if nothing stopped it.
                return outputs(function, *operands, "minkowski", p=2.7, n_jobs=n_jobs)

            # Compilation is outside the promise, so this has rows enough to need the same kernels.
            small = normal(2, 1100, 70, dtype="float32")
            expected = call(small)
            threading.Timer(0.4, press).start()
            try:
                call((X, Y))
            except KeyboardInterrupt:
                delay = time.monotonic() - sent.pop()
            else:
                raise AssertionError(f"{function} was not interrupted")
            assert delay < 1, (function, delay)
            assert_same_bits(call(small), expected)

        before = time.process_time()
        time.sleep(0.4)
        assert time.process_time() - before < 0.1, "an interrupted call is still working"
    """)


def test_n_jobs_and_threadpoolctl_set_the_number_of_threads():
    checks = """
    import joblib, threadpoolctl

    cores = joblib.cpu_count()
    assert threads(n_jobs=1) == 1
    assert threads(n_jobs=2) == 2
    assert threads(n_jobs=-cores) == 1
    assert min(2, cores) <= threads(n_jobs=-1) <= cores
    with threadpoolctl.threadpool_limits(1):
        assert threads() == 1
    assert min(2, cores) <= threads() <= cores
    """
    run_python(COUNT_THREADS + checks, **NO_THREAD_LIMITS)


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"])
def test_the_environment_lowers_the_default_number_of_threads(variable):
    code = COUNT_THREADS + "\n    print(threads(), threads(n_jobs=2))"
    assert run_python(code, **NO_THREAD_LIMITS | {variable: 1}) == "1 2"


def test_no_global_setting_changes():
    run_python("""
        import os, signal, sys
        import numba, numpy as np, scipy.linalg, sklearn, threadpoolctl

        libraries = threadpoolctl.ThreadpoolController()

        def settings():
            return {
                "numba": {k: repr(v) for k, v in vars(numba.config).items() if k.isupper()},
                "numpy": (np.geterr(), np.get_printoptions(), repr(np.random.get_state())),
                "subnormals": float(np.float64(5e-324) * 2) > 0,
                "blas": libraries.info(),
                "sklearn": sklearn.get_config(),
                "environment": dict(os.environ),
                "python": (signal.getsignal(signal.SIGINT), sys.getrecursionlimit()),
            }

        before = settings()
        from helpers import FUNCTIONS, outputs
        from samples import normal

        X, Y = normal(2, 200, 70)
        for function in FUNCTIONS:
            outputs(function, X, Y, n_jobs=2)
        outputs("cdist", X, Y, "mahalanobis", n_jobs=1)
        after = settings()
        assert after == before, [key for key in before if after[key] != before[key]]
    """)


def test_heavy_libraries_are_loaded_only_on_demand():
    loaded = run_python("""
        import sys
        import skdist

        skdist.cdist([[0.0, 1]], [[2.0, 3]])
        print(*{"sklearn", "torch", "cupy", "dask", "pandas", "polars"} & set(sys.modules))
    """)
    assert loaded == ""
