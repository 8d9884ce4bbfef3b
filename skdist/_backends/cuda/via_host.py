"""For arrays on a GPU when the work has to be done on the host."""

from __future__ import annotations

from typing import Any

from skdist._backends.cuda.streaming import result_on
from skdist._core.problem import Engine, Problem
from skdist._inputs.devices import on_host
from skdist._utils.chunking import length
from skdist_kernels.cuda.gpu import Gpu


def _on_host(*arrays: Any) -> list[Any]:
    return [None if array is None else on_host(array) for array in arrays]


class ViaHost:
    """Runs a host engine, which reads the operands by the block, and sends its results back."""

    def __init__(self, problem: Problem, engine: Engine, result_gpu: Gpu) -> None:
        self._problem, self._result_gpu, self._engine = problem, result_gpu, engine
        self.within = engine.within

    def _result(self, out: Any, *shape: int) -> Any:
        problem = self._problem
        inputs = [problem.x.data, problem.y.data]
        return result_on(self._result_gpu, out, (*problem.batch, *shape), problem.dtype, inputs)

    def _sent(self, values: Any, out: Any = None) -> Any:
        with self._result_gpu.selected():
            if out is None:
                return self._result_gpu.upload(values)
            out[...] = self._result_gpu.upload(values)
        return out

    def matrix(self, out: Any, rows: slice) -> Any:
        out = out if out is None else self._result(out, length(rows), self._problem.n_columns)
        return self._sent(self._engine.matrix(None, rows), out)

    def condensed(self, out: Any) -> Any:
        n = self._problem.n_rows
        out = out if out is None else self._result(out, n * (n - 1) // 2)
        return self._sent(self._engine.condensed(None), out)

    def paired(self) -> Any:
        return self._sent(self._engine.paired())

    def matrix_backward(self, grad: Any, distances: Any, wrt: str) -> list[Any]:
        grad, distances = _on_host(grad, distances)
        found = self._engine.matrix_backward(grad, distances, wrt)
        return [self._sent(gradient) for gradient in found]

    def condensed_backward(self, grad: Any, distances: Any) -> Any:
        return self._sent(self._engine.condensed_backward(*_on_host(grad, distances)))

    def nearest(self, k: int, skip_self: bool) -> tuple[Any, Any]:
        distances, indices = self._engine.nearest(k, skip_self)
        return self._sent(distances), self._sent(indices)
