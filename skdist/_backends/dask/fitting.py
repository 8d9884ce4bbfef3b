"""The part of a graph that estimates parameters, before any distance is computed."""

from __future__ import annotations

import math

import numpy as np

from skdist._backends.dask import layout, tasks
from skdist._backends.dask.graph import Graph, Key
from skdist._core.problem import Problem
from skdist._inputs.convert import as_operand
from skdist._inputs.dask_array import DaskOperand
from skdist._inputs.operand import DenseOperand, Operand
from skdist._metrics.fitting import ParameterFitter, block_height
from skdist._utils.chunking import gen_slices, length, sample_rows


def _without_rows(operand: Operand) -> Operand:
    return DenseOperand(np.empty((0, operand.n_features)), operand.name)


def _needed_fitter(problem: Problem) -> ParameterFitter | None:
    fitter, operands = problem.spec.fitter, problem.fits_on
    if fitter is not None and operands and fitter.is_needed(problem.call.params, operands[0]):
        return fitter
    return None


def looks_at_all_rows(problem: Problem) -> bool:
    return problem.spec.samples_references or _needed_fitter(problem) is not None


def check_given_parameters(problem: Problem) -> None:
    """Check now what would otherwise first be checked in a task."""
    if _needed_fitter(problem) is None:
        _ = problem.binding.metric


def _add_summary(graph: Graph, fitter: ParameterFitter, operand: Operand, place: int) -> Key:
    # A power of two of the estimator's own blocks is a whole branch of its tree.
    unit = block_height(operand.n_features)
    height = unit * 2 ** int(math.log2(max(max(layout.row_sizes(operand)) // unit, 1)))
    sizes = tuple(map(length, gen_slices(0, operand.n_rows, height)))
    block, constants = graph.cut(operand, [sizes]), {"fitter": fitter, "name": operand.name}
    leaves = [
        graph.add("summarise", (place, i), tasks.summarise, block(i), **constants)
        for i in range(len(sizes))
    ]
    return graph.add_tree("summary", place, tasks.merge_summaries, leaves, fitter=fitter)


def add_job(graph: Graph, problem: Problem, job: tasks.Job) -> Key:
    """The key of the job, complete with its estimates."""
    fitter, operands = _needed_fitter(problem), problem.fits_on
    if fitter is None or not any(isinstance(each, DaskOperand) for each in operands):
        job = job.with_params(problem.fitted_params)
        key = graph.add("job", (0,), tasks.constant, value=job)
    else:
        parts = [_add_summary(graph, fitter, each, i) for i, each in enumerate(operands)]
        summary = graph.add_tree("stack", 0, tasks.merge_summaries, parts, fitter=fitter)
        constants = {"job": job, "fitter": fitter, "columns": _without_rows(operands[0])}
        key = graph.add("job", (0,), tasks.with_estimate, summary, **constants)
    if problem.spec.samples_references:
        # A sample is too short to be thinned again, so each task takes all of it.
        rows = problem.y.data_of(sample_rows(problem.y.n_rows))
        sample = as_operand(rows, problem.y.name, batched=False)
        block = graph.cut(sample, [(sample.n_rows,)])
        key = graph.add("sample", (0,), tasks.with_sample, key, block(0))
    return key
