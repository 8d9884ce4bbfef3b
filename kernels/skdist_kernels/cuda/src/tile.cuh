// From a tile's sums to its values, which go to a sink.
//
// The rendered part supplies XTotals, YTotals, epilogue and fallback_value. It includes either
// contraction.cuh or split_product.cuh, for contract and for the places of a thread's pairs.
#include "reductions.cuh"
#include "rendered.cuh"

// A bit for each of the thread's columns that lies before `stop`.
inline unsigned columns_before(int stop) {
    const int count = (stop - first_column() + COLUMN_STEP - 1) / COLUMN_STEP;
    return (1u << (count < 0 ? 0 : count < SPAN ? count : SPAN)) - 1;
}

// Hands a sink the pairs of a tile, counting from its corner:
// `sink.line(row, column).take(further, value)` is for the pair (row, column + further), and
// `sink.unwanted(row)` has a bit for each of the thread's columns to leave out. Pairs whose value
// fails its guard come last, from the fallback, so that a warp recomputes its pairs side by side.
template <class Sink>
__forceinline__ void run_epilogue(
    const Pairs& pairs, Index top, Index left, const Cells& totals, const Sink& sink
) {
    const ParamBuffer<Real> param_buffer = pairs.param_buffer();
    const int height = lesser(pairs.x.rows - top, TILE);
    const unsigned columns = columns_before(lesser(pairs.y.rows - left, TILE));
    const double* const x_stored = pairs.x_totals.row(pairs.item, top).data;
    const double* const y_stored = pairs.y_totals.row(pairs.item, left + first_column()).data;
    // A store might change them, for all that the compiler knows, so it would read them again.
    YTotals y_totals[SPAN] = {};
#pragma unroll
    for (int j = 0; j < SPAN; ++j)
        if (columns >> j & 1) y_totals[j].read(y_stored, COLUMN_STEP * j);
    unsigned long long inaccurate = 0;
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
        const int row = own_row(i);
        if (row >= height) continue;
        XTotals x_totals;
        x_totals.read(x_stored, row);
        Real values[SPAN];
        unsigned row_inaccurate = 0;
#pragma unroll
        for (int j = 0; j < SPAN; ++j) {
            const Epilogue pair = epilogue(totals[i][j], param_buffer, x_totals, y_totals[j]);
            values[j] = pair.value;
            if (!pair.is_accurate) row_inaccurate |= 1 << j;
        }
        const unsigned wanted = columns & ~sink.unwanted(row);
        const auto line = sink.line(row, first_column());
#pragma unroll
        for (int j = 0; j < SPAN; ++j)
            if ((wanted & ~row_inaccurate) >> j & 1) line.take(COLUMN_STEP * j, values[j]);
        inaccurate |= (unsigned long long)(wanted & row_inaccurate) << i * SPAN;
    }
    if constexpr (HAS_FALLBACK) {
        for (; inaccurate; inaccurate &= inaccurate - 1) {
            const unsigned cell = __ffsll(inaccurate) - 1;
            const int row = own_row(cell / SPAN);
            const int column = first_column() + cell % SPAN * COLUMN_STEP;
            const auto x = pairs.x.row(pairs.item, top + row);
            const auto y = pairs.y.row(pairs.item, left + column);
            sink.line(row, column).take(0, fallback_value(param_buffer, x, y));
        }
    }
}

// Where a block stands, in a grid that has one for each tile of each batch item. The blocks go
// down strips of tiles, so that those which run at one time find each other's rows in the cache.
struct Place {
    Index item, top, left;

    static constexpr unsigned STRIP = 16;

    Place(Index n_rows, Index n_columns) {
        const unsigned across = ceil_div(n_columns, TILE), down = ceil_div(n_rows, TILE);
        const unsigned tile = blockIdx.x % (across * down), first = tile / across / STRIP * STRIP;
        const unsigned in_strip = tile - first * across, height = lesser(down - first, STRIP);
        item = blockIdx.x / (across * down);
        top = Index(first + in_strip % height) * TILE;
        left = Index(in_strip / height) * TILE;
    }
};
