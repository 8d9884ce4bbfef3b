"""The sizes of the steps of linkage, and of the lists that the estimators search for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LinkageCosts:
    """These numbers change a call's time, and the first three also the order of tied merges.

    They were set on 2 AMD Zen 3 cores, by the benchmark groups ``linkage`` and ``estimators``.
    """

    list_length: int = 8
    """The candidates that a search among centroids finds for a cluster, which may include itself.

    Longer lists prove more merges between two searches, but each search and merge takes longer.
    """

    queries_per_merge: int = 6
    """The most clusters that are searched again, for each merge of the last sweep."""

    min_queries: int = 64
    """So many may always be searched, as fewer would take nearly as long."""

    run_entries: int = 2**22
    """The entries of a matrix that are read between two chances for Ctrl-C: about 20 ms."""

    run_values: int = 2**22
    """The features times the steps of a chain between two chances for Ctrl-C: about 20 ms."""

    step_values: int = 32
    """Apart from its arithmetic, a step of a chain takes as long as so many features do."""

    min_density_neighbors: int = 8
    """The shortest list of DBSCAN's first search. Its edges spare later searches most joins."""

    max_density_neighbors: int = 32
    """The longest such list. With a larger ``min_samples``, crowded rows are counted instead."""

    donor_factor: int = 3
    """KNNImputer's first search finds so many times ``n_neighbors``, since some lack the column."""
