// Keeps the k nearest of each row. The columns are shared out among several partial lists, so
// that a few queries still fill the GPU, and no two blocks ever touch one list.
#include "neighbours.cuh"
#include "tile.cuh"

constexpr int FLAG_WORDS = TILE / 32;

// Sets aside the pairs that beat their row's bound. After the first tiles there are few.
struct Candidates {
    const Real* bounds;
    unsigned (*flags)[FLAG_WORDS];
    Real* values;

    struct Line {
        Real bound;
        unsigned* flags;
        Real* values;
        unsigned first;

        void take(int further, Real value) const {
            // A tie loses to the lower index, which came first. An unfilled list's bound is NaN.
            if (value >= bound) return;
            const unsigned column = first + further;
            values[column] = value;
            atomicOr(&flags[column / 32], 1u << column % 32);
        }
    };

    unsigned unwanted(int) const { return 0; }

    Line line(int row, unsigned column) const {
        return {bounds[row], flags[row], values + row * TILE, column};
    }
};

// Moves one row's candidates to its list. Inlined, this would take registers from the tile.
__noinline__ void check_input(
    Neighbours<Real> heap, Index k, unsigned* flags, const Real* values, Index first_index,
    Index self, Real& bound
) {
    for (int word = 0; word < FLAG_WORDS; ++word)
        for (unsigned& pending = flags[word]; pending; pending &= pending - 1) {
            const int column = 32 * word + __ffsll(pending) - 1;
            if (first_index + column != self) heap.offer({values[column], first_index + column}, k);
            bound = heap.distances[0];
        }
}

// `distances` and `indices` are (rows, lists, k) heaps, which start empty and may be carried from
// one block of columns to the next. `spare` is (1, blocks, TILE * TILE).
KERNEL(BLOCKS_AT_ONCE) nearest(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    Index column0, In<Index> selves, Out<Real> distances, Out<Index> indices, Out<Real> spare
) {
    __shared__ Real bounds[TILE];
    __shared__ unsigned flags[TILE][FLAG_WORDS];
    __shared__ Index own_indices[TILE];
    const unsigned n_lists = distances.rows, list = blockIdx.x % n_lists, row = threadIdx.x;
    // These two are volatile, so that addresses made from them do not crowd out the tile's sums.
    const volatile Index top = Index(blockIdx.x / n_lists) * TILE;
    Real* const volatile values = spare.row(0, blockIdx.x).data;
    const auto owns_row = [&] { return row < TILE && top + row < x.rows; };

    if (owns_row()) {
        bounds[row] = distances.row(top + row, list)[0];
        own_indices[row] = self_of(selves, top + row);
        for (int word = 0; word < FLAG_WORDS; ++word) flags[row][word] = 0;
    }
    for (unsigned tile = list; tile < ceil_div(y.rows, TILE); tile += n_lists) {
        const Index left = Index(tile) * TILE;
        const Pairs pairs{x, y, x_totals, y_totals, param_buffers, 0};
        Cells totals;
        // The barriers inside come between the owners' writes and the sink's reads.
        contract(pairs, top, left, totals);
        run_epilogue(pairs, top, left, totals, Candidates{bounds, flags, values});
        __syncthreads();  // Every candidate is flagged.
        if (!owns_row()) continue;
        check_input(
            list_at(distances, indices, top + row, list), distances.columns, flags[row],
            values + row * TILE, column0 + left, own_indices[row], bounds[row]
        );
    }
}
