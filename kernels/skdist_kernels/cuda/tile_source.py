"""The rendered part of a tile loop: what src/tile.cuh and its contraction need of a formula."""

from __future__ import annotations

import functools
import operator

import numpy as np

from skdist_kernels.cuda.render import PAIR, Scope, results_in, type_of
from skdist_kernels.cuda.rows import element_dtype
from skdist_kernels.expression import X_WORD, Y_WORD, Expr, X, Y
from skdist_kernels.formula import Formula

SIDE = 16
"""A thread block is a square of this many threads on a side, as in src/contraction.cuh."""

# A page of src/contraction.cuh holds this many features, each with up to this much padding. Each
# side has two pages, and all four must leave a sink its part of 48 KiB of static shared memory.
_PAGE_FEATURES = 8
_PAGE_PADDING_BYTES = 16
_MAX_PAGES_BYTES = 40 * 1024

_LONG_EPILOGUE_INSTRUCTIONS = 24
"""An epilogue this long is called and not inlined, as 64 copies would only fill the code cache."""

_LEAVES = {"x": (X, X_WORD), "y": (Y, Y_WORD)}
_AT_FEATURE = "ParamBuffer<Real> param_buffer, Index feature"


def render_tile(
    formula: Formula, dtype: np.dtype, span: int, one_run: bool, on_tensor_cores: bool
) -> str:
    """Return the C++ for a tile in which each thread holds ``span`` by ``span`` pairs.

    ``one_run`` promises that the rows are short enough to be summed in a single run.
    """
    scope = Scope(dtype, formula.parameters)
    scope.define_constant("SPAN", span)
    scope.define_constant("ONE_RUN", one_run)
    scope.declare_sums("Sums", formula.contraction.joint)
    if on_tensor_cores:
        scope.write('#include "split_product.cuh"')
    else:
        _write_terms(scope, formula, _staged_channels(formula, dtype, SIDE * span))
        scope.write('#include "contraction.cuh"')
    _write_epilogue(scope, formula)
    _write_fallback(scope, formula)
    return scope.text


def _staged_channels(formula: Formula, dtype: np.dtype, tile: int) -> dict[str, list[Expr]]:
    """Return the values that each side puts in shared memory for one feature of a row.

    They are the formula's channels, or the bare features if the channels would not fit.
    """
    bare = {"x": [X_WORD], "y": [Y_WORD]} if formula.reads_words else {"x": [X], "y": [Y]}
    channels = {side: formula.contraction.channels[side] or bare[side] for side in "xy"}
    feature_bytes = tile * element_dtype([formula.value], dtype).itemsize + _PAGE_PADDING_BYTES
    channel_bytes = 2 * _PAGE_FEATURES * feature_bytes
    n_channels = len(channels["x"]) + len(channels["y"])
    return channels if n_channels * channel_bytes <= _MAX_PAGES_BYTES else bare


def _write_terms(scope: Scope, formula: Formula, channels: dict[str, list[Expr]]) -> None:
    """Write XSide and YSide, which compute the channels, and add_terms, which reads them."""
    staged: dict[Expr, str] = {}
    for side, nodes in channels.items():
        with scope.block(f"struct {side.upper()}Side", tail=";"):
            scope.write(f"static constexpr int CHANNELS = {len(nodes)};")
            head = f"static void channels({_AT_FEATURE}, Element value, Element* out)"
            with scope.block(head, dict.fromkeys(_LEAVES[side], "value")):
                for index, node in enumerate(nodes):
                    scope.write(f"out[{index}] = {scope.evaluate(node)};")
                    staged[node] = f"{side}[{index}]"

    parameters = f"Sums& sums, {_AT_FEATURE}, const Element* x, const Element* y"
    with scope.block(f"__forceinline__ void add_terms({parameters})", staged):
        scope.add_terms(formula.contraction.joint)


def _write_totals(scope: Scope, side: str, nodes: list[Expr]) -> dict[Expr, str]:
    """Write the struct that holds a row's own reductions, and return the text of each."""
    with scope.block(f"struct {side.upper()}Totals", tail=";"):
        for index, node in enumerate(nodes):
            scope.write(f"{type_of(node)} t{index};")
        with scope.block("void read(const double* stored, int row)"):
            for index in range(len(nodes)):
                scope.write(f"t{index} = stored[{len(nodes)} * row + {index}];")
    return {node: f"{side}_totals.t{index}" for index, node in enumerate(nodes)}


def _write_epilogue(scope: Scope, formula: Formula) -> None:
    """Write the function from a pair's reductions to its value, and whether that is accurate."""
    contraction = formula.contraction
    given = results_in("sums", contraction.joint)
    for side, nodes in contraction.totals.items():
        given |= _write_totals(scope, side, nodes)

    is_long = contraction.epilogue_cost >= _LONG_EPILOGUE_INSTRUCTIONS
    inlining = "__noinline__" if is_long else "__forceinline__"
    parameters = "Sums sums, ParamBuffer<Real> param_buffer, XTotals x_totals, YTotals y_totals"
    scope.write("struct Epilogue { Real value; bool is_accurate; };")
    with scope.block(f"{inlining} Epilogue epilogue({parameters})", given):
        if formula.fallback:
            is_accurate = scope.evaluate(functools.reduce(operator.or_, formula.guards))
        else:
            is_accurate = "true"
        value = scope.evaluate(formula.value)
        scope.write(f"return {{{value}, {is_accurate}}};")


def _write_fallback(scope: Scope, formula: Formula) -> None:
    """Write the function that recomputes a pair which fails its guard, or else only declare it."""
    scope.define_constant("HAS_FALLBACK", formula.fallback is not None)
    if formula.fallback:
        scope.define_pair_value("fallback_value", formula.fallback)
    else:
        scope.write(f"Real fallback_value({PAIR});")
