"""PyTorch's private names stand in one file."""

import ast
import re
from pathlib import Path

import pytest

import skdist
import skdist_kernels
from skdist._ops.pytorch import compat

PRIVATE = re.compile(r"_(?!_)\w+|_\w*[^_]")
PRIVATE_MODULE = re.compile(r"(func)?torch(\.\w+)*\._\w+(\.\w+)*")
SOURCES = [
    path for each in (skdist, skdist_kernels) for path in Path(each.__file__).parent.rglob("*.py")
]


def private_names(source):
    """Find the underscored attributes that a module reads but does not define, and imports."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    names = {node.attr for node in attributes}
    modules = {node.value for node in nodes if isinstance(node, ast.Constant)}
    for node in nodes:
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            names.add(str(getattr(node.args[1], "value", "")))
    found = {name for name in names - own if PRIVATE.fullmatch(name)}
    return found | {name for name in modules if PRIVATE_MODULE.fullmatch(str(name))}


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.f()",
        "sys.modules['torch']._C",
        "forward_ad._current_level",
        "tensor._version",
        "getattr(torch, '_C')",
        "import torch._dynamo",
        "from torch._functorch.utils import f",
        "from torch.autograd import _functions",
        "'torch._dynamo' in sys.modules",
    ],
)
def test_each_way_to_use_a_private_name_is_seen(source):
    assert private_names(source)


def test_only_compat_uses_pytorchs_private_names():
    # These belong to named tuples, and the last to skdist's own Metric.
    not_pytorchs = {"_replace", "_asdict", "_parameters"}
    users = set()
    for path in SOURCES:
        names = private_names(path.read_text(encoding="utf-8")) - not_pytorchs
        is_adapter = path.parent.name == "pytorch" or path.name == "torch.py"
        if not is_adapter:  # It cannot import PyTorch, but could reach it through sys.modules.
            names = {name for name in names if name == "_C" or "torch" in name}
        if names:
            users.add(path)
    assert users == {Path(compat.__file__)}
