"""Expressions as CUDA C++. The loops are in src/; this writes what goes inside them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from skdist_kernels.expression import REDUCTIONS, X_WORD, Y_WORD, Expr, X, Y, reductions, walk
from skdist_kernels.formula import Formula, Parameters

LEAVES = {"x": (X, X_WORD), "y": (Y, Y_WORD)}
PAIR = "ParamBuffer<Real> param_buffer, Row<const Element> x, Row<const Element> y"
"""The parameters of a function of two whole rows."""

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_LIBRARY = {
    op: op for op in ("sqrt", "floor", "log", "log1p", "exp", "expm1", "atan", "sin", "cos")
}
_LIBRARY |= {"abs": "fabs", "round": "rint"}
# {f} is the suffix of the C library's float32 functions.
_OPERATIONS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    **{op: f"{name}{{f}}({{0}})" for op, name in _LIBRARY.items()},
    **{op: f"{op}{{f}}({{0}}, {{1}})" for op in ("pow", "fmod", "copysign")},
    **{op: f"{op}({{0}}, {{1}})" for op in ("minimum", "maximum")},
    "neg": "-{0}",
    "not": "!{0}",
    "where": "{0} ? {1} : {2}",
    "popcount": "__popc({0})",
    "to_float": "Real({0})",
}
_TYPES = {"float": "Real", "bool": "bool", "word": "int"}


class Scope:
    """The statements of a C++ block, and the text that stands for each node known in it."""

    def __init__(self, dtype: np.dtype, parameters: Parameters) -> None:
        self.dtype, self.parameters = dtype, parameters
        self.known: dict[Expr, str] = {}
        self._lines: list[str] = []
        self._depth, self._numbers = 0, itertools.count()

    @property
    def text(self) -> str:
        return "\n".join(self._lines)

    def write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    @contextmanager
    def block(
        self, head: str, given: Mapping[Expr, str] | None = None, tail: str = ""
    ) -> Iterator[None]:
        """Write between braces. What is computed inside is forgotten after them."""
        outer = self.known
        self.write(head + " {")
        self.known, self._depth = {**outer, **(given or {})}, self._depth + 1
        yield
        self.known, self._depth = outer, self._depth - 1
        self.write("}" + tail)

    def evaluate(self, root: Expr) -> str:
        """Name ``root``, whose rows and reductions must be known. Vectors are read at `feature`."""
        for node in walk([root], self.known.__contains__):
            if node not in self.known:
                name = f"v{next(self._numbers)}"
                self.write(f"const {type_of(node)} {name} = {self._render(node)};")
                self.known[node] = name
        return self.known[root]

    def _render(self, node: Expr) -> str:
        scalars, vectors = self.parameters.scalars, self.parameters.vectors
        if node.op == "scalar":
            return f"param_buffer.values[{scalars.index(node)}]"
        if node.op == "vector":
            start = f"{len(scalars)} + {vectors.index(node)} * param_buffer.n_features"
            return f"param_buffer.values[{start} + feature]"
        if isinstance(node.label, float):
            return self._constant(node.label)
        args = (self.known[arg] for arg in node.args)
        return _OPERATIONS[node.op].format(*args, f="f" if self.dtype == np.float32 else "")

    def _constant(self, value: float) -> str:
        with np.errstate(over="ignore", under="ignore"):
            rounded = float(self.dtype.type(value))
        names = {"inf": "infinity<Real>()", "-inf": "-infinity<Real>()"}
        return (names | {"nan": "not_a_number<Real>()"}).get(repr(rounded), f"Real({rounded!r})")

    def declare_sums(self, name: str, nodes: Sequence[Expr]) -> None:
        """Write a struct with a reducer for each reduction."""
        with self.block(f"struct {name}", tail=";"):
            for index, node in enumerate(nodes):
                self.write(f"{_reducer(node)} r{index};")
            with self.block(f"void merge(const {name}& run)"):
                for index in range(len(nodes)):
                    self.write(f"r{index}.add(run.r{index}.value);")

    def add_terms(self, nodes: Sequence[Expr]) -> None:
        """Add one feature's terms to `sums`."""
        for index, node in enumerate(nodes):
            term = node.args[0]
            if term.op == "mul" and _reducer(node) == "Sum<Real>":
                a, b = map(self.evaluate, term.args)
                self.write(f"sums.r{index}.add_product({a}, {b});")
            else:
                self.write(f"sums.r{index}.add({self.evaluate(term)});")

    def reduce(self, roots: Sequence[Expr], team: str = "Team()") -> None:
        """Make the reductions in ``roots`` known, in a pass over `x` and `y` for each level."""

        def is_pending(node: Expr) -> bool:
            return node.op in REDUCTIONS and node not in self.known

        while pending := list(filter(is_pending, walk(roots, self.known.__contains__))):
            ready = [node for node in pending if not any(map(is_pending, reductions(node.args)))]
            number = next(self._numbers)
            self.declare_sums(f"Pass{number}", ready)
            call = (
                f"const auto pass{number} = reduce<Pass{number}>(param_buffer.n_features, {team}, "
            )
            with self.block(f"{call}[&](Pass{number}& sums, Index feature)", AT_FEATURE, ");"):
                self.add_terms(ready)
            self.known |= results_in(f"pass{number}", ready)

    def whole(self, root: Expr) -> str:
        """Name an expression that has one value for the rows `x` and `y`."""
        self.reduce([root])
        return self.evaluate(root)

    def define_pair_value(self, name: str, formula: Formula) -> None:
        """Write a function that gives ``formula`` for one pair, from its fallback if need be."""
        if formula.fallback:
            self.define_pair_value(f"{name}_again", formula.fallback)
        with self.block(f"__noinline__ Real {name}({PAIR})"):
            self.reduce([formula.value, *formula.guards[:1]])
            value = self.evaluate(formula.value)
            if formula.fallback:
                for test in formula.guards:
                    self.write(f"if ({self.whole(test)}) return {value};")
                value = f"{name}_again(param_buffer, x, y)"
            self.write(f"return {value};")


AT_FEATURE = {leaf: f"{side}[feature]" for side, leaves in LEAVES.items() for leaf in leaves}


def type_of(node: Expr) -> str:
    return _TYPES[node.kind]


def results_in(sums: str, nodes: Sequence[Expr]) -> dict[Expr, str]:
    return {node: f"{type_of(node)}({sums}.r{index}.value)" for index, node in enumerate(nodes)}


def _reducer(node: Expr) -> str:
    if node.op == "max":
        return "LargestSize<Real>" if node.args[0].op == "abs" else "Largest<Real>"
    if node.kind == "word":
        return "Sum<int>"
    # A row's own sums are cheap, and their error would be shared by every pair that it is in.
    return "Sum<Real>" if len(node.sides) == 2 else "Sum<double>"
