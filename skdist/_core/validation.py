"""From a call and its inputs to a problem, under SciPy's conventions or scikit-learn's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from skdist._core.binding import result_dtype
from skdist._core.problem import Call, Problem
from skdist._core.references import PreparedReferences
from skdist._core.results import dtype_of_out
from skdist._inputs import convert
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.labels import in_column_order
from skdist._inputs.operand import Operand
from skdist._metrics import PRECOMPUTED, find_spec
from skdist._metrics.spec import MetricSpec


def refuse_precomputed(spec: MetricSpec) -> None:
    if spec is PRECOMPUTED:
        raise ValueError(
            "metric='precomputed' has no meaning here. It works in pairwise_distances, its "
            "chunked and argmin forms, the neighbour searches, pairwise_reduce, the silhouette "
            "and minimum_spanning_tree."
        )


def as_operand_for(spec: MetricSpec, value: Any, name: str, batched: bool = False) -> Operand:
    return convert.as_operand(
        value, name, batched=batched, any_rows=spec.takes_any_rows, tables=spec.takes_tables
    )


def _check_shapes(call: Call, spec: MetricSpec, x: Operand, y: Operand) -> None:
    for operand in (x, y) if call.sklearn else ():
        convert.check_not_empty(operand)
    if spec is not PRECOMPUTED:
        convert.check_compatible(x, y)
    elif x.n_features != y.n_rows:
        raise ValueError(
            "Precomputed metric requires shape (n_queries, n_indexed), square if there is no Y. "
            f"Got {x.shape} for {y.n_rows} indexed."
        )


def _with_plain_params(call: Call, spec: MetricSpec, x: Operand, y: Operand) -> Call:
    """Match labelled parameters to the columns, and drop scikit-learn's precomputed norms."""
    params, columns = dict(call.params), y.columns or x.columns
    if call.sklearn and spec.name in ("euclidean", "sqeuclidean"):
        for name, operand in (("X_norm_squared", x), ("Y_norm_squared", y)):
            norms, n = params.pop(name, None), operand.n_rows
            if norms is not None and np.shape(norms) not in ((n,), (n, 1), (1, n)):
                raise ValueError(
                    f"Incompatible dimensions for {operand.name} of shape {operand.shape} and "
                    f"{name} of shape {np.shape(norms)}. Leave it out, as it is not needed."
                )
    if columns:
        for name, value in params.items():
            params[name] = in_column_order(name, value, columns, may_lack=spec.takes_tables)
    return replace(call, params=params) if columns or len(params) < len(call.params) else call


def make_problem(call: Call, *inputs: Any, out: Any = None) -> Problem:
    """Validate one input or two. Every error surfaces before any work, the cheap ones first."""
    spec, finite, n_jobs = find_spec(call.metric), call.ensure_all_finite, call.options.n_jobs
    if not (finite == "allow-nan" if type(finite) is str else isinstance(finite, bool | np.bool_)):
        raise ValueError(f"ensure_all_finite must be True, False or 'allow-nan', got {finite!r}.")
    prepared = inputs[-1] if isinstance(inputs[-1], PreparedReferences) else None
    if prepared is not None:
        inputs = (*inputs[:-1], prepared.operand)
    if not call.sklearn:
        refuse_precomputed(spec)
    elif inputs[-1] is None or inputs[-1] is inputs[0]:
        inputs = inputs[:1]
    operands = convert.as_alike(
        [as_operand_for(spec, *each, call.batched) for each in zip(inputs, call.names)]
    )
    x, y = operands[0], operands[-1]
    _check_shapes(call, spec, x, y)
    if spec is PRECOMPUTED:  # Y then only counts the columns.
        operands = [x]
    if call.params and not spec.is_function:
        call = _with_plain_params(call, spec, x, y)
    spec.check_names(call.params)
    if call.params:
        refuse_dask(f"The metric {spec.name!r}", "", **call.params)
    dtype = result_dtype(dtype_of_out(out, call.options.dtype), x.dtype, operands[-1].dtype)
    fits_on = (y,) if y is x or not spec.fits_on_both else () if call.sklearn else (x, y)
    allow_nan = spec.allows_nan or finite == "allow-nan"
    batch = convert.broadcast_batch(x, y)
    problem = Problem(call, spec, x, y, batch, dtype, fits_on, not finite or allow_nan)
    if prepared is not None:
        problem.references, problem.prepared = prepared.first, prepared
        operands = [each for each in operands if each is not prepared.operand]
    for operand in operands if finite else ():
        if not operand.is_surely_finite(dtype, n_jobs):
            convert.check_finite(operand, dtype, allow_nan, n_jobs)
    if spec.fitter is None:
        _ = problem.binding.metric
    for operand in operands:
        spec.check_values(operand, call.params)
    return problem
