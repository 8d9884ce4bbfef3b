"""Fixtures that choose the route of a call on the CPU, and show which one it took."""

import pytest

from skdist._backends.common import expanded
from skdist._backends.cpu import guarded
from skdist_kernels.cpu.tile_loop import TileLoop

GUARDED = ["euclidean", "sqeuclidean", "cityblock", "cosine"]


@pytest.fixture
def tile_runs(monkeypatch):
    """For each run of the tile loop: its kind, its pairs, and the pairs that it flagged."""
    runs, call = [], TileLoop.__call__

    def recorded(loop, x, y, table, sink, prefiltered=None):
        flagged = call(loop, x, y, table, sink, prefiltered)
        kind = "prefilter" if prefiltered else "guarded" if loop.tiled.any_order else "direct"
        runs.append((kind, x.shape[1] * y.shape[1], flagged))
        return flagged

    monkeypatch.setattr(TileLoop, "__call__", recorded)
    return runs


@pytest.fixture
def always_guarded(monkeypatch, tile_runs):
    for name in ("_MIN_FEATURES", "MIN_GUARDED_ROWS", "_MIN_TERMS"):
        monkeypatch.setattr(expanded, name, 0)
    monkeypatch.setattr(guarded, "_MAX_RECOMPUTED", 1)
    yield
    assert "guarded" in {kind for kind, _, _ in tile_runs}
