"""The disk cache of compiled kernels."""

import shutil
import sys
from pathlib import Path

import numba
import pytest

from helpers import run_python
from skdist_kernels.cpu.llvm.target import current_cpu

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
    # Any file of the package may shape a kernel, however deep it lies.
    with (tmp_path / "skdist_kernels/cpu/llvm/render.py").open("a") as source:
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

    # Machine code is overwritten behind a good header; then all the files are emptied.
    largest = max(cache, key=lambda path: len(cache[path]))
    start = cache[largest].find(b"ELF") + 64
    garbled = cache[largest][:start] + b"\xcc" * 200 + cache[largest][start + 200 :]
    for damage in [{largest: garbled}, dict.fromkeys(cache, b"")]:
        for path, content in damage.items():
            path.write_bytes(content)
        rebuilt = run()
        assert rebuilt == cache


NO_COMPILER = """
    from skdist_kernels.cpu.llvm import compile
    compile.compile_function = None
"""
SEARCH_JOB = """
    import numpy as np, skdist
    X = np.random.default_rng(0).random((300, 3))
    print(skdist.kneighbors(X, X[:50], 1, metric="cityblock")[1].sum())
"""
# Permissions do not bind root, so the process also refuses to write to the folder.
NO_WRITING = """
    import os, sys
    folder, access = os.environ["NUMBA_CACHE_DIR"], os.access
    os.access = lambda path, mode: access(path, mode) and not str(path).startswith(folder)

    def refuse_writing(event, details):
        is_writing = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_writing or event == "os.mkdir") and str(details[0]).startswith(folder):
            raise PermissionError(details[0])

    sys.addaudithook(refuse_writing)
"""


def test_a_filled_cache_serves_from_another_place_and_read_only(tmp_path):
    """This is the manual's recipe for an image, with a named level where there are levels."""
    level = {"NUMBA_CPU_NAME": "x86-64-v2"} if current_cpu().is_x86 else {}
    expected = run_python(SEARCH_JOB, NUMBA_CACHE_DIR=tmp_path / "built", **level)
    image = (tmp_path / "built").rename(tmp_path / "image")
    for path in [*image.rglob("*"), image]:
        path.chmod(0o555)
    copy_the_packages(tmp_path / "elsewhere")
    settings = {"cwd": tmp_path, "PYTHONPATH": tmp_path / "elsewhere", "NUMBA_CACHE_DIR": image}
    assert run_python(NO_WRITING + NO_COMPILER + SEARCH_JOB, **settings, **level) == expected
    # A kernel that the image lacks is compiled all the same.
    run_python(NO_WRITING + SMALL_JOB, **settings, **level)


def test_no_call_loads_numbas_registries(tmp_path):
    """They take 0.4 s, which is more than all the rest of a first call."""
    job = SEARCH_JOB + "    import sys; print('numba.np.arraymath' in sys.modules)"
    for _ in ("compiled", "loaded"):
        assert run_python(job, NUMBA_CACHE_DIR=tmp_path).endswith("False")


@pytest.mark.parametrize(
    "change",
    [
        "del numba.core.compiler.compile_extra",
        "numba._dynfunc.make_function = lambda: None",
        "del numba.core.codegen.JITCodeLibrary",
    ],
)
def test_a_numba_whose_private_parts_have_changed(change, tmp_path):
    code = f"""
        import numba
        {change}
        try:
            import skdist
            skdist.equal([1], [1]), skdist.pdist([[0], [1]])
        except RuntimeError as error:
            print(error)
    """
    assert f"numba {numba.__version__}" in run_python(code, NUMBA_CACHE_DIR=tmp_path)


def test_a_kernel_is_compiled_once_however_many_threads_ask(tmp_path):
    counts = run_python(
        """
        import collections, threading
        import numpy as np, skdist
        from skdist_kernels.cpu.llvm import compile

        build, counts, barrier = compile._compile, collections.Counter(), threading.Barrier(8)
        compile._compile = lambda *key: counts.update([key]) or build(*key)

        def work():
            barrier.wait()
            skdist.cdist(np.ones((30, 3)), np.ones((40, 3)), "cosine", working_memory=1)

        threads = [threading.Thread(target=work) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        print(*counts.values())
    """,
        NUMBA_CACHE_DIR=tmp_path,
    )
    assert len(counts.split()) >= 2
    assert set(counts.split()) == {"1"}


def test_whatever_a_formula_keys_is_bounded_and_can_be_loaded_again():
    run_python("""
        import gc, inspect, pkgutil, re, sys
        from importlib import import_module
        import numpy as np, skdist, skdist_kernels
        from skdist_kernels.cpu.llvm.compile import _loaded

        for found in pkgutil.walk_packages(skdist_kernels.__path__, "skdist_kernels."):
            import_module(found.name)
        X = np.arange(90.0).reshape(30, 3)
        before = skdist.pairwise_reduce(X)
        modules = [module for name, module in sys.modules.items() if name.startswith("skdist")]
        caches = {x for each in modules for x in vars(each).values() if hasattr(x, "cache_info")}
        takes = lambda cache: re.sub(" ->.*", "", str(inspect.signature(cache)))
        keyed = [each for each in caches if re.search("Formula|Expr|Sink|Fold", takes(each))]
        assert len(keyed) > 20
        for cache in [*keyed, _loaded]:
            assert cache.cache_info().maxsize, cache.__name__
            cache.cache_clear()
        gc.collect()
        assert (skdist.pairwise_reduce(X) == before).all() and _loaded.cache_info().misses
    """)
