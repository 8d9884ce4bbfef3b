"""The sizes at which input is read in another way.

All of them are estimates, chosen on 2 AMD Zen 3 cores. No benchmark group depends on one, unless
its docstring names that group.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class InputCosts:
    """These numbers change a call's time, and never a bit of its result."""

    max_loaded_values: int = 2**18
    """The largest h5py or zarr array that is loaded whole, and not read a block at a time.

    One read is the quickest, and 2 MiB of float64 is too little to count as scratch memory.
    """

    max_joined_values: int = 2**18
    """The largest frame whose columns are copied into one array, and not joined by the block.

    One copy is the quickest, and 2 MiB of float64 is too little to count as scratch memory.
    """

    min_kernel_conversion_values: int = 2**12
    """The smallest block that a kernel widens from float16 or transposes, in place of NumPy.

    The float16 rows of the groups ``cliffs`` and ``fitted`` depend on it.
    """

    scan_block_bytes: int = 2**19
    """The size of a block when all values are checked, so that its temporaries stay in cache."""

    sparse_scan_block_entries: int = 2**16
    """The stored entries of a block when all values of a sparse matrix are checked."""

    task_bytes: int = 2**21
    """The part of the input, as float64, that one task copies, or searches for its range."""

    max_serial_values: int = 2**20
    """The largest input for which that is done on one thread."""

    min_picked_bytes: int = 2**20
    """The memory that copies of picked rows may take, however small ``working_memory`` is."""
