"""The one table of the numbers that model time or choose a route.

Each section of the table has a file, in which every number has its unit and its origin.
"""

from __future__ import annotations

from dataclasses import dataclass

from skdist._costs.backward import BackwardCosts
from skdist._costs.blocks import BlockCosts
from skdist._costs.cuda import CudaCosts
from skdist._costs.cuda_forms import CudaFormChoices
from skdist._costs.fast_path import FastPathCosts
from skdist._costs.forms import FormChoices
from skdist._costs.fusion import FusionChoices
from skdist._costs.inputs import InputCosts
from skdist._costs.linkage import LinkageCosts
from skdist._costs.reductions import ReductionCosts
from skdist._costs.routes import RouteCosts
from skdist._costs.search import SearchCosts
from skdist._costs.sources import SourceCosts


@dataclass(frozen=True)
class CostTable:
    """Every number that models time or chooses a route, by subject."""

    # These sections change only the time of a call.
    blocks: BlockCosts = BlockCosts()
    routes: RouteCosts = RouteCosts()
    backward: BackwardCosts = BackwardCosts()
    search: SearchCosts = SearchCosts()
    sources: SourceCosts = SourceCosts()
    reductions: ReductionCosts = ReductionCosts()
    fast_path: FastPathCosts = FastPathCosts()
    inputs: InputCosts = InputCosts()
    cuda: CudaCosts = CudaCosts()
    linkage: LinkageCosts = LinkageCosts()

    # These sections change the order or the form of the arithmetic, and so the last bits.
    forms: FormChoices = FormChoices()
    fusion: FusionChoices = FusionChoices()
    cuda_forms: CudaFormChoices = CudaFormChoices()


_tables = [CostTable()]
"""The last table is in force, in all threads."""


def costs() -> CostTable:
    """Return the table that is in force."""
    return _tables[-1]


def push_costs(table: CostTable) -> None:
    _tables.append(table)


def pop_costs() -> None:
    _tables.pop()
