"""What a metric is, before and after it meets its parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from skdist._inputs.operand import Operand
from skdist._metrics.fitting import ParameterFitter
from skdist._metrics.steps import Step
from skdist_kernels.expression import Expr
from skdist_kernels.formula import Formula
from skdist_kernels.lazy import cached_property

Params = Mapping[str, Any]
_MAX_FLOAT32_STEEPNESS = 40
"""Past this, even the last bit of a float32 distance would spoil the gradient."""


class Context(NamedTuple):
    """What a metric may know of the call.

    Attributes
    ----------
    sklearn : whether scikit-learn's conventions hold, and not SciPy's.
    boolean : whether both operands are of dtype bool.
    """

    n_features: int
    dtype: np.dtype
    sklearn: bool = False
    boolean: bool = False


SQUARES = Expr("squares")
"""Stands for the squared euclidean distance between two prepared rows."""


@dataclass(frozen=True)
class Euclidean:
    """Marks a metric that grows with ``SQUARES``, and so has an expanded form and a prefilter.

    Attributes
    ----------
    epilogue : the metric, in terms of ``SQUARES``.
    rooted : whether the epilogue is a square root, which halves the relative error.
    angular : whether it is half of ``SQUARES`` for unit rows, and may err by a share of its root.
    """

    epilogue: Expr
    rooted: bool
    angular: bool = False


@dataclass(frozen=True, eq=False)
class BoundMetric:
    """A metric with its parameters: run ``steps`` on each row, then ``formula`` on each pair.

    The rest is optional, and opens faster routes.

    Attributes
    ----------
    pruning_radius : how far apart, in euclidean terms, prepared rows within ``BOUND`` can be.
        Under periodic boundaries, ``values["box"]``, it holds for their nearest images.
    guarded : a faster form for large matrices on the CPU, with ``formula`` as its fallback.
    """

    formula: Formula
    values: Params = field(default_factory=dict)
    steps: tuple[Step, ...] = ()
    euclidean: Euclidean | None = None
    pruning_radius: Expr | None = None
    guarded: Formula | None = None

    @property
    def is_periodic(self) -> bool:
        return self.pruning_radius is not None and "box" in self.values


@dataclass(frozen=True)
class BoundFunction:
    """A function of two rows, its keyword arguments, and whether it takes ``y`` before ``x``."""

    function: Callable[..., Any]
    params: Params
    exchanged: bool = False


@dataclass(frozen=True)
class BoundPrecomputed:
    """The first operand is the matrix."""


AnyBoundMetric = BoundMetric | BoundFunction | BoundPrecomputed


@dataclass(frozen=True)
class MetricSpec:
    """The record that defines a metric.

    Attributes
    ----------
    build : ``build(context, *, parameter=default, ...)`` checks the parameters and binds them.
    definition : the formula for rows x and y, as the manual's table prints it.
    fitter : ``fitter(operands, params)`` gives ``params`` with the missing ones estimated.
    fits_on_both : whether ``cdist`` estimates from both operands, and not the second alone.
    samples_references : whether the metric has a ``Whiten`` step, whose centre needs a sample.
    check_input : ``check_input(operand, params)`` raises or warns about unsuitable values.
    checks_dtype_only : ``checks_dtype_only(params)`` says that ``check_input`` reads no value.
    encode : ``encode(x, y, dtype, params)`` gives the operands that the metric is to read.
    steepness : ``steepness(params)`` is how many times a gradient magnifies rounding errors.
    zero_diagonal : whether ``pairwise_distances(X)`` sets its diagonal to 0.
    signed : whether a value can be negative.
    is_function : whether it is a function of two rows, which has no formula.
    takes_any_rows : whether rows may be anything, and not only numbers.
    takes_tables : whether columns may hold times and categories.
    nan_cause : what makes a result NaN when the input is finite, if anything can.
    """

    name: str
    build: Callable[..., AnyBoundMetric]
    aliases: tuple[str, ...] = ()
    definition: str = ""
    fitter: ParameterFitter | None = None
    fits_on_both: bool = True
    samples_references: bool = False
    check_input: Callable[[Operand, Params], None] | None = None
    checks_dtype_only: Callable[[Params], bool] = lambda params: False
    encode: Callable[[Operand, Operand, np.dtype, Params], tuple[Operand, Operand]] | None = None
    steepness: Callable[[Params], float] = lambda params: 1
    symmetric: bool = True
    zero_diagonal: bool = True
    signed: bool = False
    differentiable: bool = True
    allows_nan: bool = False
    non_negative_input: bool = False
    is_function: bool = False
    takes_any_rows: bool = False
    takes_tables: bool = False
    nan_cause: str | None = None

    @cached_property
    def _signature(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.build).parameters.values())

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(each.name for each in self._signature if each.kind is each.KEYWORD_ONLY)

    def check_values(self, operand: Operand, params: Params) -> None:
        if self.check_input is not None:
            self.check_input(operand, params)
        if self.non_negative_input and (lowest := operand.min_max(skip_nan=True)[0]) < 0:
            raise ValueError(
                f"Negative values in data: metric={self.name!r} needs non-negative values, but "
                f"{operand.name} holds {lowest}."
            )

    def is_too_steep(self, dtype: np.dtype, params: Params) -> bool:
        """Whether a gradient has to be worked out in a wider dtype."""
        return dtype.itemsize == 4 and self.steepness(params) > _MAX_FLOAT32_STEEPNESS

    def check_names(self, params: Params) -> None:
        unknown = [name for name in params if name not in self.parameters]
        if unknown and self._signature[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            raise unknown_parameter(unknown[0], self.name, self.parameters)


def unknown_parameter(name: str, metric: str, known: Sequence[str]) -> TypeError:
    own = f"Its parameters are {', '.join(known)}." if known else "It takes no parameters."
    return TypeError(f"The metric {metric!r} got an unexpected keyword argument {name!r}. {own}")
