// Keeps the k nearest of each row. The columns are shared out among several partial lists, so that
// a few queries still fill the GPU, and no two blocks ever touch one list.
//
// A block has one tile of one item's rows and one list of each, and takes every n_lists-th tile of
// columns. For each tile, all its threads set aside the pairs that beat their row's bound. Then one
// thread for each row, its owner, inserts those in the row's heap.
#include "filter.cuh"
#include "neighbours.cuh"
#include "tile.cuh"

constexpr int FLAG_WORDS = TILE / 32;

// The sink that sets aside the pairs that beat their row's bound. After the first tiles few do.
struct Candidates {
    const Real* bounds;             // The k-th distance so far of each row.
    unsigned (*flags)[FLAG_WORDS];  // A bit for each pair of the tile that is a candidate.
    Real* values;                   // The candidates' distances, at their places in the tile.

    struct Line {
        Real bound;
        unsigned* flags;
        Real* values;
        unsigned first_column;

        void take(int offset, Real value) const {
            // A tie loses to the lower index, which came first. An unfilled list's bound is NaN,
            // or just above the largest distance that may be found.
            if (value >= bound) return;
            const unsigned column = first_column + offset;
            values[column] = value;
            atomicOr(&flags[column / 32], 1u << column % 32);
        }
    };

    unsigned unwanted(int) const { return 0; }

    Line line(int row, unsigned column) const {
        return {bounds[row], flags[row], values + row * TILE, column};
    }
};

// Moves one row's candidates to its heap if the filter admits them, clears their flags and lowers
// the row's bound. If it were inlined, it would take registers from the tile.
__noinline__ void insert_candidates(
    Neighbours<Real> heap, Index k, unsigned* flags, const Real* values, Index first_index,
    const Filter<Real>& filter, Index query, Real& bound
) {
    for (int word = 0; word < FLAG_WORDS; ++word) {
        for (unsigned& pending = flags[word]; pending; pending &= pending - 1) {
            const int column = 32 * word + __ffsll(pending) - 1;
            const Index index = first_index + column;
            Real distance = values[column];
            if (filter.admits(query, index, distance)) heap.offer({distance, index}, k);
            bound = heap.distances[0];
        }
    }
}

// Row j of `y` is the reference with the index first_index + j. `distances` and `indices` are heaps
// of shape (items * rows, lists, k), which start empty and may be carried from one block of columns
// to the next. `candidates` is scratch of shape (1, blocks, TILE * TILE).
KERNEL(BLOCKS_AT_ONCE) nearest(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    In<Index> skipped, In<int> query_groups, In<Real> query_floors, In<Byte> allowed,
    In<int> groups, In<Real> floors, Index wants_same_group, Real max_distance,
    Index first_index, Out<Real> distances, Out<Index> indices, Out<Real> candidates
) {
    __shared__ Real bounds[TILE];
    __shared__ unsigned flags[TILE][FLAG_WORDS];
    __shared__ Filter<Real> filter;
    const unsigned n_lists = distances.rows;
    const unsigned list = blockIdx.x % n_lists;
    const unsigned row = threadIdx.x;
    const unsigned tiles_down = ceil_div(x.rows, TILE);
    // These four are volatile, so that addresses made from them do not crowd out the tile's sums.
    const volatile unsigned item = blockIdx.x / n_lists / tiles_down;
    const volatile Index top = Index(blockIdx.x / n_lists % tiles_down) * TILE;
    const volatile Index top_in_batch = Index(item) * x.rows + top;
    Real* const volatile values = candidates.row(0, blockIdx.x).data;
    const auto owns_row = [&] { return row < TILE && top + row < x.rows; };

    if (threadIdx.x == 0) {
        filter = make_filter(
            skipped, query_groups, query_floors, allowed, groups, floors, wants_same_group,
            max_distance, item
        );
    }
    if (owns_row()) {
        bounds[row] = distances.row(top_in_batch + row, list)[0];
        for (int word = 0; word < FLAG_WORDS; ++word) flags[row][word] = 0;
    }
    for (unsigned tile = list; tile < ceil_div(y.rows, TILE); tile += n_lists) {
        const Index left = Index(tile) * TILE;
        const Pairs pairs{x, y, x_totals, y_totals, param_buffers, item};
        Cells totals;
        // The barriers inside come between the owners' writes and the sink's reads.
        contract(pairs, top, left, totals);
        run_epilogue(pairs, top, left, totals, Candidates{bounds, flags, values});
        __syncthreads();  // Every candidate is flagged.
        if (!owns_row()) continue;
        insert_candidates(
            list_at(distances, indices, top_in_batch + row, list), distances.columns, flags[row],
            values + row * TILE, first_index + left, filter, top + row, bounds[row]
        );
    }
}
