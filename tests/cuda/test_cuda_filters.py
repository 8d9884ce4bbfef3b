"""A search on a GPU refuses a filter that its kernels cannot apply."""

import numpy as np
import pytest

from samples import normal
from skdist._backends.dispatch import select_engine
from skdist._core.filters import Filter
from skdist._core.searches import InRadius, KNearest
from skdist._core.validation import make_problem
from skdist._ops.entry import make_call
from skdist._utils.options import RawOptions

LABELS = np.arange(6) % 2
FILTERS = {
    "mask": Filter(allowed=LABELS == 0),
    "same group": Filter(among="same", query_groups=LABELS, groups=LABELS),
    "other groups": Filter(skip_self=True, among="other", query_groups=LABELS, groups=LABELS),
    "floors": Filter(query_floors=np.ones(6), floors=np.ones(6)),
}


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("search", [KNearest, InRadius])
def test_a_filter_that_should_have_gone_to_the_cpu_is_refused(emulated, monkeypatch, search, name):
    monkeypatch.setattr(Filter, "needs_cpu", False)
    options = RawOptions(None, "auto", "cuda", None, None, False)
    problem = make_problem(make_call("euclidean", {}, options), normal(6, 3))
    with pytest.raises(NotImplementedError, match="cannot apply"):
        select_engine(problem).run(search(1, FILTERS[name]))
    assert not emulated.launches
