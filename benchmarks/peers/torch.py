"""PyTorch, which has the p-norms only."""

from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse

from benchmarks.data import Rows
from benchmarks.peers import NORMS, Entries


def matrix(X: Rows, Y: Rows, metric: str, **params: Any) -> Entries:
    p = params.get("p", NORMS.get(metric))
    if p is None or issparse(X):
        return
    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    yield "PyTorch", lambda: torch.cdist(x, y, p)
    # Only a thin product can lose to the direct loop.
    if p == 2 and min(*X.shape[-2:], Y.shape[-2]) <= 16:
        yield "PyTorch direct", lambda: torch.cdist(x, y, p, "donot_use_mm_for_euclid_dist")


def condensed(X: np.ndarray, metric: str) -> Entries:
    if metric in NORMS:
        x, p = torch.from_numpy(X), NORMS[metric]
        yield "PyTorch", lambda: torch.pdist(x, p)


def neighbours(X: np.ndarray, Y: np.ndarray, k: int, metric: str) -> Entries:
    x, y = torch.from_numpy(X), torch.from_numpy(Y)

    def search() -> tuple[torch.Tensor, ...]:
        # In chunks, as the whole matrix would be hundreds of megabytes.
        found = [
            torch.cdist(chunk, y, NORMS[metric]).topk(k, largest=False) for chunk in x.split(256)
        ]
        return tuple(torch.cat(parts) for parts in zip(*found))

    if metric in NORMS:
        yield "PyTorch", search


def gradients(grad: np.ndarray, X: np.ndarray, Y: np.ndarray, p: float) -> Entries:
    weights = torch.from_numpy(grad)
    x, y = torch.from_numpy(X).requires_grad_(), torch.from_numpy(Y).requires_grad_()
    yield "PyTorch", lambda: torch.autograd.grad(torch.cdist(x, y, p), (x, y), weights)


def equal(a: np.ndarray, b: np.ndarray) -> Entries:
    x, y = torch.from_numpy(a), torch.from_numpy(b)
    threads = torch.get_num_threads()

    def on_one_thread() -> bool:
        torch.set_num_threads(1)
        try:
            return torch.equal(x, y)
        finally:
            torch.set_num_threads(threads)

    yield "PyTorch", lambda: torch.equal(x, y)
    # With more threads, an early difference often waits for the others to scan their shares.
    yield "PyTorch one thread", on_one_thread
