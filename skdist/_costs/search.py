"""The time of a search on the CPU, and the choice of its structure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SearchCosts:
    """These numbers change a call's time, and never a bit of its result.

    Each is an estimate that was tuned on 2 AMD Zen 3 cores. The heading above a number names the
    benchmark groups that depend on it.
    """

    # Keeping the k nearest (benchmark groups: neighbours, sweep).

    insertion_ns: float = 30
    """Time to insert one neighbour into a short list."""
    list_entry_ns: float = 1 / 8
    """Time that each entry of a sorted list adds to an insertion, as it has to be moved."""
    selection_pair_ns: float = 1
    """Time to select from a stored row of distances, for each of its columns."""

    # The filtering tile, or every pair (benchmark groups: neighbours, sweep, cliffs).

    min_filtered_rows: float = 1024
    """With fewer references, a search stores every distance and rules nothing out."""
    filtered_rows_per_neighbor: float = 256
    """The same limit, for each neighbour wanted. Below it, too many pairs would pass a bound."""
    min_tile_queries: int = 5
    """With fewer queries, neither the filtering tile nor a first bound saves what it costs."""
    tile_pair_share: float = 3 / 4
    """Time of a pair in the filtering tile, as a share of that of a pair that is stored."""
    bounding_step_rows: int = 16
    """If the references drift, one in so many is searched first to give each query a bound."""
    min_stored_bytes: int = 2**17
    """Distances that a search of every pair holds at a time, however small the budget is."""
    max_stored_bytes: int = 2**20
    """The most that it holds at a time, so that the distances stay in the cache."""
    stored_budget_share: float = 1 / 256
    """Between those limits it takes this share of the budget, on each of many threads."""
    min_stored_columns: int = 64
    """The fewest columns of such a block of distances."""
    prepared_budget_share: float = 1 / 32
    """Share of the budget for the references that a direct scan prepares at a time."""
    min_prepared_rows: int = 16
    """The fewest references that a direct scan prepares at a time."""

    # The k-d tree (benchmark groups: neighbours, fitted, clustering, real).

    min_tree_rows: float = 256
    """Fewer references get no tree."""
    max_tree_rows: int = 2**24
    """More references get no tree. One split of so many ends well within a second, for Ctrl-C."""
    min_tree_pairs: float = 2**18
    """A call with fewer pairs builds no tree of its own."""
    tree_budget_share: float = 1 / 2
    """Share of the budget that a tree for one call may take, or the codes of all references."""
    tree_build_row_ns: float = 60
    """Time to put one row into the order of a tree."""
    tree_step_ns: float = 20
    """Time of one step of a search in a tree, before its features and its list are counted."""
    tree_feature_ns: float = 1
    """Time that each feature adds to a step."""
    sure_tree_features: int = 5
    """With no more features than these, a tree is nearly always faster."""
    sure_tree_payoff_factor: float = 2
    """A call with so few features builds a tree if a scan takes this many times the building."""
    unsure_tree_payoff_factor: float = 20
    """The same for more features, where the tree may fail its trial and be thrown away."""
    tree_speedup_factor: float = 1
    """A tree is kept if its trial is this many times as fast as a scan. 0 keeps every tree."""
    tree_trial_queries: int = 16
    """Queries on which a tree for one call is tried."""
    tree_outlier_share: float = 1 / 8
    """Share of the slowest queries of a trial that is ignored, so that outliers do not decide."""
    fitted_scan_share: float = 1 / 2
    """Time of the best scan of fitted rows, as a share of the filtering tile's."""
    sorted_row_copies: int = 16
    """Visiting so many copies of a row takes about as long as sorting the row to drop them."""
    tree_task_rows: int = 2**16
    """Rows that one task orders or copies while a tree is built."""
    tree_run_steps: int = 2**15
    """Steps after which a search in a tree returns to Python, which may then give the tree up."""
    tree_free_queries: int = 2
    """The steps so far are spread over so many more queries than were done, for that choice."""
    fitted_tree_copies: int = 64
    """A tree of fitted rows that have very many copies holds only so many of each."""
    min_ordered_tree_rows: float = 2**16
    """So many rows that search among themselves go in their tree's order.

    On an Intel Xeon, fewer fit the cache well enough that ordering them takes more than it saves.
    """
    marked_rows_per_query: float = 2000
    """A tree is marked by a mask once that has had one query for each so many rows."""

    # Codes (benchmark groups: neighbours, fitted, real).

    code_bits: tuple[int, ...] = (8, 16)
    """The sizes of a code's integers that are tried, the coarsest first."""
    code_byte_ns: float = 0.0025
    """Time to compare one byte of two euclidean codes, when there are many queries."""
    code_overhead_words: int = 3
    """The fixed time of such a comparison, as a number of further 32-bit words."""
    cityblock_code_factor: float = 2
    """Cityblock codes take this many times as long to compare as euclidean ones."""
    coded_pair_share: float = 1 / 4
    """Time of a pair behind codes, as a share of that of a pair that is stored."""
    refine_pair_ns: float = 25
    """Fixed time to refine a pair that has passed, which is mostly the wait for its row."""
    refine_byte_ns: float = 1 / 20
    """Time that each byte of a prepared row adds to that."""
    give_up_factor: float = 2
    """A scan gives its structure up once that takes this many times as long as a direct scan."""
    loose_bound_factor: float = 3
    """A running bound lets this many times more pairs pass than the final bound would."""
    free_refined_pairs: int = 64
    """Pairs that each query may refine, beyond those that its loose first bounds explain."""
    min_coded_queries: float = 24
    """A search without a fit encodes the references only for at least so many queries."""
    narrow_coded_values: float = 512
    """It needs this many more queries, divided by the features, because narrow rows save less."""
    coded_setup_pairs: float = 2**16
    """It also needs this many more, divided by the references, to pay for setting codes up."""
    grid_sample_rows: int = 64
    """References from which a search without a fit takes the grid of its codes."""
    code_pieces: int = 16
    """Codes are cut into about so many pieces, and a scan can give up after each."""
    min_piece_rows: int = 256
    """The fewest rows of a piece."""
    max_piece_rows: int = 4096
    """The most rows of a piece."""
    slow_scan_factor: float = 4
    """A scan of codes may take this many times its estimate, and must still see Ctrl-C in time."""
    code_read_queries: int = 8
    """Reading a code from memory takes about as long as comparing it with so many queries."""

    # Codes that all threads share (benchmark group: estimators). Timed on an Intel Xeon.

    min_sharing_threads: int = 3
    """So many threads encode the references once for all, and fewer each do it for themselves."""
    min_sharing_queries: int = 16
    """Each of them needs so many queries, or else they share out the references."""
    wide_row_bytes: int = 512
    """Rows of this size take such codes on any number of threads, if their lists are long."""
    wide_list_factor: int = 2
    """Those lists may be this many times as long as the codes of a single block would serve."""

    # The index of fitted rows (benchmark groups: fitted, startup).

    min_coded_rows: float = 1024
    """A segment with fewer rows gets no codes."""
    min_projected_rows: float = 8192
    """A segment with fewer rows gets no projection."""
    min_projected_features: int = 32
    """Narrower rows get no projection."""
    max_projected_features: int = 1536
    """Wider rows get no projection, as finding the axes takes time as the cube of the width."""
    projected_features: tuple[int, ...] = (8, 16, 32, 64, 96, 128, 192, 256)
    """The widths of the projections that are tried, in rising order."""
    max_projected_share: float = 0.7
    """A projection keeps at most this share of the features."""
    index_byte_ns: float = 0.015
    """Time for a byte of a row or a code: between reading it for one query and for one of many."""
    index_overhead_bytes: int = 8
    """The fixed time of a pair, as a number of further bytes."""
    direct_scan_factor: float = 1
    """Codes are chosen if they beat this many times the estimate for a direct scan."""
    unprojected_factor: float = 1
    """A projection is chosen if it beats this many times the estimate for codes of whole rows."""
    trial_queries: int = 32
    """Fitted rows that stand in for the queries in the trials of a structure."""
    trial_neighbors: int = 11
    """Neighbours that those queries look for: ten, and the row itself."""
    trial_rows: int = 2048
    """References on which codes are tried."""
    trial_step_rows: int = 3
    """The bounds for that trial come from one in so many of the references."""
    min_segment_rows: int = 256
    """A segment with no more rows is always built again together with appended rows."""
    index_build_searches: float = 40
    """Building an index takes about as long as so many searches without one, of one query each."""
    shared_pass_queries: float = 32
    """So many more queries in a call count as one more search, as they share their pass."""
    min_amortizing_calls: int = 4
    """No fewer calls than these pay for an index, however many queries they have."""
    split_factor: float = 1
    """This scales the estimated time of a few queries, which sets how many threads share them."""
    long_list_factor: int = 4
    """Codes that are already built serve lists this many times as long as new codes would."""

    # Codes that a trial chooses for one call (benchmark group: graphs). Timed on AMD Zen 5.

    code_trial_ns: float = 10_000_000
    """Fixed time of the trial."""
    code_trial_square_ns: float = 400
    """Time that the square of the features adds to it, in the search for the principal axes."""
    projected_value_ns: float = 8
    """Time to project and encode one value of a reference."""
    trial_value_bytes: int = 48
    """Memory of the trial for each value of its sample, which it holds several times as float64."""
    own_codes_payoff_factor: float = 14
    """A call makes the trial if a scan takes this many times the trial and the encoding.

    The chosen codes and the ordered queries save only about a fifth of a scan.
    """
    ordering_features: int = 12
    """Rows that are searched among themselves are ordered by so many projected features."""
    bounding_block_rows: int = 512
    """So many of them, which follow each other in that order, give each other a first bound."""

    # Narrow filters and removal (benchmark groups: filters, cliffs). Timed on AMD Zen 5.

    listed_factor: float = 1
    """Allowed rows are listed if that beats this many times the estimate for their segment."""
    part_ns: float = 300_000
    """Fixed time to search among one set of allowed rows."""
    copy_row_factor: float = 3
    """Copying a row and searching it take this many times as long as getting it ready."""
    skipped_row_share: float = 1 / 8
    """A row that is passed over in picking others counts as this share of a copied one."""
    narrowing_factor: float = 1
    """A search is narrowed if that beats this many times the estimate for the whole."""
    max_removed_share: float = 1 / 8
    """An estimator drops its removed rows once they are this share of those that it stores."""

    # Strips and threads (benchmark groups: neighbours, memory).

    min_strip_rows: int = 16
    """The fewest queries of a strip."""
    amortizing_strip_rows: int = 256
    """So many queries amortise packing the references."""
    max_strip_rows: int = 2048
    """The most queries of a strip."""
    min_block_columns: int = 64
    """A strip is kept so low that its blocks can have this many columns."""
    strips_per_thread: int = 2
    """Strips that even out the load of each thread, if there are enough queries."""
    split_rows_per_query: float = 48
    """Threads share out the references only if there are more than so many for each query.

    Each part starts without a bound, which costs more than a second encoding of fewer references.
    It was timed on an Intel Xeon.
    """
    lone_query_block_factor: int = 4
    """One query packs nothing that is read again, so its blocks may be this many times wider.

    Rows that are read in place take no room in the cache, and have no such limit.
    """
    long_list_neighbors: int = 100
    """With more neighbours a pair is slower, so blocks are kept small for Ctrl-C."""
    long_list_block_pairs: int = 2**21
    """The most pairs of such a block."""
    max_list_bytes: int = 2**22
    """The most that a thread takes for lists of neighbours beside the result."""
    min_hit_entries: int = 4096
    """A radius search has room for at least so many hits at a time."""
    expected_hit_share: float = 1 / 8
    """A radius search sizes its first block as if this share of the pairs were hits."""
    first_radius_rows: int = 256
    """Queries in the first step of a radius search in an index."""
    unsampled_search_ns: float = 400_000_000
    """A radius search runs for so long before it samples the matrix, to see if its graph fits."""
    min_threaded_entries: int = 20_000
    """Fewer neighbours are put into their rows, and sorted, on one thread."""
    sort_task_entries: int = 2**17
    """The most neighbours that one task sorts."""
    max_batched_pairs: int = 2**18
    """Batch items are searched together, so many pairs at a time, unless one alone has more."""
    first_hit_entries: int = 256
    """Room for the hits of a brief radius search. It is run again if it finds more."""
    max_brief_hit_entries: int = 2**16
    """A brief radius search with more hits is left to the general path."""

    # The spanning tree (benchmark group: clustering).

    spare_neighbors: int = 5
    """Neighbours beyond ``min_samples`` in the first pass. With fewer, more rows search again."""
