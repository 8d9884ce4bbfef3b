"""Expressions as CUDA C++. The loops are in src/, and this module writes what goes inside them.

Rendered code relies on a few names: ``param_buffer`` holds the parameters, ``x`` and ``y`` are the
two rows, ``feature`` is the position along them, and ``sums`` holds the running reductions.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from skdist_kernels.expression import REDUCTIONS, X_WORD, Y_WORD, Expr, X, Y, reductions, walk
from skdist_kernels.formula import Formula, Parameters

PAIR = "ParamBuffer<Real> param_buffer, Row<const Element> x, Row<const Element> y"
"""The parameters of a C++ function of two whole rows."""

AT_FEATURE = {X: "x[feature]", X_WORD: "x[feature]", Y: "y[feature]", Y_WORD: "y[feature]"}
"""The text of each row's leaves, inside a loop over the features."""

# In each template, {f} is the suffix of the C library's float32 functions.
_OPERATIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "!{0}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "where": "{0} ? {1} : {2}",
    "minimum": "minimum({0}, {1})",
    "maximum": "maximum({0}, {1})",
    "abs": "fabs{f}({0})",
    "round": "rint{f}({0})",
    "floor": "floor{f}({0})",
    "sqrt": "sqrt{f}({0})",
    "log": "log{f}({0})",
    "log1p": "log1p{f}({0})",
    "exp": "exp{f}({0})",
    "expm1": "expm1{f}({0})",
    "atan": "atan{f}({0})",
    "sin": "sin{f}({0})",
    "cos": "cos{f}({0})",
    "pow": "pow{f}({0}, {1})",
    "fmod": "fmod{f}({0}, {1})",
    "copysign": "copysign{f}({0}, {1})",
    "popcount": "__popc({0})",
    "to_float": "Real({0})",
}
_TYPES = {"float": "Real", "bool": "bool", "word": "int"}


