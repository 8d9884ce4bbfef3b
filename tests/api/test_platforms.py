"""What differs on other machines, and at the edges of a process's life."""

from types import SimpleNamespace

import numpy as np
import pytest

import skdist
from helpers import rejected, run_python
from platforms import reason_to_skip
from samples import normal
from skdist._utils import memory


@pytest.mark.parametrize(
    ("membership", "path"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("5:cpu:/other\n4:memory:/slurm/job", "memory/slurm/job/memory.limit_in_bytes"),
        ("0::/elsewhere", "memory.max"),
    ],
    ids=["v2_parent", "v1", "container"],
)
def test_the_memory_limit_of_a_job(tmp_path, monkeypatch, membership, path):
    files = {"cgroup": membership, path: "100000000", "slurm/job/step/memory.max": "max"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "machine_memory", memory.machine_memory.__wrapped__)
    with rejected("GiB", error=MemoryError):
        skdist.pdist(np.zeros((6000, 1)))


def test_a_graph_that_cannot_grow_says_so():
    with rejected("A graph needs", "GiB", "Less", error=MemoryError):
        memory.grow(np.empty(0), 2**57, "A graph", "Less.")


@pytest.mark.parametrize(
    ("shape", "error"), [((50, 10_000), ValueError), ((3_000_000, 500), MemoryError)]
)
def test_a_hopeless_estimate_is_not_begun(monkeypatch, shape, error):
    fitter = "skdist._metrics.fitting.ParameterFitter.summary_of"
    monkeypatch.setattr(fitter, lambda *_: pytest.fail("The rows were read."))
    with rejected("singular|GiB", error=error):
        skdist.pdist(np.broadcast_to(normal(shape[1]), shape), "mahalanobis")


@pytest.mark.parametrize(
    "start",
    [
        "atexit.register(call)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), call())).start()",
    ],
    ids=["atexit", "after_main"],
)
def test_a_first_threaded_call_while_the_process_ends(start):
    code = f"""
        import atexit, threading, numpy as np, skdist

        def call():
            print(skdist.cdist(np.zeros((900, 64)), np.ones((800, 64))).mean())

        {start}
    """
    assert run_python(code) == "8.0"


def test_pool_threads_do_not_inherit_the_first_callers_errstate():
    run_python("""
        import contextvars, threading, numpy as np
        from skdist._utils.threads import run_tasks

        class Inheriting(threading.Thread):  # Threads start so in a free-threaded Python.
            def start(self):
                self.context = contextvars.copy_context()
                super().start()

            def run(self):
                self.context.run(super().run)

        threading.Thread, both, seen = Inheriting, threading.Barrier(2), []

        def work(task, progress):
            both.wait(60)
            seen.append(np.geterr()["over"])
            progress.step()

        with np.errstate(over="raise"):
            run_tasks(work, range(2), 2)
        run_tasks(work, range(2), 2)
        assert seen[2:] == ["warn", "warn"], seen
    """)


def test_numba_without_its_compiler():
    code = """
        import skdist
        from helpers import rejected

        with rejected("NUMBA_DISABLE_JIT", error=RuntimeError):
            skdist.pdist([[0.0], [1.0]])
    """
    run_python(code, NUMBA_DISABLE_JIT=1)


def test_dask_with_query_planning():
    code = """
        import dask, dask.array as da, skdist
        from helpers import assert_same_bits
        from samples import normal

        X, Y = normal(2, 30, 4)
        x, y = da.from_array(X, chunks=(8, 2)) + 0, da.from_array(Y, chunks=20)
        assert hasattr(x, "expr")
        for function in (skdist.cdist, skdist.paired_distances, skdist.kneighbors):
            assert_same_bits(dask.compute(function(x, y))[0], function(X, Y))
        assert_same_bits(skdist.cdist(x, x).compute(), skdist.cdist(X, X))
        for metric in ("seuclidean", "mahalanobis"):
            assert_same_bits(skdist.cdist(x, y, metric).compute(), skdist.cdist(X, Y, metric))
        assert (skdist.radius_neighbors(x, y) != skdist.radius_neighbors(X, Y)).nnz == 0
    """
    run_python(code, DASK_ARRAY__QUERY_PLANNING="True")


def test_huge_numbers_and_arrays_in_the_wrong_place():
    X = normal(3, 2)
    with rejected(r"\bw\b", "too large", error=ValueError):
        skdist.pdist(X, w=[10**400] * 2)
    with rejected("missing_values", "too large", error=ValueError):
        skdist.pdist(X, "nan_euclidean", missing_values=10**400)
    for name in ("method", "device", "ensure_all_finite"):
        with rejected(name, "must be"):
            skdist.pairwise_distances(X, **{name: np.array(["auto", "auto"])})
    with rejected("reduce", "must be", error=ValueError):
        skdist.Metric(np.subtract, reduce=np.array(["sum", "max"]))


def test_a_metric_of_too_many_steps():
    def chain(length):
        def term(x, y):
            for _ in range(length):
                x = x + 1
            return x - y

        return term

    assert skdist.cdist([[0.0]], [[1.0]], skdist.Metric(chain(400))) == 399
    with rejected("Metric", r"at most \d+ steps", error=ValueError):
        skdist.Metric(chain(1500))


def uses_proc():
    return "/proc/self"


def forks():
    return "os.fork()"


def is_precise():
    return np.longdouble


@pytest.mark.parametrize(
    ("function", "fixtures", "skipped_on"),
    [
        (uses_proc, [], ["darwin", "win32"]),
        (forks, [], ["win32"]),
        (is_precise, [], ["darwin", "win32"]),
        (normal, ["gpu"], ["darwin", "win32"]),
        (normal, [], []),
    ],
)
def test_what_is_skipped_where(request, function, fixtures, skipped_on):
    item = SimpleNamespace(
        function=function,
        module=request.module,
        path=request.path,
        fixturenames=fixtures,
        get_closest_marker=lambda name: None,
    )
    platforms = {"linux": True, "darwin": False, "win32": False}
    assert [name for name in platforms if reason_to_skip(item, name, platforms[name])] == skipped_on
