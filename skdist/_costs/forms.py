"""The sizes at which a matrix or a gradient takes a guarded form.

The numbers were tuned on 2 AMD Zen 3 cores. None of them bears on the accuracy promise, which each
form's guard keeps pair by pair.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class FormChoices:
    """These numbers change the last bits of a result, so they are never calibrated at run time."""

    # Below any of these sizes, the norms and the trial take longer than a guarded form saves.
    # The benchmark groups ``core`` and ``sweep`` depend on them.
    min_features: int = 24
    """The width of a prepared row."""
    min_rows: int = 128
    """The rows of the shorter side."""
    min_terms: int = 2**25
    """The pairs of the whole call, times the width."""

    # A trial on a sample of each side decides whether a form is taken (group ``real``).
    sample_values: int = 2**15
    """A sample holds about this many values, within the next two limits."""
    min_sample_rows: int = 4
    max_sample_rows: int = 32
    max_recomputed_share: float = 0.03
    """A form is taken if at most this share of the trial's pairs fail its guard."""

    # Rows on a lattice (group ``real``).
    lattice_inspected_values: int = 2**8
    """The denominator is guessed from about this many values of the sample."""
    max_lattice_denominator: int = 2**12
    """The finest lattice that is looked for. With 0, none is."""
    assumed_lattice_denominator: int | None = None
    """A denominator to take without a look at the sample. The guard makes any choice safe."""
    min_lattice_cosine_row_bytes: int = 192
    """For narrower rows, the longer epilogue of cosine costs more than the integer sums save."""
    lattice_needs_fast_shorts: bool = True
    """Whether the route is left out where 16-bit products are no faster than the dtype's own."""

    # Rows whose squares leave the dtype's range (group ``cliffs``).
    min_rescaled_pairs: int = 2**20
    """With fewer pairs, the look at a sample would slow down ordinary calls."""
    rescaled_underflow_ratio: float = 2**6
    """Rows are rescaled if a typical difference is within this ratio of underflow.

    The margin is an estimate of how much closer than a typical pair many pairs are.
    """
    rescaled_overflow_ratio: float = 2**8
    """Rows are rescaled if a typical difference is within this ratio of overflow.

    The margin is an estimate. A distance over 10,000 features is up to 100 times one difference.
    """

    min_expanded_gradient_features: int = 16
    """The backward pass takes its matrix-product form from this width (group ``gradients``)."""

    # Sparse rows (group ``metrics``).
    densified_min_share: float = 1 / 50
    """Sparse rows run in dense tiles if two rows share this part of their columns, on average."""
    densified_max_features: int = 2**14
    """Wider sparse rows never run in dense tiles. It is an estimate."""
