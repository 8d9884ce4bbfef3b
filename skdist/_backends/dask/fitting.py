"""The part of a graph that estimates a metric's parameters, before any distance is computed."""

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

_ONLY_TASK = (0,)
"""The index of the task of a step that has just one."""


def _needed_fitter(problem: Problem) -> ParameterFitter | None:
    """Return the metric's fitter if the caller has left it a parameter to estimate."""
    fitter = problem.spec.fitter
    if fitter is None or not problem.fits_on:
        return None
    return fitter if fitter.is_needed(problem.call.params, problem.fits_on[0]) else None


def looks_at_all_rows(problem: Problem) -> bool:
    """Whether a distance depends on rows other than its own two."""
    return problem.spec.samples_references or _needed_fitter(problem) is not None


def check_given_parameters(problem: Problem) -> None:
    """Raise now for bad parameters, which would otherwise first be checked in a task."""
    if _needed_fitter(problem) is None:
        _ = problem.binding.metric  # Building the metric checks them.


def add_job(graph: Graph, problem: Problem, job: tasks.Job) -> Key:
    """Add the tasks that complete a job with what it needs of all rows, and return its key."""
    fitter = _needed_fitter(problem)
    if fitter is not None and any(isinstance(operand, DaskOperand) for operand in problem.fits_on):
        key = _add_estimate(graph, problem, fitter, job)
    else:
        fitted_job = job.with_params(problem.fitted_params)
        key = graph.add("job", _ONLY_TASK, tasks.constant, value=fitted_job)
    if problem.spec.samples_references:
        key = _add_sample(graph, problem.y, key)
    return key


def _add_estimate(graph: Graph, problem: Problem, fitter: ParameterFitter, job: tasks.Job) -> Key:
    """Add the tasks that estimate the missing parameters, and return the key of the fitted job."""
    summaries = [
        _add_summary(graph, fitter, operand, place) for place, operand in enumerate(problem.fits_on)
    ]
    summary = graph.add_tree("stack", 0, tasks.merge_summaries, summaries, fitter=fitter)
    first = problem.fits_on[0]
    columns = DenseOperand(np.empty((0, first.n_features)), first.name)
    return graph.add(
        "job", _ONLY_TASK, tasks.with_estimate, summary, job=job, fitter=fitter, columns=columns
    )


def _add_summary(graph: Graph, fitter: ParameterFitter, operand: Operand, place: int) -> Key:
    """Add the tasks that summarise one operand, with the bits that it would give in memory.

    The fitter merges blocks of its own in a binary tree. A task takes a power of two of those
    blocks, which is a whole branch of that tree.
    """
    fitter_height = block_height(operand.n_features)
    n_blocks = max(max(layout.row_sizes(operand)) // fitter_height, 1)
    task_height = fitter_height * 2 ** int(math.log2(n_blocks))
    sizes = tuple(length(rows) for rows in gen_slices(0, operand.n_rows, task_height))
    block_at = graph.cut(operand, [sizes])
    leaves = [
        graph.add(
            "summarise", (place, i), tasks.summarise, block_at(i), fitter=fitter, name=operand.name
        )
        for i in range(len(sizes))
    ]
    return graph.add_tree("summary", place, tasks.merge_summaries, leaves, fitter=fitter)


def _add_sample(graph: Graph, references: Operand, job: Key) -> Key:
    """Give the job the sample of the references that sets the metric's centre."""
    # A sample is too short to be thinned again, so each task takes all of it.
    rows = references.data_of(sample_rows(references.n_rows))
    sample = as_operand(rows, references.name, batched=False)
    block_at = graph.cut(sample, [(sample.n_rows,)])
    return graph.add("sample", _ONLY_TASK, tasks.with_sample, job, block_at(0))
