"""``pairwise_reduce`` in PyTorch's own operations on the whole matrix.

This form serves only forward mode and second derivatives, which have no fused loops. It reads all
that it knows of a reduction from the ``FoldRule``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from skdist._core.results import map_arrays
from skdist._metrics import find_spec
from skdist._ops.operation import INPUT_LETTERS
from skdist._ops.pytorch.expressions import differentiable_where, evaluate, transformed
from skdist._ops.pytorch.mapping import Outputs, call_without_legacy_vmap
from skdist._ops.pytorch.nodes import Context, save, saved
from skdist._ops.pytorch.tensors import Input, is_tensor
from skdist._ops.reduce import Reduce
from skdist_kernels.folds import COLUMN, NEW, OLD, RESULT, TERM, FoldRule

ByLetter: TypeAlias = "dict[str, Tensor]"
"""A tensor for each of some inputs, under the input's letter in ``INPUT_LETTERS``."""


def _fold_rows(rule: FoldRule, terms: Tensor, is_counted: Tensor) -> Tensor:
    """Fold the counted terms of each row by a rule, and return a result of shape (..., n, 1)."""
    columns = torch.arange(terms.shape[-1], dtype=terms.dtype, device=terms.device)
    values = evaluate(rule.of_pair, {TERM: rule.sign * terms, COLUMN: columns})
    state = [
        values[number].expand_as(terms).where(is_counted, empty)
        for number, empty in zip(rule.of_pair, rule.empty)
    ]
    # Each round merges the states of neighbouring columns, and so halves their number.
    while state[0].shape[-1] > 1:
        if state[0].shape[-1] % 2:
            state = [
                torch.nn.functional.pad(number, (0, 1), value=empty)
                for number, empty in zip(state, rule.empty)
            ]
        old = {leaf: number[..., 0::2] for leaf, number in zip(OLD, state)}
        new = {leaf: number[..., 1::2] for leaf, number in zip(NEW, state)}
        values = evaluate(rule.merge, old | new)
        state = [values[number] for number in rule.merge]
    return evaluate([rule.finalize], dict(zip(OLD, state)))[rule.finalize]


class _Folded(Function):
    """The fold of each row of terms, whose derivative is the rule's ``pair_gradient``.

    That expression is evaluated with differentiable operations, which gives the higher derivatives.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(rule: FoldRule, terms: Tensor, is_counted: Tensor) -> Tensor:
        return _fold_rows(rule, terms, is_counted).clone()

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Tensor) -> None:
        save(ctx, *inputs, output)

    @staticmethod
    def _slopes(ctx: Context) -> Tensor:
        """Return the derivative of each row's result by each of its terms."""
        rule, terms, is_counted, result = saved(ctx)
        # An infinite offset masks a column. Its higher derivatives would be NaN, and count as 0.
        is_smooth = terms.isfinite() & result.isfinite()
        leaves = {
            TERM: differentiable_where(is_smooth, terms),
            RESULT: differentiable_where(is_smooth, result),
        }
        slopes = evaluate([rule.pair_gradient], leaves)[rule.pair_gradient]
        return slopes.where(is_counted, 0)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, grad * _Folded._slopes(ctx), None

    @staticmethod
    def jvp(ctx: Context, _: None, tangent: Tensor, __: None) -> Tensor:
        return (tangent * _Folded._slopes(ctx)).sum(-1, keepdim=True)


def _jvp_by_reverse_mode(
    function: Callable[..., Outputs], primals: Sequence[Tensor], *tangents: Tensor | None
) -> Outputs:
    """Compute a JVP as the transpose of the VJP, since forward mode cannot be nested."""
    plain_primals = [forward_ad.unpack_dual(primal).primal for primal in primals]
    filled_tangents = tuple(
        torch.zeros_like(primal) if tangent is None else tangent
        for primal, tangent in zip(primals, tangents)
    )
    outputs, vjp = torch.func.vjp(function, *plain_primals)
    # The VJP is linear, so its transpose is the same at any point.
    _, transposed_vjp = torch.func.vjp(vjp, map_arrays(torch.zeros_like, outputs))
    [output_tangents] = transposed_vjp(filled_tangents)
    return output_tangents


