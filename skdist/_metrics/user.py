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
    MetricSpec,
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


def _extra_arguments(term: Callable[..., Any]) -> list[str]:
    try:
        parameters = list(inspect.signature(term).parameters.values())
    except ValueError:  # A ufunc has no signature.
        return []
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [
        each.name for each in parameters[2:] if each.default is each.empty and each.kind in named
    ]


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
        extra = _extra_arguments(term)
        traced = trace(
            lambda x, y, *values: term(x, y, **dict(zip(extra, values, strict=True))),
            *(X, Y, *map(scalar, extra)),
        )
        value = apply(reduce, traced)
        self._value = value if finish is None else trace(finish, value)
        # The formula alone would not show a parameter that the term ignores.
        self._name, self._parameters = name, extra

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
        """Plain data: the nodes in order, each naming its arguments by position."""
        places = {node: place for place, node in enumerate(walk([self._value]))}
        nodes = [(n.op, n.kind, n.label, [places[arg] for arg in n.args]) for n in places]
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
        for op, kind, label, places in state["nodes"]:
            nodes.append(Expr(op, *(nodes[place] for place in places), kind=kind, label=label))
        self._value, self._name, self._parameters = nodes[-1], state["name"], state["parameters"]


def traced_spec(metric: Metric) -> MetricSpec:
    name, names = repr(metric), metric._parameters

    def build(context: Context, /, **params: Any) -> BoundMetric:
        for given in params.keys() - set(names):
            raise unknown_parameter(given, name, names)
        for needed in set(names) - params.keys():
            raise TypeError(f"The metric {name} needs the parameter {needed!r}.")
        values = {key: as_floats(key, value) for key, value in params.items()}
        for key, value in values.items():
            if value.shape not in ((), (context.n_features,)):
                raise ValueError(
                    f"{key} must be a number or have shape ({context.n_features},), "
                    f"got shape {value.shape}."
                )
        vectors = {scalar(key): vector(key) for key, value in values.items() if value.ndim}
        formula, numbers = with_numbers_as_scalars(substitute(metric._value, vectors))
        return BoundMetric(Formula(formula), {**values, **numbers})

    cause = "the metric's formula gave it"
    return MetricSpec(
        name, build, symmetric=False, zero_diagonal=False, signed=True, nan_cause=cause
    )


def function_spec(function: Callable[..., Any]) -> MetricSpec:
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
        takes_any_rows=not hasattr(function, "py_func"),
        nan_cause="the metric's function returned it",
    )


# Pickles name the class by this, so that it can move between private modules.
Metric.__module__ = "skdist"
