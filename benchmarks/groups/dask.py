"""Neighbour search on a local Dask cluster of two one-thread workers."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np

import skdist
from benchmarks.row import Result, Row
from benchmarks.scratch import peak_mebibytes
from benchmarks.timing import Effort, Stopwatch, race

N_WORKERS, WORKER_MEBIBYTES = 2, 768
K, N_FEATURES = 10, 128
MIN_JOB = 10.0


@contextmanager
def workers(memory_limit: int | str) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    with (
        # A cluster sets OMP_NUM_THREADS=1 in this process too, which would slow all later rows.
        mock.patch.dict(os.environ),
        LocalCluster(
            n_workers=N_WORKERS,
            threads_per_worker=1,
            memory_limit=memory_limit,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def generated(n_rows: int, block_rows: int, seed: int) -> Any:
    """Rows that each task draws for itself."""
    import dask.array as da

    shape, chunks = (n_rows, N_FEATURES), (block_rows, N_FEATURES)
    return da.random.default_rng(seed).random(shape, np.float32, chunks=chunks)


def search(queries: Any, references: Any) -> tuple[np.ndarray, np.ndarray]:
    import dask

    return dask.compute(*skdist.kneighbors(queries, references, K))


def warm_up() -> None:
    """Load or compile the kernels in the calling process."""
    rows = np.random.default_rng(0).random((4096, N_FEATURES), np.float32)
    skdist.kneighbors(rows[:512], rows, K)


def beyond_memory(_: Effort) -> Result:
    """The workers' peak resident sizes added up, against their limits (Linux only)."""
    import dask.array as da

    references = generated(8_000_000, 50_000, seed=1)
    # Each query is a reference, so its nearest neighbour is known.
    planted = np.concatenate([np.arange(first, first + 128) for first in (0, 4_321_000, 7_999_872)])
    warm_up()
    with workers(WORKER_MEBIBYTES * 2**20) as client:
        queries = da.from_array(references[planted].compute(), (128, -1))
        before = set(client.run(warm_up))
        distances, indices = search(queries, references)
        peaks = client.run(peak_mebibytes)
    if set(peaks) != before:
        raise RuntimeError("A worker was restarted, so its peak is lost.")
    if distances[:, 0].any() or not np.array_equal(indices[:, 0], planted):
        raise RuntimeError("A planted neighbour was missed.")
    return Result(sum(peaks.values()), {"their limit": N_WORKERS * WORKER_MEBIBYTES}, unit="MiB")


def against_threads(effort: Effort) -> Result:
    """Both sides start with their rows in memory, and end with the result in this process."""
    from distributed import wait

    warm_up()
    with workers("auto") as client:
        client.run(warm_up)
        references = generated(1_000_000, 125_000, seed=1).persist()
        Y = references.compute()
        # The queries are as many as make the job long enough on this machine. A long job is quicker
        # for each query than this short one, which the factor allows for.
        start = time.perf_counter()
        skdist.kneighbors(Y[:1024], Y, K, n_jobs=N_WORKERS)
        n_blocks = int(2 * MIN_JOB / (time.perf_counter() - start) * 1024 / 2048) + 1
        queries = generated(2048 * n_blocks, 2048, seed=2).persist()
        X = queries.compute()
        wait([queries, references])
        local = Stopwatch(lambda: skdist.kneighbors(X, Y, K, n_jobs=N_WORKERS))
        cluster = Stopwatch(lambda: search(queries, references))
        if not all(map(np.array_equal, local.probe(), cluster.probe())):
            raise RuntimeError("The cluster's neighbours differ from the local ones.")
        race([local, cluster], effort)
    if local.best < MIN_JOB:
        raise RuntimeError(f"The job took only {local.best:.1f} s, too short to judge by.")
    return Result(cluster.best, {f"{N_WORKERS} local threads": local.best}, target=0.7)


ROWS = [
    Row("10 nearest float32 384x8000000x128 (3.8 GiB), memory", beyond_memory),
    Row("10 nearest float32 Nx1000000x128, 2 workers", against_threads),
]
