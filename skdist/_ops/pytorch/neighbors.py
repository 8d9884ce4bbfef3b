"""The autograd node of a neighbour search.

The indices that a search finds are constants. Its derivatives are therefore those of the paired
distances from each query to its neighbours, which take time proportional to n·k·d.
"""

from __future__ import annotations

import math
from typing import ClassVar

import torch
from torch import Tensor

from skdist._core.searches import KNearest
from skdist._ops.pytorch.autograd import Distances, Jvp, OperationNode, Vjp, needed_gradients
from skdist._ops.pytorch.differentiable import Differentiable
from skdist._ops.pytorch.nodes import Context, saved


class _GatheredNeighbors:
    """The pairs that a search found, as paired rows of shape (k, ..., n, n_features).

    The axis of the neighbours comes first, where it is one more batch axis.
    """

    def __init__(self, queries: Tensor, references: Tensor, indices: Tensor) -> None:
        self._query_shape = queries.shape
        self._reference_shape = references.shape
        *batch, n_references, self._n_features = references.shape
        n_items = math.prod(batch)
        self._n_stacked = n_items * n_references

        # The references of all items are stacked into one matrix, which `_positions` indexes.
        # Their number may be a symbol with no known value, so nothing here divides by it.
        first_of_item = torch.arange(n_items, device=indices.device) * n_references
        positions = indices.movedim(-1, 0) + first_of_item.reshape(*batch, 1)
        self._paired_shape = (*positions.shape, self._n_features)
        self._n_pairs = positions.numel()
        # To decide whether to copy, reshape would compare strides that may be unknown symbols too.
        contiguous = positions.clone(memory_format=torch.contiguous_format)
        self._positions = contiguous.view(self._n_pairs)

    def gather(self, queries: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two rows of each pair. The tangents of the rows are gathered alike."""
        stacked = references.reshape(self._n_stacked, self._n_features)
        neighbors = stacked.index_select(0, self._positions)
        return queries.expand(self._paired_shape), neighbors.view(self._paired_shape)

    def sum_for_queries(self, gradient: Tensor) -> Tensor:
        """Add up the gradients of the first rows of the pairs, for each query."""
        return gradient.sum_to_size(self._query_shape)

    def sum_for_references(self, gradient: Tensor) -> Tensor:
        """Add up the gradients of the second rows of the pairs, for each reference."""
        rows = gradient.reshape(self._n_pairs, self._n_features)
        zeros = rows.new_zeros(self._n_stacked, self._n_features)
        if rows.is_cuda:
            # On a GPU scatter_add uses atomics, whose order changes from run to run.
            sums = zeros.index_put((self._positions,), rows, accumulate=True)
        else:
            sums = zeros.scatter_add(0, self._positions[:, None].expand(rows.shape), rows)
        return sums.view(self._reference_shape)


def _without_padding(
    differentiable: Differentiable, references: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return indices in which row 0 stands in for padding, and where that is, if it can occur."""
    request = differentiable.operation.request
    assert isinstance(request, KNearest)
    if request.max_distance is None:
        return indices, None
    is_padding = indices == references.shape[-2]
    return indices.masked_fill(is_padding, 0), is_padding


class Neighbors(OperationNode):
    """The forward pass of a search, which returns the distances and the indices.

    It has the arguments of ``Distances``, with None as the vector. If ``y`` is None, the rows of
    ``x`` are both the queries and the references.
    """

    roles: ClassVar = Distances.roles
    setup_context = staticmethod(Distances.setup_context)

    @staticmethod
    def forward(
        differentiable: Differentiable, x: Tensor, y: Tensor | None, vector: None
    ) -> tuple[Tensor, ...]:
        return differentiable.forward(x, y, vector)

    @staticmethod
    def vjp_rule(ctx: Context, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        differentiable, x, y, _, distances, indices = saved(ctx)
        references = x if y is None else y
        indices, is_padding = _without_padding(differentiable, references, indices)
        if is_padding is not None:
            grad = grad.masked_fill(is_padding, 0)
        pairs = _GatheredNeighbors(x, references, indices)
        first_rows, second_rows = pairs.gather(x, references)
        gradients = needed_gradients(
            Vjp,
            (True, True) if y is None else ctx.needs_input_grad[1:],
            differentiable.paired(fits_on_x=y is None),
            grad.movedim(-1, 0),
            distances.detach().movedim(-1, 0),
            first_rows,
            second_rows,
            None,
            None,
        )
        for_queries = pairs.sum_for_queries(gradients["x"]) if "x" in gradients else None
        for_references = pairs.sum_for_references(gradients["y"]) if "y" in gradients else None
        if y is None:
            return None, torch.add(for_queries, for_references), None, None
        return None, for_queries, for_references, None

    @staticmethod
    def jvp(
        ctx: Context, _: None, x_tangent: Tensor, y_tangent: Tensor | None, vector_tangent: None
    ) -> tuple[Tensor, None]:
        differentiable, x, y, _, _, indices = saved(ctx)
        references = x if y is None else y
        reference_tangent = x_tangent if y is None else y_tangent
        indices, is_padding = _without_padding(differentiable, references, indices)
        pairs = _GatheredNeighbors(x, references, indices)
        first_tangents, second_tangents = pairs.gather(x_tangent, reference_tangent)
        first_rows, second_rows = pairs.gather(x, references)
        paired = differentiable.paired(fits_on_x=y is None)
        tangent = Jvp.call(paired, first_tangents, second_tangents, first_rows, second_rows)
        tangent = tangent.movedim(0, -1)
        if is_padding is not None:
            tangent = tangent.masked_fill(is_padding, 0)
        return tangent, None