class DenseReduction:
    """A reduction at given inputs, as a function that PyTorch can differentiate in any way.

    Parameters
    ----------
    reduce : Reduce
        The operation.
    compute_matrix : callable
        It takes ``x`` and ``y``, and returns their distances as a differentiable tensor.
    inputs : dict
        All three inputs, by their letters.
    result : Tensor
        The result of the fused forward pass, which sets the dtype and the device.
    columns : Tensor or None
        The column that the fused pass selected in each row, if the rule selects one.
    """

    def __init__(
        self,
        reduce: Reduce,
        compute_matrix: Callable[[Input, Input], Tensor],
        inputs: dict[str, Input],
        result: Tensor,
        columns: Tensor | None,
    ) -> None:
        self._reduce = reduce
        self._compute_matrix = compute_matrix
        self._inputs = inputs
        self._dtype = result.dtype
        self._device = result.device
        self._columns = columns

        # The *variables* are the inputs that have derivatives. The others are constants.
        letters = INPUT_LETTERS if find_spec(reduce.call.metric).differentiable else "v"
        self._variables: ByLetter = {}
        for letter in letters:
            value = inputs[letter]
            if is_tensor(value) and value.is_floating_point():
                self._variables[letter] = value

    def jvp(self, tangents: dict[str, Tensor | None]) -> Tensor:
        """Return the tangent of the result, from those of the inputs."""
        primals = list(self._variables.values())
        jvp = partial(_jvp_by_reverse_mode, self._result, primals)
        return call_without_legacy_vmap(jvp, *map(tangents.get, self._variables))

    def jvp_of_gradients(
        self,
        wrt: str,
        grad: Tensor,
        grad_tangent: Tensor | None,
        tangents: dict[str, Tensor | None],
    ) -> tuple[Tensor, ...]:
        """Return the tangent of each gradient in ``wrt``, from those of ``grad`` and the inputs."""
        primals = [grad, *self._variables.values()]
        jvp = partial(_jvp_by_reverse_mode, partial(self._gradients, wrt), primals)
        return call_without_legacy_vmap(jvp, grad_tangent, *map(tangents.get, self._variables))

    def vjp_of_gradients(
        self, wrt: str, grad: Tensor, incoming: Sequence[Tensor]
    ) -> tuple[Tensor, ByLetter]:
        """Differentiate the backward pass, given an ``incoming`` gradient for each of its outputs.

        The result is the gradient for ``grad``, and that for each variable.
        """
        _, vjp = torch.func.vjp(partial(self._gradients, wrt), grad, *self._variables.values())
        for_grad, *for_variables = call_without_legacy_vmap(lambda *item: vjp(item), *incoming)
        return for_grad, dict(zip(self._variables, for_variables))

    def _gradients(self, wrt: str, grad: Tensor, *variables: Tensor) -> tuple[Tensor, ...]:
        """The backward pass, as a function of ``grad`` and the variables."""
        _, vjp = torch.func.vjp(self._result, *variables)
        gradients = dict(zip(self._variables, vjp(grad)))
        return tuple(gradients[letter] for letter in wrt)

    def _result(self, *variables: Tensor) -> Tensor:
        """The forward pass, as a function of the variables. It has shape (..., n, n_outputs)."""
        reduce = self._reduce
        inputs = self._inputs | dict(zip(self._variables, variables))
        distances = self._compute_matrix(inputs["x"], inputs["y"]).to(self._device, self._dtype)
        terms = transformed(reduce.transform, distances, reduce.values)
        n, m = terms.shape[-2:]
        is_counted = self._counted_pairs(n, m)
        vector = inputs["v"]
        if vector is not None:
            vector = torch.as_tensor(vector, dtype=self._dtype, device=self._device)

        if reduce.rule.takes_weights:
            # Weights act on a sum, which is then a matrix product.
            weights = terms.new_ones(m) if vector is None else vector
            if weights.ndim == 1:
                weights = weights[:, None]
            result = terms.where(is_counted, 0) @ weights
        else:
            weights = terms.new_ones(m, 1)
            if vector is not None:
                terms = terms + vector[..., None, :]
            result = _Folded.apply(reduce.rule, terms, is_counted)
        if reduce.rule.is_mean:
            return result / (is_counted.to(self._dtype) @ weights)
        return result

    def _counted_pairs(self, n: int, m: int) -> Tensor:
        """Return whether each pair of the matrix contributes to the result of its row."""
        if self._columns is not None:
            return torch.arange(m, device=self._device) == self._columns
        if self._reduce.skip_self:
            return ~torch.eye(n, m, dtype=torch.bool, device=self._device)
        return torch.ones(n, m, dtype=torch.bool, device=self._device)
