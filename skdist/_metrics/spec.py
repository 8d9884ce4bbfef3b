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
"""The parameters of a metric, by name. A user may pass any object as one."""

KernelValues = dict[str, Any]
"""The number or the array for each scalar and vector that a formula reads, by name."""

_MAX_FLOAT32_STEEPNESS = 40
"""The most by which a float32 gradient may magnify the rounding of its distance.

40 times float32's epsilon of 1.2e-7 is about half of the promised tolerance, 1e-5.
"""


class Context(NamedTuple):
    """The facts about a call on which a metric may depend.

    Attributes
    ----------
    dtype : the dtype of the arithmetic.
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
    """A metric as a function of ``SQUARES``, which opens the expanded form and the prefilter.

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

    ``euclidean``, ``pruning_radius`` and ``guarded`` are optional, and open faster routes.

    Attributes
    ----------
    values : the values of the scalars and vectors that the expressions read.
    euclidean : the metric in terms of the squared euclidean distance, if it has such a form.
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
    """The metric "precomputed", under which the first operand holds the distances already."""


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
    symmetric : whether exchanging the two rows leaves the value as it is.
    zero_diagonal : whether ``pairwise_distances(X)`` sets its diagonal to 0.
    signed : whether a value can be negative.
    differentiable : whether the metric has a gradient.
    allows_nan : whether NaN in the input marks a missing value, and is no error.
    non_negative_input : whether a negative value in the input is an error.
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
        """The names of the metric's parameters: the keyword-only arguments of ``build``."""
        keyword_only = inspect.Parameter.KEYWORD_ONLY
        return tuple(argument.name for argument in self._signature if argument.kind is keyword_only)

    def check_values(self, operand: Operand, params: Params) -> None:
        """Raise or warn if an operand holds values that do not suit the metric."""
        if self.check_input is not None:
            self.check_input(operand, params)
        if not self.non_negative_input:
            return
        lowest, _ = operand.min_max(skip_nan=True)
        if lowest < 0:
            raise ValueError(
                f"Negative values in data: metric={self.name!r} needs non-negative values, but "
                f"{operand.name} holds {lowest}."
            )

    def is_too_steep(self, dtype: np.dtype, params: Params) -> bool:
        """Return whether a gradient has to be worked out in a wider dtype."""
        is_float32 = dtype.itemsize == 4
        return is_float32 and self.steepness(params) > _MAX_FLOAT32_STEEPNESS

    def check_names(self, params: Params) -> None:
        """Raise for a parameter that the metric lacks, unless ``build`` takes any keyword."""
        unknown = [name for name in params if name not in self.parameters]
        if unknown and self._signature[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            raise unknown_parameter(unknown[0], self.name, self.parameters)


def unknown_parameter(name: str, metric: str, known: Sequence[str]) -> TypeError:
    """Make the error for a parameter that is not among the ``known`` ones."""
    hint = f"Its parameters are {', '.join(known)}." if known else "It takes no parameters."
    return TypeError(f"The metric {metric!r} got an unexpected keyword argument {name!r}. {hint}")
