"""Second derivatives on a GPU, beside those of the CPU."""

from gpus import get, put
from gradient_cases import assert_close
from samples import normal
from skdist._core.problem import BATCHED_PAIRWISE, CDIST, PDIST
from skdist._core.requests import Condensed, Matrix, Paired
from skdist._ops.entry import make_call
from skdist._ops.operation import Operation


def assert_derivatives_agree(gpu, request, case, params, *inputs, working_memory=None):
    """Compare with the CPU, whose derivatives are tested against finite differences."""
    style = {Matrix: CDIST, Condensed: PDIST, Paired: BATCHED_PAIRWISE}[type(request)]
    call = make_call(
        case.metric, params, (None, "auto", "auto", None, working_memory, False), style
    )
    operation, wrt = Operation(call, request), "xy"[: len(inputs)]

    def derivatives(grad, *arrays):
        rows = arrays[len(inputs) :]
        tangents = arrays[: len(inputs)]
        found = operation.jvp(tangents, rows), *operation.hvp(wrt, grad, tangents, rows)
        if isinstance(request, Paired):
            distances = operation.forward(*rows)
            return (*found, distances, *operation.vjp(wrt, grad, distances, *rows))
        return found

    tangents = [normal(*each.shape, seed=seed) for seed, each in enumerate(inputs, 5)]
    arguments = normal(*operation.forward(*inputs).shape), *tangents, *inputs
    actual = get(gpu, derivatives(*(put(gpu, each) for each in arguments)))
    assert_close(actual, derivatives(*arguments))
