"""The expressions that a metric is written in.

There is one node type. Renderers and derivatives are tables over its ``op``:

leaves      ``x``, ``y`` (one feature of each row), ``vector`` (a parameter with a value for each
            feature), ``scalar`` (a parameter with one value), ``constant``
arithmetic  ``add sub mul div neg abs copysign sqrt minimum maximum round floor fmod``
elementary  ``log log1p exp expm1 atan sin cos pow``
logic       ``lt le eq ne and or not where``
words       ``and xor add sub popcount to_float``, on 32-bit integers
reductions  ``sum``, ``max``, over the features

``minimum``, ``maximum`` and ``max`` keep NaN. ``round`` goes to the nearest even integer.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

Kind = Literal["float", "bool", "word"]
REDUCTIONS = ("sum", "max")

# These labels let a renderer take a cheaper form. `with_rough_ends` and `with_shared_division` set
# them, and say what the two limits mean.
ROUGH_ENDS = "rough ends"
MAX_ROUGH_POWER = 1000
SHARED_DIVISION = "shared division"
MAX_SHARED_DIVISOR = 2.0**120

_MAX_MULTIPLIED_POWER = 8
"""Up to this exponent, a few products and a root are faster than a logarithm."""
_HASH_DIGITS = 15
"""So many hexadecimal digits of a digest fit into Python's hash."""
_DIGEST_DIGITS = 24
"""With these 96 bits, two different kernels never share a name by chance."""


