"""Imports go one way."""

import ast
import graphlib
from pathlib import Path

import skdist
import skdist_kernels
from skdist._backends.cpu import search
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


LOOSE = ""
"""Stands for the modules that lie loose in the package, which hold the public functions."""

LAYERS = [
    ["_costs"],
    ["_utils"],
    ["_inputs"],
    ["_metrics"],
    ["_core"],
    ["_backends.common"],
    ["_backends.cpu", "_backends.cuda", "_backends.dask"],
    ["_backends"],
    ["_ops"],
    ["_fitted"],
    [LOOSE],
    ["_linkage"],
    ["_estimators"],
]
"""From the bottom up. The package's ``__init__`` stands on all of them."""

SEARCH_LAYERS = search.__doc__.split("::")[1].strip().splitlines()


def layer_of(module):
    """Return the height of a module's layer, and its folder."""
    if module == "skdist":
        return len(LAYERS), LOOSE
    for height, layer in enumerate(LAYERS):
        for folder in layer:
            if f"{module}.".startswith(f"skdist.{folder}."):
                return height, folder
    return LAYERS.index([LOOSE]), LOOSE


def test_there_is_no_cycle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    modules = "skdist._inputs.convert", "skdist._backends.dispatch", "skdist"
    assert sorted(modules, key=order.index) == list(modules)


def test_a_layer_imports_only_itself_and_those_below():
    ours = {name for name in MODULES if name.split(".")[0] == "skdist"}
    steps = {(name, other) for name in ours for other in IMPORTS[name] & ours}
    assert {layer_of(name)[0] for name in ours} == set(range(len(LAYERS) + 1))
    assert len(steps) > len(ours)
    assert not [
        (name, other)
        for name, other in steps
        if layer_of(other) != layer_of(name) and layer_of(other)[0] >= layer_of(name)[0]
    ]


def test_the_modules_of_the_search_stand_in_the_order_that_its_docstring_shows():
    rows = [line.split("  ")[0].split(", ") for line in map(str.strip, SEARCH_LAYERS)]
    depths = {f"{search.__name__}.{name}": depth for depth, row in enumerate(rows) for name in row}
    assert set(depths) == {name for name in MODULES if name.startswith(f"{search.__name__}.")}
    steps = [(name, other) for name in depths for other in IMPORTS[name] if other in depths]
    assert not [(name, other) for name, other in steps if depths[other] < depths[name]]


def test_few_modules_lie_outside_the_layers():
    loose = [name for name in MODULES if name.startswith("skdist._") and not layer_of(name)[1]]
    assert 0 < len(loose) <= 12
    assert all(name.count(".") == 1 for name in loose)


def test_pytorch_is_known_only_to_its_adapter():
    users = {name for name in IMPORTS if "torch" in IMPORTS[name]}
    adapter = {name for name in MODULES if name.startswith("skdist._ops.pytorch.")}
    assert users == {"skdist.torch", *adapter}


def test_numbas_private_parts_stand_in_one_file():
    public = {"numba", "numba.extending"}
    users = {
        name
        for name, imports in IMPORTS.items()
        if any(each.split(".")[0] == "numba" for each in imports - public)
    }
    assert users == {"skdist_kernels.cpu.llvm.numba_internals"}


def test_no_loop_knows_a_sink_but_through_its_interface():
    for name in ("dense.tile_loop", "sparse.loop", "block_loops"):
        assert "skdist_kernels.cpu.sinks.selections" not in IMPORTS[f"skdist_kernels.cpu.{name}"]
        nodes = ast.walk(MODULES[f"skdist_kernels.cpu.{name}"])
        assert not {getattr(node, "id", None) for node in nodes} & {"isinstance", "Store"}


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
    back_ends = ("skdist._backends", "skdist_kernels.cuda", "skdist_kernels.cpu")
    assert not [name for name in imported_by("skdist._metrics") if name.startswith(back_ends)]
