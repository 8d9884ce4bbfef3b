"""An operation as the autograd nodes see it: passes that take tensors and return tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from skdist._core.requests import Paired
from skdist._inputs.types import Array, ArrayInput
from skdist._ops.operation import Operation
from skdist._ops.pytorch.mapping import Outputs
from skdist._ops.pytorch.tensors import Input, on_plain_tensors
from skdist._ops.pytorch.threads import run_on_team
from skdist._utils.threads import borrowed_team


class Differentiable(Protocol):
    """The passes of an ``Operation``, on tensors.

    They are given plain tensors, whatever transform is under way. ``y`` is None if there is one
    operand, and ``vector`` is None unless a reduction has weights or offsets.
    """

    @property
    def operation(self) -> Operation:
        """The same operation on arrays, which tells the nodes what kind of call this is."""

    def forward(self, x: Input, y: Input, vector: Input) -> Outputs:
        """Compute the result. A search, and a minimum or a maximum, also return indices."""

    def vjp(
        self,
        wrt: str,
        grad: Input,
        result: Input,
        x: Input,
        y: Input,
        vector: Input,
        columns: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """Compute the gradient for each input in ``wrt``."""

    def jvp(self, x_tangent: Tensor | None, y_tangent: Tensor | None, x: Input, y: Input) -> Tensor:
        """Compute the tangent of the result."""

    def hvp(
        self,
        wrt: str,
        grad: Input,
        x_tangent: Tensor | None,
        y_tangent: Tensor | None,
        x: Input,
        y: Input,
    ) -> tuple[Tensor, ...]:
        """Compute the tangent of each gradient in ``wrt``, with ``grad`` held constant."""

    def paired(self, fits_on_x: bool) -> Differentiable:
        """Return the same metric between row i and row i, for the derivatives of a search."""

    def for_other_inputs(self) -> Differentiable:
        """Return a copy that remembers nothing of the inputs that this one has seen."""


@dataclass(eq=False)
class OnTensors:
    """A ``Differentiable`` that runs an operation at once, on array views of the tensors.

    Attributes
    ----------
    operation : Operation
        It is left out of the repr, because the tracer checks a trace by its text.
    is_in_graph : bool
        Whether a registered operator is running the operation, as a step of a compiled graph.
    """

    operation: Operation = field(repr=False)
    is_in_graph: bool = False

    def forward(self, x: Input, y: Input, vector: Input) -> Outputs:
        return self._run(self.operation.fast_forward, self._named_inputs(x, y, vector))

    def vjp(
        self,
        wrt: str,
        grad: Input,
        result: Input,
        x: Input,
        y: Input,
        vector: Input,
        columns: Tensor | None,
    ) -> tuple[Tensor, ...]:
        operation = self.operation
        arguments = {"grad": grad, "distances": result, **self._named_inputs(x, y, vector)}
        if columns is not None:
            return self._run(
                partial(self._vjp_with_columns, wrt), {"columns": columns, **arguments}
            )
        method = operation.fast_vjp if operation.is_tracked else operation.vjp
        return self._run(partial(method, wrt), arguments)

    def _vjp_with_columns(
        self, wrt: str, columns: Array, grad: Array, values: Array, *inputs: ArrayInput | None
    ) -> tuple[Array, ...]:
        """Give the backward pass its result in the form that the forward pass returned it."""
        return self.operation.vjp(wrt, grad, (values, columns), *inputs)

    def jvp(self, x_tangent: Tensor | None, y_tangent: Tensor | None, x: Input, y: Input) -> Tensor:
        def on_arrays(x_tangent: Array, y_tangent: Array, *inputs: ArrayInput) -> Array:
            tangents = (x_tangent, y_tangent)[: len(inputs)]
            return self.operation.jvp(tangents, inputs)

        arguments = {"x_tangent": x_tangent, "y_tangent": y_tangent}
        return self._run(on_arrays, arguments | self._named_inputs(x, y))

    def hvp(
        self,
        wrt: str,
        grad: Input,
        x_tangent: Tensor | None,
        y_tangent: Tensor | None,
        x: Input,
        y: Input,
    ) -> tuple[Tensor, ...]:
        def on_arrays(
            grad: Array, x_tangent: Array, y_tangent: Array, *inputs: ArrayInput
        ) -> tuple[Array, ...]:
            tangents = (x_tangent, y_tangent)[: len(inputs)]
            return self.operation.hvp(wrt, grad, tangents, inputs)

        arguments = {"grad": grad, "x_tangent": x_tangent, "y_tangent": y_tangent}
        return self._run(on_arrays, arguments | self._named_inputs(x, y))

    def paired(self, fits_on_x: bool) -> OnTensors:
        call = self.operation.call
        return OnTensors(Operation(call, Paired(), is_tracked=True, fits_on_x=fits_on_x))

    def for_other_inputs(self) -> OnTensors:
        return OnTensors(replace(self.operation))

    def _named_inputs(self, x: Input, y: Input, vector: Input = None) -> dict[str, Input]:
        """Return the inputs that the operation takes, by the names that its errors give them."""
        names = self.operation.input_names
        if vector is not None:
            return dict(zip(names, (x, y, vector)))
        if y is not None:
            return dict(zip(names, (x, y)))
        return {names[0]: x}

    def _run(self, method: Callable[..., object], arguments: dict[str, Input]) -> Any:
        """Call a pass of the operation with the arguments as arrays, and return tensors."""
        is_training = self.operation.is_tracked or self.is_in_graph
        token = borrowed_team.set(run_on_team if is_training else None)
        try:
            return on_plain_tensors(method, arguments)
        finally:
            borrowed_team.reset(token)