class Expr:
    """An immutable node. Two nodes are equal when they spell the same computation.

    Attributes
    ----------
    op, args : the operation, and the nodes that it is applied to.
    kind : whether the value is a float, a truth or a 32-bit word.
    label : the value of a constant, the name of a parameter, or a hint to the renderer.
    digest : a name for the computation, which is the same in every process.
    sides : which of the two rows, "x" and "y", the value depends on.
    per_feature : whether the node has a value for each feature, or one for the whole row.
    """

    __slots__ = ("_hash", "args", "digest", "kind", "label", "op", "per_feature", "sides")

    def __init__(
        self, op: str, *args: Expr, kind: Kind = "float", label: str | float | None = None
    ) -> None:
        self.op = op
        self.args = args
        self.kind = kind
        self.label = label

        is_row = op in ("x", "y")
        own_sides = frozenset([op]) if is_row else frozenset()
        self.sides: frozenset[str] = own_sides.union(*(arg.sides for arg in args))
        maps_features = op not in REDUCTIONS and any(arg.per_feature for arg in args)
        self.per_feature: bool = is_row or op == "vector" or maps_features
        self.digest: str = digest_of(op, kind, label, *(arg.digest for arg in args))
        self._hash = int(self.digest[:_HASH_DIGITS], 16)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.digest == other.digest

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        if self.args:
            return f"{self.op}({', '.join(map(repr, self.args))})"
        return self.op if self.label is None else str(self.label)

    def __add__(self, other: Term) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Term) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Term) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Term) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Term) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Term) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Term) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Term) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return self if self.op == "abs" else apply("abs", self)

    def __lt__(self, other: Term) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Term) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Term) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Term) -> Expr:
        return apply("le", other, self)

    def __and__(self, other: Expr) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Expr) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Expr) -> Expr:
        return apply("xor", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def eq(self, other: Term) -> Expr:
        """Compare values, where ``==`` compares nodes."""
        return apply("eq", self, other)

    def ne(self, other: Term) -> Expr:
        """True for unequal values, and so for NaN."""
        return apply("ne", self, other)


Term = Expr | float


def digest_of(*parts: object) -> str:
    """Return a name for ``parts`` that is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_DIGEST_DIGITS]


def as_expr(term: Term) -> Expr:
    return term if isinstance(term, Expr) else Expr("constant", label=float(term))


def apply(op: str, *terms: Term) -> Expr:
    """Return the node for an operation. It mostly has the kind of its last argument."""
    args = [as_expr(term) for term in terms]
    kind: Kind = args[-1].kind
    if op in ("lt", "le", "eq", "ne"):
        kind = "bool"
    elif op == "to_float":
        kind = "float"
    return Expr(op, *args, kind=kind)


# One feature of each of the two rows, as a float and as a word of packed bits.
X = Expr("x")
Y = Expr("y")
X_WORD = Expr("x", kind="word")
Y_WORD = Expr("y", kind="word")


def scalar(name: str) -> Expr:
    return Expr("scalar", label=name)


def vector(name: str) -> Expr:
    return Expr("vector", label=name)


def total(term: Term) -> Expr:
    """Return the sum of ``term`` over the features."""
    return apply("sum", term)


def largest(term: Term) -> Expr:
    """Return the maximum over the features. That of an ``abs`` is fastest, and 0 for none."""
    return apply("max", term)


def where(condition: Expr, if_true: Term, if_false: Term) -> Expr:
    return apply("where", condition, if_true, if_false)


def sqrt(term: Term) -> Expr:
    return apply("sqrt", term)


def log(term: Term) -> Expr:
    return apply("log", term)


def with_rough_ends(node: Expr) -> Expr:
    """Let a ``log``, ``exp`` or ``pow`` skip its special cases, which take a third of its time.

    The logarithm is then right for positive normal numbers alone. The other two may give 0 for a
    result near the bottom of the range, and infinity for one near the top. The power, whose
    exponent must lie between 1 and ``MAX_ROUGH_POWER``, may also give infinity for NaN.
    """
    return Expr(node.op, *node.args, label=ROUGH_ENDS)


def with_shared_division(quotient: Expr) -> Expr:
    """Let a float64 sum of such quotients bring several onto one denominator, and divide once.

    No divisor, nor its reciprocal, may exceed ``MAX_SHARED_DIVISOR``. No quotient may exceed 1
    or be negative.
    """
    return Expr(quotient.op, *quotient.args, label=SHARED_DIVISION)


def square(term: Expr) -> Expr:
    return term * term


def isnan(term: Expr) -> Expr:
    return term.ne(term)


def at_most(term: Expr, ceiling: Term) -> Expr:
    """Lower ``term`` to ``ceiling``. That takes one instruction, and a NaN ``term`` stays NaN."""
    return where(term > ceiling, ceiling, term)


def at_least(term: Expr, floor: Term) -> Expr:
    return where(term < floor, floor, term)


def count_bits(word: Expr) -> Expr:
    """Return the number of set bits in ``word``, summed over the features."""
    return apply("to_float", total(apply("popcount", word)))


def is_multiplied_out(exponent: float) -> bool:
    """Whether :func:`power` needs no logarithm for this exponent."""
    return 0 < exponent <= _MAX_MULTIPLIED_POWER and (2 * exponent) % 1 == 0


def power(base: Expr, exponent: Term) -> Expr:
    """Return ``base ** exponent``. Only a small whole exponent allows a negative base."""
    if isinstance(exponent, Expr) or not is_multiplied_out(exponent):
        return apply("pow", base, exponent)
    if exponent == 0.5:
        return sqrt(base)
    if exponent == 1:
        return base
    if exponent % 1:
        return power(base, exponent - 0.5) * sqrt(base)
    if exponent % 2:
        return power(base, exponent - 1) * base
    return square(power(base, exponent / 2))


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Yield each node once, after its arguments, looking inside none that ``stop`` accepts."""
    seen: set[Expr] = set()

    def visit(node: Expr) -> Iterator[Expr]:
        if node not in seen:
            seen.add(node)
            if stop is None or not stop(node):
                for arg in node.args:
                    yield from visit(arg)
            yield node

    for root in roots:
        yield from visit(root)


def outermost(roots: Iterable[Expr], accept: Callable[[Expr], bool]) -> list[Expr]:
    """Return the accepted nodes that are reached without passing through another."""
    return [node for node in walk(roots, accept) if accept(node)]


def reductions(roots: Iterable[Expr]) -> list[Expr]:
    """Return the outermost reductions."""
    return outermost(roots, lambda node: node.op in REDUCTIONS)


def substitute(root: Expr, replacements: dict[Expr, Expr]) -> Expr:
    """Return ``root`` with some nodes replaced. Nothing is replaced inside a replacement."""
    rebuilt = dict(replacements)
    for node in walk([root], replacements.__contains__):
        if node not in rebuilt:
            args = (rebuilt[arg] for arg in node.args)
            rebuilt[node] = Expr(node.op, *args, kind=node.kind, label=node.label)
    return rebuilt[root]


def with_numbers_as_scalars(root: Expr) -> tuple[Expr, dict[str, float]]:
    """Return ``root`` with a scalar for each use of a constant, and their values.

    Expressions that differ only in their numbers then share a kernel. Each use has its own scalar,
    as two numbers may be equal by chance.
    """
    values: dict[str, float] = {}

    def lifted(node: Expr) -> Expr:
        if not isinstance(node.label, float):
            return rebuilt[node]
        name = f"#{len(values)}"
        values[name] = node.label
        return scalar(name)

    rebuilt: dict[Expr, Expr] = {}
    for node in walk([root]):
        rebuilt[node] = Expr(node.op, *map(lifted, node.args), kind=node.kind, label=node.label)
    return lifted(root), values


_COSTS = {"div": 6, "sqrt": 8, "pow": 45, "sin": 200, "cos": 200, "fmod": 200, "popcount": 6}
_COSTS |= dict.fromkeys(("log", "log1p", "exp", "expm1", "atan"), 25)
"""About how many simple instructions each slow operation is worth. All others count as one."""


def cost(roots: Iterable[Expr], given: Iterable[Expr] = ()) -> int:
    """Estimate the vector instructions that ``roots`` take, once the ``given`` nodes are known."""
    known = set(given)
    nodes = walk(roots, known.__contains__)
    return sum(_COSTS.get(node.op, 1) for node in nodes if node.args and node not in known)
