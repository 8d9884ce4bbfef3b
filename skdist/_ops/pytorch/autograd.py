"""The adapter for autograd: an operation and its derivatives as nodes of PyTorch's graph.

``Distances`` runs the forward pass. Its derivatives are a ``Vjp`` in reverse mode and a ``Jvp`` in
forward mode. Both are linear in the gradient or the tangents that they take, so their own
derivatives are these two again, and an ``Hvp``. A reduction has only a fused ``Vjp``, and takes
its other derivatives from ``DenseReduction``.

Every node takes a ``Differentiable`` first. The inputs are the operands ``x`` and ``y``, and the
``vector`` of a reduction's weights or offsets. An input that a call lacks is None. ``wrt`` names
some of them by the letters "x", "y" and "v".
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import ClassVar, NoReturn

import torch
from torch import Tensor

from skdist._core.requests import Matrix
from skdist._ops.operation import INPUT_LETTERS, Operation
from skdist._ops.pytorch.dense_reduce import DenseReduction
from skdist._ops.pytorch.differentiable import Differentiable, OnTensors
from skdist._ops.pytorch.mapping import MappedCall, Outputs, Role
from skdist._ops.pytorch.nodes import Context, Node, detached, save, saved
from skdist._ops.pytorch.tensors import Input, as_guest, check_partners, is_tensor, to_arrays
from skdist._ops.reduce import Reduce
from skdist._utils.memory import snapshot


class OperationNode(Node):
    """A node that runs one pass of a ``Differentiable``.

    Under ``vmap`` it makes one call with a batch axis, wherever that gives the same result as a
    call for each item.

    Attributes
    ----------
    roles : dict
        The name and the role of each argument of ``forward``, in their order.
    """

    roles: ClassVar[dict[str, Role]]

    @classmethod
    def call_mapped(cls, mapped: MappedCall) -> Outputs:
        differentiable: Differentiable = mapped.arguments[0]
        if differentiable.operation.has_independent_items:
            outputs = cls._call_as_batch(differentiable.operation, mapped)
            if outputs is not None:
                return outputs
        return mapped.run_by_item(cls._call_on_other_inputs)

    @classmethod
    def _call_on_other_inputs(cls, differentiable: Differentiable, *arguments: object) -> Outputs:
        return cls.call(differentiable.for_other_inputs(), *arguments)

    @classmethod
    def _call_as_batch(cls, operation: Operation, mapped: MappedCall) -> Outputs | None:
        """Run all mapped items in one call, or return None if they cannot form a batch."""
        names = list(cls.roles)
        wrt = mapped.arguments[names.index("wrt")] if "wrt" in names else ""
        # A derivative pass needs a tangent or a gradient of its own for every item.
        is_derivative = "wrt" in names or "x_tangent" in names
        roles = list(cls.roles.values())
        arguments = mapped.as_batch(
            roles,
            n_result_axes=operation.n_result_axes,
            n_vector_axes=operation.n_vector_axes if isinstance(operation, Reduce) else 1,
            expand=is_derivative,
        )
        if arguments is None:
            return None
        outputs = cls._call_on_other_inputs(*arguments)  # type: ignore[arg-type]
        if not wrt:
            return outputs
        # Each gradient sheds the axes of length 1 that lined its input up with the others.
        name_of = dict(zip(INPUT_LETTERS, ("x", "y", "vector")))
        return tuple(
            gradient.reshape(mapped.size, *mapped.item_shape(names.index(name_of[letter])))
            for letter, gradient in zip(wrt, outputs)
        )


def needed_gradients(
    node: type[Vjp | Hvp], needs: Sequence[bool], differentiable: Differentiable, *arguments: Input
) -> dict[str, Tensor]:
    """Call a ``Vjp`` or an ``Hvp`` for the inputs that autograd needs, and return them by letter.

    ``needs`` has a flag for ``x``, for ``y`` and perhaps for the vector. ``arguments`` are those
    that follow ``wrt``.
    """
    wrt = "".join(compress(INPUT_LETTERS, needs))
    if not wrt:
        return {}
    return dict(zip(wrt, node.call(differentiable, wrt, *arguments)))


class Distances(OperationNode):
    """The forward pass. For a minimum or a maximum it also returns the column of each extreme."""

    roles: ClassVar = {
        "differentiable": Role.SHARED,
        "x": Role.ROWS,
        "y": Role.ROWS,
        "vector": Role.VECTOR,
    }

    @staticmethod
    def forward(differentiable: Differentiable, x: Input, y: Input, vector: Input) -> Outputs:
        return differentiable.forward(x, y, vector)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Outputs) -> None:
        if isinstance(output, tuple):
            result, columns = output
            ctx.mark_non_differentiable(columns)
        else:
            result = output
            columns = None
        save(ctx, *inputs, result, columns)

    @staticmethod
    def vjp_rule(ctx: Context, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        differentiable, x, y, vector, result, columns = saved(ctx)
        needs = ctx.needs_input_grad[1:]
        gradients = needed_gradients(
            Vjp, needs, differentiable, grad, result.detach(), x, y, vector, columns
        )
        return None, gradients.get("x"), gradients.get("y"), gradients.get("v")

    @staticmethod
    def jvp(
        ctx: Context,
        _: None,
        x_tangent: Tensor | None,
        y_tangent: Tensor | None,
        vector_tangent: Tensor | None,
    ) -> Tensor | tuple[Tensor, None]:
        differentiable, x, y, vector, result, columns = saved(ctx)
        dense = _dense_form(differentiable, result.detach(), x, y, vector, columns)
        if dense is None:
            return Jvp.call(differentiable, x_tangent, y_tangent, x, y)
        tangent = dense.jvp({"x": x_tangent, "y": y_tangent, "v": vector_tangent})
        return tangent if columns is None else (tangent, None)


class Vjp(OperationNode):
    """The backward pass: the gradient for each input in ``wrt``, from that of the result.

    The ``result`` and the ``columns`` of the forward pass only save it work. They come detached,
    and the derivatives of this node account for how they depend on the inputs.
    """

    roles: ClassVar = {
        "differentiable": Role.SHARED,
        "wrt": Role.SHARED,
        "grad": Role.RESULT,
        "result": Role.RESULT,
        "x": Role.ROWS,
        "y": Role.ROWS,
        "vector": Role.VECTOR,
        "columns": Role.RESULT,
    }

    @staticmethod
    def forward(
        differentiable: Differentiable,
        wrt: str,
        grad: Input,
        result: Input,
        x: Input,
        y: Input,
        vector: Input,
        columns: Tensor | None,
    ) -> tuple[Tensor, ...]:
        return differentiable.vjp(wrt, grad, result, x, y, vector, columns)

    @staticmethod
    def vjp_rule(ctx: Context, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        differentiable, wrt, grad, result, x, y, vector, columns = saved(ctx)
        needs = dict(zip(Vjp.roles, ctx.needs_input_grad))
        dense = _dense_form(differentiable, result, x, y, vector, columns)
        if dense is not None:
            for_grad, for_inputs = dense.vjp_of_gradients(wrt, grad, incoming)
        else:
            # The Hessian is symmetric, so the incoming gradients act as tangents of the inputs.
            tangents = dict(zip(wrt, incoming))
            x_tangent = tangents.get("x")
            y_tangent = tangents.get("y")
            for_grad = None
            if needs["grad"]:
                for_grad = Jvp.call(differentiable, x_tangent, y_tangent, x, y)
            for_inputs = _hessian_products(
                (needs["x"], needs["y"]), differentiable, grad, x_tangent, y_tangent, x, y
            )
        for_x, for_y, for_vector = map(for_inputs.get, INPUT_LETTERS)
        return None, None, for_grad, None, for_x, for_y, for_vector, None

    @staticmethod
    def jvp(ctx: Context, *given: Tensor | None) -> tuple[Tensor, ...]:
        differentiable, wrt, grad, result, x, y, vector, columns = saved(ctx)
        tangents = dict(zip(Vjp.roles, given))
        dense = _dense_form(differentiable, result, x, y, vector, columns)
        if dense is not None:
            by_letter = {"x": tangents["x"], "y": tangents["y"], "v": tangents["vector"]}
            return dense.jvp_of_gradients(wrt, grad, tangents["grad"], by_letter)
        needs = ("x" in wrt, "y" in wrt)
        through_rows = _hessian_products(
            needs, differentiable, grad, tangents["x"], tangents["y"], x, y
        )
        if tangents["grad"] is None:
            return tuple(through_rows.values())
        through_grad = Vjp.call(differentiable, wrt, tangents["grad"], result, x, y, None, None)
        return tuple(map(torch.add, through_rows.values(), through_grad))


class Jvp(OperationNode):
    """The forward mode: the tangent of the result, from the tangents of the operands."""

    roles: ClassVar = {
        "differentiable": Role.SHARED,
        "x_tangent": Role.ROWS,
        "y_tangent": Role.ROWS,
        "x": Role.ROWS,
        "y": Role.ROWS,
    }

    @staticmethod
    def forward(
        differentiable: Differentiable,
        x_tangent: Tensor | None,
        y_tangent: Tensor | None,
        x: Input,
        y: Input,
    ) -> Tensor:
        return differentiable.jvp(x_tangent, y_tangent, x, y)

    @staticmethod
    def vjp_rule(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        differentiable, x_tangent, y_tangent, x, y = saved(ctx)
        needs = dict(zip(Jvp.roles, ctx.needs_input_grad))
        needs_tangents = (needs["x_tangent"], needs["y_tangent"])
        for_tangents = needed_gradients(
            Vjp, needs_tangents, differentiable, grad, None, x, y, None, None
        )
        for_rows = _hessian_products(
            (needs["x"], needs["y"]), differentiable, grad, x_tangent, y_tangent, x, y
        )
        return (
            None,
            for_tangents.get("x"),
            for_tangents.get("y"),
            for_rows.get("x"),
            for_rows.get("y"),
        )

    @staticmethod
    def jvp(ctx: Context, *tangents: Tensor | None) -> NoReturn:
        raise RuntimeError(
            "skdist cannot apply forward mode twice. Take one of the two derivatives in reverse "
            "mode, as torch.func.hessian does."
        )


class Hvp(OperationNode):
    """The Hessian-vector product: the tangent of each gradient in ``wrt``.

    It is differentiable only in the tangents. ``_hessian_products`` guards its other tensors.
    """

    roles: ClassVar = {
        "differentiable": Role.SHARED,
        "wrt": Role.SHARED,
        "grad": Role.RESULT,
        "x_tangent": Role.ROWS,
        "y_tangent": Role.ROWS,
        "x": Role.ROWS,
        "y": Role.ROWS,
    }

    @staticmethod
    def forward(
        differentiable: Differentiable,
        wrt: str,
        grad: Input,
        x_tangent: Tensor | None,
        y_tangent: Tensor | None,
        x: Input,
        y: Input,
    ) -> tuple[Tensor, ...]:
        return differentiable.hvp(wrt, grad, x_tangent, y_tangent, x, y)

    @staticmethod
    def vjp_rule(ctx: Context, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        differentiable, wrt, grad, _, _, x, y = saved(ctx)
        needs = dict(zip(Hvp.roles, ctx.needs_input_grad))
        needs_tangents = (needs["x_tangent"], needs["y_tangent"])
        # The Hessian is symmetric, so this node is its own transpose.
        tangents = dict(zip(wrt, incoming))
        for_tangents = needed_gradients(
            Hvp, needs_tangents, differentiable, grad, tangents.get("x"), tangents.get("y"), x, y
        )
        return None, None, None, for_tangents.get("x"), for_tangents.get("y"), None, None

    @staticmethod
    def jvp(ctx: Context, *tangents: Tensor | None) -> NoReturn:
        _refuse_third_derivative()


def _refuse_third_derivative() -> NoReturn:
    raise RuntimeError(
        "skdist has no third derivative of distances. Write the metric with PyTorch's own "
        "operations where you need one."
    )


class _NoThirdDerivative(Node):
    """The identity, whose derivatives raise. Autograd reaches them only for a third derivative."""

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Outputs) -> None:
        """Save nothing, since the derivatives only raise."""

    @classmethod
    def call_mapped(cls, mapped: MappedCall) -> Tensor:
        [tensor] = mapped.arguments
        [axis] = mapped.axes
        return cls.call(tensor.movedim(axis, 0))

    @staticmethod
    def vjp_rule(ctx: Context, grad: Tensor) -> NoReturn:
        _refuse_third_derivative()

    @staticmethod
    def jvp(ctx: Context, tangent: Tensor) -> NoReturn:
        _refuse_third_derivative()


def _hessian_products(
    needs: Sequence[bool],
    differentiable: Differentiable,
    grad: Input,
    x_tangent: Tensor | None,
    y_tangent: Tensor | None,
    x: Input,
    y: Input,
) -> dict[str, Tensor]:
    """Call ``Hvp`` for the needed operands, so that a derivative which it lacks raises."""
    grad, x, y = (
        _NoThirdDerivative.call(value) if is_tensor(value) else value for value in (grad, x, y)
    )
    return needed_gradients(Hvp, needs, differentiable, grad, x_tangent, y_tangent, x, y)


def _dense_form(
    differentiable: Differentiable,
    result: Tensor,
    x: Input,
    y: Input,
    vector: Input,
    columns: Tensor | None,
) -> DenseReduction | None:
    """Return a reduction in the form that has all derivatives, or None for another operation."""
    if not isinstance(differentiable, OnTensors):
        return None
    reduce = differentiable.operation
    if not isinstance(reduce, Reduce):
        return None

    def compute_matrix(x: Input, y: Input) -> Tensor:
        matrix = Operation(reduce.call, Matrix())
        if is_tensor(x) or is_tensor(y):
            return Distances.call(OnTensors(matrix), x, y, None)
        return torch.from_numpy(matrix.forward(x, y))

    inputs = dict(zip(INPUT_LETTERS, (x, y, vector)))
    return DenseReduction(reduce, compute_matrix, inputs, result, columns)


def forward(
    operation: Operation,
    inputs: Sequence[Input],
    out: Input = None,
    node: type[OperationNode] = Distances,
) -> Outputs:
    """Run an operation where an input or ``out`` is a tensor, and record it for autograd."""
    tensors = check_partners(*inputs, out)
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if out is not None:
        if is_tracked:
            raise ValueError("out cannot be used where a gradient is required. Leave it out.")
        return _forward_into(out, operation, inputs)
    if is_tracked and len(tensors) < len(inputs):
        # PyTorch notices changes only to the tensors that it saves, so other inputs are copied.
        inputs = [value if is_tensor(value) else snapshot(value) for value in inputs]
    x, y, vector = _all_inputs(inputs)
    if is_tracked:
        tracks_operands = vector is None or _requires_grad(x) or _requires_grad(y)
        operation = operation.tracked(tracks_operands)
    return node.call(OnTensors(operation), x, y, vector)


def _requires_grad(value: Input) -> bool:
    return is_tensor(value) and value.requires_grad


def _all_inputs(inputs: Sequence[Input]) -> tuple[Input, ...]:
    """Return ``x``, ``y`` and the vector, with None for those that a call lacks."""
    n_missing = len(INPUT_LETTERS) - len(inputs)
    return (*inputs,) + (None,) * n_missing


def _forward_into(out: Input, operation: Operation, inputs: Sequence[Input]) -> Tensor:
    if is_tensor(out) and out.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"out must have dtype float32 or float64, got {out.dtype}.")
    named_inputs = dict(zip(operation.input_names, inputs))
    with as_guest(*inputs, out):
        out_array, *arrays = to_arrays({"out": out, **named_inputs})
        operation.forward(*arrays, out=out_array)
    if is_tensor(out):
        # Autograd must learn of the write, in case it has saved the tensor's old values.
        torch.autograd.graph.increment_version(out)
    return out


def gradients(
    operation: Operation, grad: Input, distances: Input, inputs: Sequence[Input]
) -> tuple[Tensor, ...]:
    """Run an explicit backward pass where an argument is a tensor. It is differentiable too."""
    wrt = INPUT_LETTERS[: len(inputs)]
    x, y, vector = _all_inputs(inputs)
    return Vjp.call(OnTensors(operation), wrt, grad, detached(distances), x, y, vector, None)
