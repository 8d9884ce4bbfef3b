"""The checks that turn a call and its inputs into a problem.

Every error surfaces here, before any work. The checks that read no values come first.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from skdist._core.binding import result_dtype
from skdist._core.problem import Call, Problem
from skdist._core.references import PreparedReferences
from skdist._core.results import dtype_of_out
from skdist._inputs import convert
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.gpu_array import GpuOperand, scan_together
from skdist._inputs.labels import in_column_order
from skdist._inputs.operand import Operand
from skdist._metrics import PRECOMPUTED, find_spec
from skdist._metrics.spec import MetricSpec
from skdist._utils.options import sklearn_setting

_METRICS_THAT_TAKE_NORMS = ("euclidean", "sqeuclidean")
"""scikit-learn lets the caller pass the rows' squared norms to these metrics."""


def refuse_precomputed(spec: MetricSpec) -> None:
    """Raise for ``metric="precomputed"``, in a function that needs the rows themselves."""
    if spec is PRECOMPUTED:
        raise ValueError(
            "metric='precomputed' has no meaning here. It works in pairwise_distances, its "
            "chunked and argmin forms, the neighbour searches, pairwise_reduce, the silhouette "
            "and minimum_spanning_tree."
        )


def as_operand_for(spec: MetricSpec, value: object, name: str, batched: bool = False) -> Operand:
    """Convert an input to an operand, admitting the kinds of rows that the metric takes."""
    return convert.as_operand(
        value, name, batched=batched, any_rows=spec.takes_any_rows, tables=spec.takes_tables
    )


def _check_ensure_all_finite(value: object) -> None:
    is_flag = isinstance(value, bool | np.bool_)
    if not (is_flag or (type(value) is str and value == "allow-nan")):
        raise ValueError(f"ensure_all_finite must be True, False or 'allow-nan', got {value!r}.")


def _as_operands(call: Call, spec: MetricSpec, inputs: tuple[object, ...]) -> list[Operand]:
    """Return an operand for each input, or only one where scikit-learn would see only one."""
    if call.sklearn and (inputs[-1] is None or inputs[-1] is inputs[0]):
        inputs = inputs[:1]
    operands = [
        as_operand_for(spec, value, name, call.batched) for value, name in zip(inputs, call.names)
    ]
    return convert.as_alike(operands)


def _check_shapes(call: Call, spec: MetricSpec, x: Operand, y: Operand) -> None:
    if call.sklearn:
        convert.check_not_empty(x)
        convert.check_not_empty(y)
    if spec is not PRECOMPUTED:
        convert.check_compatible(x, y)
    elif x.n_features != y.n_rows:
        raise ValueError(
            "Precomputed metric requires shape (n_queries, n_indexed), square if there is no Y. "
            f"Got {x.shape} for {y.n_rows} indexed."
        )


def _without_norms(call: Call, x: Operand, y: Operand) -> Call:
    """Drop the squared norms that scikit-learn takes, after a check of their shapes."""
    params = dict(call.params)
    for name, operand in (("X_norm_squared", x), ("Y_norm_squared", y)):
        norms = params.pop(name, None)
        n_rows = operand.n_rows
        if norms is not None and np.shape(norms) not in ((n_rows,), (n_rows, 1), (1, n_rows)):
            raise ValueError(
                f"Incompatible dimensions for {operand.name} of shape {operand.shape} and "
                f"{name} of shape {np.shape(norms)}. Leave it out, as it is not needed."
            )
    return call if len(params) == len(call.params) else replace(call, params=params)


def _with_checked_params(call: Call, spec: MetricSpec, x: Operand, y: Operand) -> Call:
    """Return the call with only the metric's own parameters, in the order of the columns."""
    if not call.params:
        return call
    if not spec.is_function:
        if call.sklearn and spec.name in _METRICS_THAT_TAKE_NORMS:
            call = _without_norms(call, x, y)
        columns = y.columns or x.columns
        if columns:
            ordered = {
                name: in_column_order(name, value, columns, may_lack=spec.takes_tables)
                for name, value in call.params.items()
            }
            call = replace(call, params=ordered)
    spec.check_names(call.params)
    refuse_dask(f"The metric {spec.name!r}", "", **call.params)
    return call


def _operands_to_fit_on(
    call: Call, spec: MetricSpec, x: Operand, y: Operand
) -> tuple[Operand, ...]:
    """Return the operands from which the metric's missing parameters are estimated."""
    if y is x or not spec.fits_on_both:
        return (y,)
    # Given two inputs, SciPy estimates from both, and scikit-learn demands the parameters.
    return () if call.sklearn else (x, y)


def _check_values(problem: Problem, operands: list[Operand], allow_nan: bool) -> None:
    """Check the values of the operands, and those of the metric's parameters."""
    call = problem.call
    if call.ensure_all_finite:
        if isinstance(problem.x, GpuOperand) and not sklearn_setting("assume_finite", False):
            scan_together(operands)
        for operand in operands:
            if not operand.is_surely_finite(problem.dtype, call.options.n_jobs):
                convert.check_finite(operand, problem.dtype, allow_nan, call.options.n_jobs)
    # Binding the metric checks its parameters. If some may have to be estimated, that is work.
    if problem.spec.fitter is None:
        _ = problem.binding.metric
    for operand in operands:
        problem.spec.check_values(operand, call.params)


def make_problem(call: Call, *inputs: object, out: object = None) -> Problem:
    """Validate the one or two inputs of a call.

    The last input may be the ``PreparedReferences`` of an estimator, whose values are not checked
    again. Of ``out``, only the dtype is looked at.
    """
    spec = find_spec(call.metric)
    _check_ensure_all_finite(call.ensure_all_finite)
    if not call.sklearn:
        refuse_precomputed(spec)

    prepared = None
    if isinstance(inputs[-1], PreparedReferences):
        prepared = inputs[-1]
        inputs = (*inputs[:-1], prepared.operand)
    operands = _as_operands(call, spec, inputs)
    x, y = operands[0], operands[-1]
    _check_shapes(call, spec, x, y)
    if spec is PRECOMPUTED:
        # Y only counts the columns, so neither its dtype nor its values matter.
        operands = [x]

    call = _with_checked_params(call, spec, x, y)
    asked_dtype = dtype_of_out(out, call.options.dtype)
    allow_nan = spec.allows_nan or call.ensure_all_finite == "allow-nan"
    problem = Problem(
        call=call,
        spec=spec,
        x=x,
        y=y,
        batch=convert.broadcast_batch(x, y),
        dtype=result_dtype(asked_dtype, x.dtype, operands[-1].dtype),
        fits_on=_operands_to_fit_on(call, spec, x, y),
        may_hold_nan=allow_nan or not call.ensure_all_finite,
    )
    if prepared is not None:
        problem.references = prepared.first
        problem.prepared = prepared
        operands = [operand for operand in operands if operand is not prepared.operand]
    _check_values(problem, operands, allow_nan)
    return problem
