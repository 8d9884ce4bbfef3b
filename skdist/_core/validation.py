"""From a call's arguments to its problem, under SciPy's conventions or scikit-learn's."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._core.problem import Problem
from skdist._core.results import dtype_of_out
from skdist._inputs import convert
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.operand import Operand
from skdist._inputs.tensors import as_constant, check_partners
from skdist._metrics import PRECOMPUTED, find_spec
from skdist._metrics.spec import MetricSpec, Params
from skdist._utils.options import Options


def _pose(
    metric: Any,
    spec: MetricSpec,
    params: Params,
    x: Operand,
    y: Operand,
    options: Options,
    out: Any,
    sklearn: bool,
) -> Problem:
    spec.check_names(params)
    if params:
        refuse_dask(f"The metric {spec.name!r}", "", **params)
    if params and not spec.takes_any_rows:
        params = {name: as_constant(value, name) for name, value in params.items()}
    dtype = dtype_of_out(out, options.dtype)
    if dtype is None:
        dtype = convert.default_dtype(x, x if spec is PRECOMPUTED else y)
    if y is x or not spec.fits_on_both:
        fits_on: tuple[Operand, ...] = (y,)
    else:
        fits_on = () if sklearn else (x, y)
    batch = convert.broadcast_batch(x, y)
    return Problem(spec, params, x, y, batch, dtype, options, sklearn, fits_on, given_metric=metric)


def _admit(problem: Problem, operands: list[Operand]) -> None:
    """Make every error surface before any work, the cheap ones first."""
    if problem.spec.fitter is None:
        _ = problem.metric
    for operand in operands:
        problem.spec.check_values(operand, problem.params)


def refuse_precomputed(spec: MetricSpec) -> None:
    if spec is PRECOMPUTED:
        raise ValueError(
            "metric='precomputed' has no meaning here. It works in pairwise_distances, its "
            "chunked and argmin forms, kneighbors and radius_neighbors."
        )


def pose_scipy(
    inputs: dict[str, Any], metric: Any, params: Params, options: Options, out: Any = None
) -> Problem:
    """Bind one or two named inputs under SciPy's conventions."""
    spec = find_spec(metric)
    refuse_precomputed(spec)
    check_partners(*inputs.values())
    operands = [
        convert.as_operand(
            value, name, batched=True, any_rows=spec.takes_any_rows, tables=spec.takes_tables
        )
        for name, value in inputs.items()
    ]
    operands = convert.as_alike(operands)
    convert.check_compatible(operands[0], operands[-1])
    problem = _pose(metric, spec, params, operands[0], operands[-1], options, out, sklearn=False)
    _admit(problem, operands)
    return problem


def pose_sklearn(
    X: Any,
    Y: Any,
    metric: Any,
    params: Params,
    options: Options,
    out: Any = None,
    ensure_all_finite: Any = True,
    names: tuple[str, str] = ("X", "Y"),
) -> Problem:
    """Bind ``X`` and perhaps ``Y`` under scikit-learn's conventions."""
    if not isinstance(ensure_all_finite, (bool, np.bool_)) and ensure_all_finite != "allow-nan":
        raise ValueError(
            f"ensure_all_finite must be True, False or 'allow-nan', got {ensure_all_finite!r}."
        )
    spec = find_spec(metric)
    check_partners(X, Y)
    inputs = list(zip(names, [X] if Y is None or Y is X else [X, Y]))
    operands = [
        convert.as_operand(
            value, name, batched=False, any_rows=spec.takes_any_rows, tables=spec.takes_tables
        )
        for name, value in inputs
    ]
    operands = convert.as_alike(operands)
    x, y = operands[0], operands[-1]
    for operand in operands:
        convert.check_not_empty(operand)
    if spec is not PRECOMPUTED:
        convert.check_compatible(x, y)
    elif x.n_features == y.n_rows:
        operands = [x]
    else:
        raise ValueError(
            "Precomputed metric requires shape (n_queries, n_indexed), square if there is no Y. "
            f"Got {x.shape} for {y.n_rows} indexed."
        )
    problem = _pose(metric, spec, params, x, y, options, out, sklearn=True)
    allow_nan = spec.allows_nan or ensure_all_finite == "allow-nan"
    for operand in operands if ensure_all_finite else ():
        if not operand.is_surely_finite(problem.dtype, options.n_jobs):
            convert.check_finite(operand, problem.dtype, allow_nan, options.n_jobs)
    problem.may_hold_nan = not ensure_all_finite or allow_nan
    problem.ensure_all_finite = ensure_all_finite
    _admit(problem, operands)
    return problem