class Scope:
    """A piece of C++ that is being written, and the nodes whose values it has named so far.

    Attributes
    ----------
    dtype : numpy.dtype
        The dtype of the arithmetic, which the C++ calls ``Real``.
    parameters : Parameters
        The layout of ``param_buffer``.
    known : dict
        The text that stands for each node in the innermost open block.
    """

    def __init__(self, dtype: np.dtype, parameters: Parameters) -> None:
        self.dtype = dtype
        self.parameters = parameters
        self.known: dict[Expr, str] = {}
        self._lines: list[str] = []
        self._depth = 0
        self._name_counter = itertools.count()

    @property
    def text(self) -> str:
        return "\n".join(self._lines)

    def write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def define_constant(self, name: str, value: int | bool) -> None:
        """Write a constant that the loop in src/ reads at compile time."""
        if isinstance(value, bool):
            self.write(f"constexpr bool {name} = {'true' if value else 'false'};")
        else:
            self.write(f"constexpr int {name} = {value};")

    @contextmanager
    def block(
        self, head: str, given: Mapping[Expr, str] | None = None, tail: str = ""
    ) -> Iterator[None]:
        """Write ``head { ... } tail``. The nodes in ``given`` are known between the braces.

        Whatever is computed between the braces is forgotten after them.
        """
        outer_known = self.known
        self.write(head + " {")
        self.known = {**outer_known, **(given or {})}
        self._depth += 1
        yield
        self._depth -= 1
        self.known = outer_known
        self.write("}" + tail)

    def evaluate(self, root: Expr) -> str:
        """Write the statements that compute ``root``, and return the name of its value.

        Its rows and its reductions must be known already.
        """
        for node in walk([root], self.known.__contains__):
            if node not in self.known:
                name = f"v{next(self._name_counter)}"
                self.write(f"const {type_of(node)} {name} = {self._render(node)};")
                self.known[node] = name
        return self.known[root]

    def _render(self, node: Expr) -> str:
        """Return the C++ expression for a node whose arguments are known."""
        scalars = self.parameters.scalars
        if node.op == "scalar":
            return f"param_buffer.values[{scalars.index(node)}]"
        if node.op == "vector":
            n_earlier_vectors = self.parameters.vectors.index(node)
            start = f"{len(scalars)} + {n_earlier_vectors} * param_buffer.n_features"
            return f"param_buffer.values[{start} + feature]"
        if isinstance(node.label, float):
            return self._render_constant(node.label)
        arguments = [self.known[argument] for argument in node.args]
        suffix = "f" if self.dtype == np.float32 else ""
        return _OPERATIONS[node.op].format(*arguments, f=suffix)

    def _render_constant(self, value: float) -> str:
        with np.errstate(over="ignore", under="ignore"):
            rounded = float(self.dtype.type(value))
        if math.isnan(rounded):
            return "not_a_number<Real>()"
        if math.isinf(rounded):
            return "infinity<Real>()" if rounded > 0 else "-infinity<Real>()"
        return f"Real({rounded!r})"

    def declare_sums(self, name: str, nodes: Sequence[Expr]) -> None:
        """Write a struct with the reducers r0, r1, ..., one for each of some reductions."""
        with self.block(f"struct {name}", tail=";"):
            for index, node in enumerate(nodes):
                self.write(f"{_reducer(node)} r{index};")
            with self.block(f"void merge(const {name}& run)"):
                for index in range(len(nodes)):
                    self.write(f"r{index}.add(run.r{index}.value);")

    def add_terms(self, nodes: Sequence[Expr]) -> None:
        """Write the statements that add one feature's term of each reduction to ``sums``."""
        for index, node in enumerate(nodes):
            (term,) = node.args
            if term.op == "mul" and _reducer(node) == "Sum<Real>":
                left = self.evaluate(term.args[0])
                right = self.evaluate(term.args[1])
                self.write(f"sums.r{index}.add_product({left}, {right});")
            else:
                self.write(f"sums.r{index}.add({self.evaluate(term)});")

    def reduce(self, roots: Sequence[Expr], team: str = "Team()") -> None:
        """Write the passes over the rows that make every reduction in ``roots`` known.

        A reduction may read the result of another, so each level of nesting takes one pass.
        ``team`` names the threads that share the rows. By default each thread works alone.
        """
        while True:
            ready = self._ready_reductions(roots)
            if not ready:
                return
            number = next(self._name_counter)
            sums_type = f"Pass{number}"
            result = f"pass{number}"
            self.declare_sums(sums_type, ready)
            head = (
                f"const auto {result} = reduce<{sums_type}>(param_buffer.n_features, {team}, "
                f"[&]({sums_type}& sums, Index feature)"
            )
            with self.block(head, AT_FEATURE, tail=");"):
                self.add_terms(ready)
            self.known |= results_in(result, ready)

    def _ready_reductions(self, roots: Sequence[Expr]) -> list[Expr]:
        """Return the reductions that are not known yet, but read only known ones."""
        ready = []
        for node in walk(roots, self.known.__contains__):
            if node.op not in REDUCTIONS or node in self.known:
                continue
            if all(inner in self.known for inner in reductions(node.args)):
                ready.append(node)
        return ready

    def reduce_and_evaluate(self, root: Expr) -> str:
        """Return the name of an expression that has one value for the whole rows."""
        self.reduce([root])
        return self.evaluate(root)

    def define_pair_value(self, name: str, formula: Formula) -> None:
        """Write a function that gives ``formula`` for one pair, from its fallback if need be."""
        fallback_name = f"{name}_fallback"
        if formula.fallback:
            self.define_pair_value(fallback_name, formula.fallback)
        with self.block(f"__noinline__ Real {name}({PAIR})"):
            # The first guard is always tested, so its sums share the pass of the value.
            self.reduce([formula.value, *formula.guards[:1]])
            value = self.evaluate(formula.value)
            if formula.fallback is None:
                self.write(f"return {value};")
                return
            for guard in formula.guards:
                self.write(f"if ({self.reduce_and_evaluate(guard)}) return {value};")
            self.write(f"return {fallback_name}(param_buffer, x, y);")


def type_of(node: Expr) -> str:
    """Return the C++ type of a node's value."""
    return _TYPES[node.kind]


def results_in(sums: str, nodes: Sequence[Expr]) -> dict[Expr, str]:
    """Return the text of each reduction's result in ``sums``, a struct from ``declare_sums``."""
    return {node: f"{type_of(node)}({sums}.r{index}.value)" for index, node in enumerate(nodes)}


def _reducer(node: Expr) -> str:
    """Return the struct of src/reductions.cuh that computes a reduction."""
    if node.op == "max":
        return "LargestSize<Real>" if node.args[0].op == "abs" else "Largest<Real>"
    if node.kind == "word":
        return "Sum<int>"
    if len(node.sides) == 2:
        return "Sum<Real>"
    # A row's own sum is cheap, and its error would be shared by every pair that the row is in.
    return "Sum<double>"
