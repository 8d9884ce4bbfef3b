// Keeps the k nearest of each row. The columns are shared out among several partial lists, so
// that a few queries still fill the card, and no two blocks ever touch one list.
#include "contraction.cuh"
#include "heap.cuh"

constexpr int FLAG_WORDS = TILE / 32;

// Sets aside the pairs that beat their row's bound. After the first tiles there are few.
struct Candidates {
    const Real* bounds;
    unsigned (*flags)[FLAG_WORDS];
    Real* values;
    int diagonal;

    bool wants(int row, int column) const { return column - row != diagonal; }

    void take(int row, int column, Real value) const {
        // A tie loses to the lower index, which came first. An unfilled list's bound is NaN.
        if (value >= bounds[row]) return;
        values[row * TILE + column] = value;
        atomicOr(&flags[row][column / 32], 1u << column % 32);
    }
};

// `distances` and `indices` are (lists, rows, k) heaps, which start as NaN and the largest index
// and may be carried from one block of columns to the next. `spare` is (1, blocks, TILE * TILE).
// The pairs with column - row == skipped are left out.
KERNEL(BLOCKS_AT_ONCE) nearest(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> tables,
    Index column0, Index skipped, Out<Real> distances, Out<Index> indices, Out<Real> spare
) {
    __shared__ Real bounds[TILE];
    __shared__ unsigned flags[TILE][FLAG_WORDS];
    const unsigned n_lists = distances.items, list = blockIdx.x % n_lists, row = threadIdx.x;
    const Index top = Index(blockIdx.x / n_lists) * TILE;
    const bool owns_row = row < TILE && top + row < x.rows;
    Real* const values = spare.row(0, blockIdx.x).data;

    if (owns_row) {
        bounds[row] = distances.row(list, top + row)[0];
        for (int word = 0; word < FLAG_WORDS; ++word) flags[row][word] = 0;
    }
    for (Index left = Index(list) * TILE; left < y.rows; left += Index(n_lists) * TILE) {
        // The barriers inside come between the owners' writes and the sink's reads.
        const Candidates sink{bounds, flags, values, diagonal_in_tile(skipped, top, left)};
        run_tile({x, y, x_totals, y_totals, tables, 0}, top, left, sink);
        __syncthreads();  // Every candidate is flagged.
        if (!owns_row) continue;
        for (int word = 0; word < FLAG_WORDS; ++word) {
            for (unsigned& pending = flags[row][word]; pending; pending &= pending - 1) {
                const int column = 32 * word + __ffsll(pending) - 1;
                const Heap<Real> heap{distances.row(list, top + row), indices.row(list, top + row)};
                heap.offer({values[row * TILE + column], column0 + left + column});
                bounds[row] = heap.distances[0];
            }
        }
    }
}
