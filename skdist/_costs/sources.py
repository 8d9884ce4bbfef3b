"""The time that the sources of blocks take: dense rows, sparse rows and functions of two rows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceCosts:
    """These numbers change a call's time, and never a bit of its result.

    Each is an estimate that was tuned on 2 AMD Zen 3 cores. The heading above a number names the
    benchmark groups that depend on it.
    """

    # Dense rows (benchmark groups: core, pairwise).

    converted_value_ns: float = 1
    """Time to convert one value of a row that a kernel cannot read where it is."""
    guarded_pair_share: float = 2 / 3
    """Time of a pair in a guarded form, as a share of its time in the direct form."""
    guarded_row_factor: float = 2
    """A row takes this many times as long to get ready for a guarded form."""

    # Functions of two rows (benchmark group: metrics).

    python_pair_ns: float = 5000
    """Time of one call to a Python function."""
    compiled_pair_ns: float = 20
    """Fixed time of one call to a function that numba has compiled."""
    compiled_feature_ns: float = 1
    """Time that each feature adds to that call."""

    # Sparse rows (benchmark groups: metrics, real, fitted).

    sparse_pair_ns: float = 1
    """Fixed time of a pair of sparse rows."""
    sparse_term_ns: float = 1
    """Fixed time for a column in which both rows have an entry."""
    sparse_instruction_ns: float = 1 / 2
    """Time that each instruction of the metric's term adds to that."""
    sparse_merge_entry_ns: float = 1 / 32
    """Allowance for each entry of a pair, so that a block of merges still ends within a second."""
    sparse_row_ns: float = 50
    """Fixed time to prepare and index one row."""
    sparse_entry_ns: float = 10
    """Time that each entry of the row adds to that."""
    sparse_kept_row_ns: float = 20
    """Time for a row if the indexed references are kept from one strip to the next."""
    sparse_thin_share: float = 1 / 2
    """A matrix is thin if a row's pairs take less than this share of the time to prepare it."""
    min_panel_entries: int = 2**12
    """Entries that are indexed at a time, however small the budget is."""
    thin_panel_entries: int = 2**16
    """The most entries at a time for a thin matrix, whose panels should stay in the cache."""
    max_panel_entries: int = 2**19
    """The most entries at a time otherwise."""
    sparse_strip_rows: int = 16
    """So few rows form one strip, so that no later strip could use their panels again."""
