"""Imports go one way."""

import ast
import graphlib
from pathlib import Path

import skdist
import skdist_kernels
from skdist._metrics import METRICS


def modules_of(package):
    root = Path(package.__file__).parent
    for path in root.rglob("*.py"):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        yield name.removesuffix(".__init__"), ast.parse(path.read_text(encoding="utf-8"))


MODULES = dict([*modules_of(skdist), *modules_of(skdist_kernels)])


def imports_of(tree):
    """Those inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


IMPORTS = {name: set(imports_of(tree)) for name, tree in MODULES.items()}


def imported_by(prefix):
    found = {each for name in IMPORTS if name.startswith(prefix) for each in IMPORTS[name]}
    assert found
    return found


def test_there_is_no_cycle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert (
        order.index("skdist._inputs.convert")
        < order.index("skdist._backends.dispatch")
        < order.index("skdist")
    )


def test_the_kernels_import_neither_the_package_nor_scikit_learn():
    assert not {name.split(".")[0] for name in imported_by("skdist_kernels")} & {
        "skdist",
        "sklearn",
    }


def test_the_kernels_know_no_metric():
    trees = [tree for name, tree in MODULES.items() if name.startswith("skdist_kernels")]
    nodes = (node for tree in trees for node in ast.walk(tree))
    assert not {node.value for node in nodes if isinstance(node, ast.Constant)} & set(METRICS)


def test_the_metrics_know_no_back_end():
    back_ends = (
        "skdist._backends.cpu",
        "skdist._backends.cuda",
        "skdist._backends.dask",
        "skdist_kernels.cuda",
    )
    assert not [name for name in imported_by("skdist._metrics") if name.startswith(back_ends)]
