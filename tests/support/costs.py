"""Run calls under a changed table of costs."""

from dataclasses import replace

from skdist._core.binding import using_costs
from skdist._costs import costs


def changed_costs(**sections):
    """A context in which some numbers differ, as in ``changed_costs(search={"min_rows": 0})``."""
    table = costs()
    changed = {name: replace(getattr(table, name), **new) for name, new in sections.items()}
    return using_costs(replace(table, **changed))
