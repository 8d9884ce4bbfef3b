"""The user's own metrics."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from skdist._metrics.parameters import as_floats
from skdist._metrics.spec import (
    BoundFunction,
    BoundMetric,
    Context,
    KernelValues,
    MetricSpec,
    Params,
    unknown_parameter,
)
from skdist_kernels.expression import (
    Expr,
    X,
    Y,
    apply,
    scalar,
    substitute,
    vector,
    walk,
    with_numbers_as_scalars,
)
from skdist_kernels.formula import Formula
from skdist_kernels.tracing import trace

_FORMAT = 1
"""The version of the layout in which a ``Metric`` is pickled."""

_NAMED_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def _parameter_names(term: Callable[..., Any]) -> list[str]:
    """Return the names of the arguments that follow the two values and have no default."""
    try:
        arguments = list(inspect.signature(term).parameters.values())
    except ValueError:  # A ufunc has no signature.
        return []
    return [
        argument.name
        for argument in arguments[2:]
        if argument.default is argument.empty and argument.kind in _NAMED_KINDS
    ]


def _trace_term(term: Callable[..., Any], parameter_names: list[str]) -> Expr:
    """Call ``term`` on placeholders, with a scalar for each parameter, and return what it did."""

    def by_position(x: object, y: object, *values: object) -> object:
        return term(x, y, **dict(zip(parameter_names, values, strict=True)))

    scalars = [scalar(name) for name in parameter_names]
    return trace(by_position, X, Y, *scalars)


class Metric:
    """A metric of your own that runs like a built-in one.

    The distance is ``finish(reduce(term(x[k], y[k]) for each feature k))``. The functions are
    called once, on placeholders, and what they do is compiled. So the metric is vectorised, runs
    on a GPU and in neighbour search, has a gradient, and pickles even if it is made of lambdas.

    Parameters
    ----------
    term : callable
        A function of one number from each row. It may use arithmetic, comparisons,
        ``np.where``, ``np.clip`` and NumPy's element-wise functions, but not ``if``. A further
        argument with no default becomes a parameter of the metric, which a call gives as a
        number or as one number for each feature.
    reduce : {"sum", "max"}, default="sum"
        How the terms are combined.
    finish : callable, default=None
        A function of the combined terms, under the same rules.
    name : str, default=None
        The name in messages.

    Examples
    --------
    >>> import numpy as np
    >>> from skdist import Metric, cdist
    >>> lorentzian = Metric(lambda x, y: np.log1p(abs(x - y)), name="lorentzian")
    >>> cdist([[0, 0]], [[1, 3]], lorentzian).round(3)
    array([[2.079]])
    >>> huber = Metric(lambda x, y, cap: np.minimum(abs(x - y), cap))
    >>> cdist([[0, 0]], [[1, 3]], huber, cap=2)
    array([[3.]])
    """

    def __init__(
        self,
        term: Callable[..., Any],
        *,
        reduce: str = "sum",
        finish: Callable[[Any], Any] | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(term):
            raise TypeError(f"term must be a function of two numbers, got {term!r}.")
        if finish is not None and not callable(finish):
            raise TypeError(f"finish must be a function of one number or None, got {finish!r}.")
        if not isinstance(reduce, str) or reduce not in ("sum", "max"):
            raise ValueError(f"reduce must be 'sum' or 'max', got {reduce!r}.")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string or None, got {name!r}.")
        self._name = name
        # The formula alone would not show a parameter that the term ignores.
        self._parameters = _parameter_names(term)
        reduced = apply(reduce, _trace_term(term, self._parameters))
        self._value = reduced if finish is None else trace(finish, reduced)

    def __repr__(self) -> str:
        try:
            return f"Metric({self._name or self._value})"
        except RecursionError:
            return "Metric(a formula too long to print)"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Metric) and self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(self._value)

    def __getstate__(self) -> dict[str, Any]:
        """Return plain data: the nodes in order, each naming its arguments by position."""
        position_of = {node: position for position, node in enumerate(walk([self._value]))}
        nodes = []
        for node in position_of:
            argument_positions = [position_of[argument] for argument in node.args]
            nodes.append((node.op, node.kind, node.label, argument_positions))
        return {
            "format": _FORMAT,
            "name": self._name,
            "parameters": self._parameters,
            "nodes": nodes,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise ValueError("This Metric was saved by a newer skdist. Upgrade skdist to load it.")
        nodes: list[Expr] = []
        for op, kind, label, argument_positions in state["nodes"]:
            arguments = [nodes[position] for position in argument_positions]
            nodes.append(Expr(op, *arguments, kind=kind, label=label))
        self._value = nodes[-1]
        self._name = state["name"]
        self._parameters = state["parameters"]


def _check_traced_params(metric: Metric, params: Params, n_features: int) -> KernelValues:
    """Return each parameter of a traced metric as one float, or as a float for each feature."""
    for name in params:
        if name not in metric._parameters:
            raise unknown_parameter(name, repr(metric), metric._parameters)
    for name in metric._parameters:
        if name not in params:
            raise TypeError(f"The metric {metric!r} needs the parameter {name!r}.")
    values = {name: as_floats(name, value) for name, value in params.items()}
    for name, value in values.items():
        if value.shape not in ((), (n_features,)):
            raise ValueError(
                f"{name} must be a number or have shape ({n_features},), got shape {value.shape}."
            )
    return values


def traced_spec(metric: Metric) -> MetricSpec:
    """Make the record of a ``Metric``, about whose formula nothing is assumed."""

    def build(context: Context, /, **params: Any) -> BoundMetric:
        values = _check_traced_params(metric, params, context.n_features)
        # Each parameter was traced as a scalar, but this call may give one value a feature.
        vectors = {scalar(name): vector(name) for name, value in values.items() if value.ndim}
        expression, constants = with_numbers_as_scalars(substitute(metric._value, vectors))
        return BoundMetric(Formula(expression), values | constants)

    return MetricSpec(
        repr(metric),
        build,
        symmetric=False,
        zero_diagonal=False,
        signed=True,
        nan_cause="the metric's formula gave it",
    )


def function_spec(function: Callable[..., Any]) -> MetricSpec:
    """Make the record of a function of two rows, written in Python or compiled by numba."""
    is_compiled_by_numba = hasattr(function, "py_func")

    def build(context: Context, /, **params: Any) -> BoundFunction:
        return BoundFunction(function, params)

    return MetricSpec(
        getattr(function, "__name__", repr(function)),
        build,
        symmetric=False,
        zero_diagonal=False,
        signed=True,
        differentiable=False,
        is_function=True,
        takes_any_rows=not is_compiled_by_numba,
        nan_cause="the metric's function returned it",
    )


# Pickles name the class by this, so that it can move between private modules.
Metric.__module__ = "skdist"
