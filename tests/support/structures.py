"""Tables of costs under which a search takes one structure, however few its rows are."""

import math

from costs import changed_costs
from skdist._utils.routes import RouteName

_WHOLE = {"narrowing_factor": 0, "listed_factor": 0}
_NO_TREE = {**_WHOLE, "min_tree_rows": math.inf}
_ALWAYS_FILTERS = {"min_filtered_rows": 0, "filtered_rows_per_neighbor": 0}
_TREE = {
    **_WHOLE,
    "min_tree_rows": 0,
    "min_tree_pairs": 0,
    "sure_tree_payoff_factor": 0,
    "unsure_tree_payoff_factor": 0,
    "tree_speedup_factor": 0,
    "tree_budget_share": math.inf,
}
_CODES = {
    **_NO_TREE,
    **_ALWAYS_FILTERS,
    "min_coded_queries": 0,
    "narrow_coded_values": 0,
    "coded_setup_pairs": 0,
    "min_coded_rows": 0,
    "min_projected_rows": math.inf,
    "direct_scan_factor": 1e12,
    "min_sharing_threads": math.inf,
}
_PROJECTED = {
    **_CODES,
    "min_projected_rows": 0,
    "min_projected_features": 0,
    "projected_features": (4, 8),
    "max_projected_share": 1,
    "unprojected_factor": 1e6,
    "own_codes_payoff_factor": 0,
}
_NO_STRUCTURE = {**_NO_TREE, "code_bits": ()}

SETTINGS = {
    RouteName.KD_TREE: {"search": _TREE},
    RouteName.SELF_SEARCH_IN_TREE: {
        "search": {**_TREE, "min_ordered_tree_rows": 0, "sorted_row_copies": math.inf}
    },
    RouteName.CODES_8: {"search": {**_CODES, "code_bits": (8,)}},
    RouteName.CODES_16: {"search": {**_CODES, "code_bits": (16,)}},
    RouteName.PROJECTED_CODES: {"search": _PROJECTED},
    RouteName.SHARED_CODES: {
        "search": {**_CODES, "min_sharing_threads": 1, "min_sharing_queries": 0}
    },
    # The metrics that have no codes split their plain rows.
    RouteName.SPLIT_INDEX: {
        "search": {**_CODES, "code_bits": (8,), "min_piece_rows": 30, "split_factor": 1e12}
    },
    RouteName.SELF_SEARCH: {"search": {**_PROJECTED, "bounding_block_rows": 40}},
    RouteName.FILTERING_TILE: {
        "search": {**_NO_STRUCTURE, **_ALWAYS_FILTERS, "min_tile_queries": 1}
    },
    RouteName.EVERY_PAIR: {"search": {**_NO_STRUCTURE, "min_filtered_rows": math.inf}},
    RouteName.BATCHED_SEARCH: {"search": {"max_batched_pairs": 2**24}},
    RouteName.LISTED: {"search": {**_WHOLE, "listed_factor": 1e12}},
    RouteName.NARROWED: {"search": {"narrowing_factor": math.inf}},
    RouteName.SPARSE: {"forms": {"densified_min_share": math.inf}, "search": _WHOLE},
}
"""For each route of a search, the keywords of ``changed_costs`` that force it."""


def forced(route, **search):
    """A context in which searches take a route. Keywords change further numbers of the search."""
    sections = dict(SETTINGS[route])
    sections["search"] = {**sections.get("search", {}), **search}
    return changed_costs(**sections, fast_path={"is_enabled": False})
