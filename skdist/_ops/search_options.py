"""Check the options of a search, and turn them into a filter or a request."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from skdist._core.filters import ALL_PAIRS, SKIP_SELF, Filter
from skdist._core.searches import KNearest
from skdist._inputs.arrays import as_array, as_real
from skdist._inputs.groups import GroupNumbers, as_labels
from skdist._inputs.types import ArrayInput
from skdist._ops.pytorch.tensors import as_constant
from skdist._utils.options import Radius, check_choice, check_radius

Among = Literal["same", "other"]

GRAPH_MODES = ("connectivity", "distance")
ALGORITHMS = ("auto", "ball_tree", "kd_tree", "brute")
"""The values of scikit-learn's ``algorithm``, which the estimators accept and do not need."""

_MAX_KEPT_REQUESTS = 64
"""A program uses only a few values of k. The requests for any further ones are not kept."""

_kept_requests: dict[tuple[int, bool], KNearest] = {}
"""The results of ``nearest_request``. ``torch.compile`` would warn of an ``lru_cache``."""


def nearest_request(k: int, skip_self: bool) -> KNearest:
    """Return the request for a plain search. Building it anew would slow down a small call."""
    request = _kept_requests.get((k, skip_self))
    if request is None:
        request = KNearest(k, SKIP_SELF if skip_self else ALL_PAIRS)
        if len(_kept_requests) < _MAX_KEPT_REQUESTS:
            _kept_requests[k, skip_self] = request
    return request


def check_radii(radius: Any, signed: bool) -> Radius | np.ndarray:
    """Return one checked radius, or a checked copy of an array of them.

    A radius may be negative only under a metric whose values are ``signed``.
    """
    is_array = isinstance(radius, list | tuple) or getattr(radius, "ndim", 0) > 0
    if not is_array:
        return check_radius(radius, signed)
    on_host = as_array(as_constant(radius, "radius"), "radius")
    radii = np.array(as_real(on_host, "radius"))
    check_radius(radii.min(initial=0), signed)  # The minimum is NaN if any radius is.
    return radii


def check_max_distance(max_distance: float | None, signed: bool) -> Radius | None:
    if max_distance is None:
        return None
    return check_radius(max_distance, signed, name="max_distance")


def host_labels(labels: ArrayInput, name: str) -> np.ndarray:
    """Return checked labels on the host, wherever they were."""
    return as_labels(as_constant(labels, name), name)


def check_partners(
    among: Among | None, has_groups: bool, query_groups: ArrayInput | None, is_self: bool
) -> None:
    """Raise unless ``among`` and the labels of the queries come together as they must.

    ``is_self`` says that the queries are the references, with no rows of their own.
    """
    if among is None:
        if query_groups is not None:
            raise ValueError("query_groups has no effect without among='same' or among='other'.")
        return
    check_choice("among", among, ("same", "other"))
    if not has_groups:
        raise ValueError(f"among={among!r} needs groups, with a label for each reference row.")
    if is_self and query_groups is not None:
        raise ValueError(
            "The queries are the references, so groups serves for both. Leave query_groups out."
        )
    if not is_self and query_groups is None:
        raise ValueError(f"among={among!r} needs query_groups, with a label for each query.")


def filter_of_call(
    X: ArrayInput,
    Y: ArrayInput | None,
    among: Among | None,
    groups: ArrayInput | None,
    query_groups: ArrayInput | None,
) -> Filter:
    """Return the filter that the arguments of a public function ask for."""
    skip_self = Y is None
    if among is None and groups is not None:
        raise ValueError("groups has no effect without among='same' or among='other'.")
    is_self = skip_self or (Y is X and query_groups is None)
    check_partners(among, groups is not None, query_groups, is_self)
    if groups is None:
        return SKIP_SELF if skip_self else ALL_PAIRS

    numbers = GroupNumbers()
    of_references = numbers.learn(host_labels(groups, "groups"), "groups")
    of_queries = of_references
    if query_groups is not None:
        of_queries = numbers.look_up(host_labels(query_groups, "query_groups"), "query_groups")
    return Filter(skip_self=skip_self, among=among, query_groups=of_queries, groups=of_references)
