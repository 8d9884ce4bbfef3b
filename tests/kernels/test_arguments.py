"""The tests run with every kernel's arguments checked, since a wrong one would crash or mislead."""

import numpy as np
import pytest

from helpers import rejected, run_python
from skdist_kernels.cpu.block_loops import mirror_loop

SQUARE = np.triu(np.ones((4, 4)))


@pytest.mark.parametrize(
    "bad",
    [
        SQUARE.astype(np.float32),
        SQUARE.astype(">f8"),
        SQUARE[None, None],
        SQUARE.T,
        SQUARE.tolist(),
        np.zeros(129, np.uint8)[1:].view(np.float64).reshape(4, 4),
    ],
    ids=["dtype", "byte order", "axes", "strides", "list", "alignment"],
)
def test_an_array_that_would_be_misread(bad):
    with rejected("Argument 0", "float64", error=TypeError):
        mirror_loop(SQUARE.dtype)((bad, 0, 4, 0, 4))


def test_integers_and_the_count():
    kernel, square = mirror_loop(SQUARE.dtype), SQUARE.copy()
    with rejected("Argument 2", "float", error=TypeError):
        kernel((square, 0, 4.5, 0, 4))
    with rejected("5 arguments, got 4", error=TypeError):
        kernel((square, 0, 4, 0))
    kernel((square, 0, np.int32(4), 0, 4))
    assert square.all()


def test_nothing_is_checked_by_default():
    code = """
        import numpy as np
        from skdist_kernels.cpu.block_loops import mirror_loop
        print(type(mirror_loop(np.dtype(float))).__name__)
    """
    assert run_python(code, SKDIST_CHECK_KERNELS=None) == "builtin_function_or_method"
