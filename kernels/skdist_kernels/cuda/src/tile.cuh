// The second half of a tile: the epilogue turns each pair's sums into its value, which goes to a
// sink. A sink is a struct with two methods, whose rows and columns count from the tile's corner:
//
//     unwanted(row)       has a bit for each of the thread's columns that is to be left out.
//     line(row, column)   gives an object for one row. Its take(offset, value) receives the value
//                         of the pair (row, column + offset).
//
// The rendered part supplies XTotals, YTotals, epilogue, HAS_FALLBACK and fallback_value. It also
// includes contraction.cuh or split_product.cuh, for contract and the places of a thread's pairs.
#include "reductions.cuh"
#include "rendered.cuh"

// Returns a bit for each of the thread's columns that lies before the tile's column `stop`.
inline unsigned columns_before(int stop) {
    const int count = (stop - first_column() + COLUMN_STEP - 1) / COLUMN_STEP;
    const int clamped = count < 0 ? 0 : count < SPAN ? count : SPAN;
    return (1u << clamped) - 1;
}

// Hands a sink the values of the tile at (top, left). Pairs that fail their guard come last, from
// the fallback, so that the threads of a warp recompute their pairs side by side.
template <class Sink>
__forceinline__ void run_epilogue(
    const Pairs& pairs, Index top, Index left, const Cells& totals, const Sink& sink
) {
    const ParamBuffer<Real> param_buffer = pairs.param_buffer();
    const int height = lesser(pairs.x.rows - top, TILE);
    const unsigned real_columns = columns_before(lesser(pairs.y.rows - left, TILE));
    const double* const x_stored = pairs.x_totals.row(pairs.item, top).data;
    const double* const y_stored = pairs.y_totals.row(pairs.item, left + first_column()).data;

    // These are read once, here. The compiler would read them again after each store of the sink.
    YTotals y_totals[SPAN] = {};
#pragma unroll
    for (int j = 0; j < SPAN; ++j) {
        if (real_columns >> j & 1) y_totals[j].read(y_stored, COLUMN_STEP * j);
    }

    // Bit i * SPAN + j is set if the thread's pair (i, j) must be recomputed.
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

        const unsigned wanted = real_columns & ~sink.unwanted(row);
        const auto line = sink.line(row, first_column());
#pragma unroll
        for (int j = 0; j < SPAN; ++j) {
            if ((wanted & ~row_inaccurate) >> j & 1) line.take(COLUMN_STEP * j, values[j]);
        }
        inaccurate |= (unsigned long long)(wanted & row_inaccurate) << i * SPAN;
    }

    if constexpr (HAS_FALLBACK) {
        // Each turn takes the lowest set bit, and then clears it.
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

// The tile of this block, in a grid that has a block for each tile of each batch item. The blocks
// go down the columns of a strip of tiles, so that those which run at one time find each other's
// rows in the cache.
struct Place {
    Index item, top, left;

    static constexpr unsigned STRIP = 16;  // The height of a strip, in tiles.

    Place(Index n_rows, Index n_columns) {
        const unsigned tiles_across = ceil_div(n_columns, TILE);
        const unsigned tiles_down = ceil_div(n_rows, TILE);
        const unsigned in_item = blockIdx.x % (tiles_across * tiles_down);
        const unsigned strip_top = in_item / tiles_across / STRIP * STRIP;
        const unsigned in_strip = in_item - strip_top * tiles_across;
        const unsigned strip_height = lesser(tiles_down - strip_top, STRIP);
        item = blockIdx.x / (tiles_across * tiles_down);
        top = Index(strip_top + in_strip % strip_height) * TILE;
        left = Index(in_strip / strip_height) * TILE;
    }
};
