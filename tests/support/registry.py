"""The cases that the library's own list of metrics calls for."""

import pytest

from samples import variants
from skdist._metrics import METRICS

_VARIANTS = [variants(name, record.parameters) for name, record in METRICS.items()]
PLAIN_CASES = [cases[0] for cases in _VARIANTS]
ALL_CASES = [case for cases in _VARIANTS for case in cases]


def for_each(cases):
    """Parametrize a test over ``case``."""
    return pytest.mark.parametrize("case", cases, ids=str)


def plain_cases(*metrics):
    """Return the plain cases of the named metrics."""
    return [variants(name, METRICS[name].parameters)[0] for name in metrics]
