"""The disk cache of compiled kernels."""

import shutil
import sys
from pathlib import Path

from helpers import run_python

SMALL_JOB = """
    import skdist
    from reference import assert_accurate
    from samples import normal

    XA, XB = normal(29, 7), normal(43, 7, seed=1)
    assert_accurate(skdist.cdist(XA, XB, "cityblock"), XA, XB, "cityblock")
    print(skdist.__file__)
"""


def copy_the_packages(folder):
    for name in ("skdist", "skdist_kernels"):
        source = Path(sys.modules[name].__file__).parent
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("__pycache__"))


def test_a_stale_cache_is_not_used(tmp_path):
    def run():
        code = "import skdist; print(skdist.pdist([[1], [4]], 'cityblock')[0])"
        return float(run_python(code, cwd=tmp_path, PYTHONPATH=tmp_path, NUMBA_CACHE_DIR=None))

    copy_the_packages(tmp_path)
    assert run() == 3
    # numba itself watches only the file that holds the compiled function, which is another.
    with (tmp_path / "skdist_kernels/cpu/render.py").open("a") as source:
        source.write("from skdist_kernels.cpu.deep.er import sub\n_OPERATIONS['sub'] = sub\n")
    nested = tmp_path / "skdist_kernels/cpu/deep/er.py"
    nested.parent.mkdir()
    nested.write_text("from operator import add as sub")
    assert run() == 5
    nested.write_text("from operator import mul as sub  # Another size, for Python's own cache.")
    assert run() == 4


def test_a_read_only_install_with_nowhere_to_cache(tmp_path):
    copy_the_packages(tmp_path)
    # Permissions do not bind root, so a plain file stands wherever a directory is wanted.
    for package in list(tmp_path.rglob("__init__.py")):
        (package.parent / "__pycache__").touch()
    (tmp_path / "file").touch()
    nowhere = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], tmp_path / "file")
    imported = run_python(SMALL_JOB, cwd=tmp_path, PYTHONPATH=tmp_path, **nowhere)
    assert Path(imported).is_relative_to(tmp_path)


def test_the_cache_is_reused_and_rebuilt_when_damaged(tmp_path):
    def run():
        run_python(SMALL_JOB, NUMBA_CACHE_DIR=tmp_path)
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    cache = run()
    written = times()
    assert cache
    run()
    assert times() == written

    # Machine code is overwritten behind a good index; then all the files are emptied.
    largest = max(cache, key=lambda path: len(cache[path]))
    start = cache[largest].find(b"ELF") + 64
    garbled = cache[largest][:start] + b"\xcc" * 200 + cache[largest][start + 200 :]
    for damage in [{largest: garbled}, dict.fromkeys(cache, b"")]:
        for path, content in damage.items():
            path.write_bytes(content)
        rebuilt = run()
        assert sum(map(len, rebuilt.values())) > 0.9 * sum(map(len, cache.values()))


def test_a_kernel_is_compiled_once_however_many_threads_ask():
    counts = run_python("""
        import collections, threading
        import numpy as np, skdist
        from skdist_kernels.cpu.llvm import compile

        jit, counts, barrier = compile._jit, collections.Counter(), threading.Barrier(8)
        compile._jit = lambda function, *key: counts.update([key]) or jit(function, *key)

        def work():
            barrier.wait()
            skdist.cdist(np.ones((30, 3)), np.ones((40, 3)), "cosine", working_memory=1)

        threads = [threading.Thread(target=work) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        print(*counts.values())
    """)
    assert len(counts.split()) >= 2
    assert set(counts.split()) == {"1"}


def test_whatever_a_formula_keys_is_bounded_and_can_be_loaded_again():
    run_python("""
        import gc, inspect, pkgutil, re, sys
        from importlib import import_module
        import numpy as np, skdist, skdist_kernels
        from skdist_kernels.cpu.llvm.compile import _compiled

        for found in pkgutil.walk_packages(skdist_kernels.__path__, "skdist_kernels."):
            import_module(found.name)
        X = np.arange(90.0).reshape(30, 3)
        before = skdist.pairwise_reduce(X)
        modules = [module for name, module in sys.modules.items() if name.startswith("skdist")]
        caches = {x for each in modules for x in vars(each).values() if hasattr(x, "cache_info")}
        takes = lambda cache: re.sub(" ->.*", "", str(inspect.signature(cache)))
        keyed = [each for each in caches if re.search("Formula|Expr|Sink|Fold", takes(each))]
        assert len(keyed) > 20
        for cache in [*keyed, _compiled]:
            assert cache.cache_info().maxsize, cache.__name__
            cache.cache_clear()
        gc.collect()
        assert (skdist.pairwise_reduce(X) == before).all() and _compiled.cache_info().misses
    """)
