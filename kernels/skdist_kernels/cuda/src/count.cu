// Counts the pairs in each bin of a histogram, or sums the products of their weights. Atomic
// additions are safe here, because all sums are integers, which are the same in any order.
//
// The rendered part also supplies IS_WEIGHTED, WORD_BITS and SharedWord.
#include "tile.cuh"

// A count is one word. A sum of products has one for the whole parts and one for the fractions.
constexpr int WORDS = IS_WEIGHTED ? 2 : 1;

// The first words are summed in shared memory, where the atomics of many blocks do not collide.
// They take 4 KiB, which fits beside the tile.
constexpr int SHARED_WORDS = 4096 / sizeof(SharedWord);

// The weights of one side of a tile. A weight is its factor times a power of two for its slot.
struct Weights {
    Row<const double> factors;
    Row<const int> slots;
    Index first;  // The place of the tile's first row or column.
};

// The sink that adds each pair to its bin.
struct Count {
    const Real* edges;
    Index n_bins;
    Weights rows, columns;
    SharedWord* shared_words;
    unsigned long long* global_words;
    // The tile's first row counts the columns from this one on, and each later row one fewer.
    int first_counted;

    struct Line {
        const Count& sink;
        int row, column;

        void take(int offset, Real value) const { sink.add(value, row, column + offset); }
    };

    unsigned unwanted(int row) const { return columns_before(first_counted + row); }

    Line line(int row, int column) const { return {*this, row, column}; }

    // A negative term wraps around, which leaves the right bits in the signed sum.
    void add_to_word(Index at, long long term) const {
        if (at < SHARED_WORDS) atomicAdd(shared_words + at, SharedWord(term));
        else atomicAdd(global_words + at, (unsigned long long)term);
    }

    // Finds the value's bin by a binary search. Inlined, it would be repeated for each of a
    // thread's pairs.
    __noinline__ void add(Real value, int row, int column) const {
        const bool is_inside = value >= edges[0] && value <= edges[n_bins];  // NaN is not.
        if (!is_inside) return;
        Index bin = 0;
        for (Index n_candidates = n_bins; n_candidates > 1; n_candidates -= n_candidates / 2) {
            const Index middle = bin + n_candidates / 2;
            if (edges[middle] <= value) bin = middle;
        }
        if (!IS_WEIGHTED) return add_to_word(bin, 1);

        const Index i = rows.first + row;
        const Index j = columns.first + column;
        const Index at = ((rows.slots[i] + columns.slots[j]) * n_bins + bin) * WORDS;
        const double product = rows.factors[i] * columns.factors[j];
        const long long whole = (long long)product;
        add_to_word(at, whole);
        add_to_word(at + 1, (long long)((product - double(whole)) * double(1ll << WORD_BITS)));
    }
};

// min_shift   Only the pairs (i, j) of the block with j - i >= min_shift count.
// edges       The lowest value of each bin, and then the highest value of the last.
// x_factors, x_slots, y_factors, y_slots
//             (1, items, rows of that side), or empty unless IS_WEIGHTED.
// words       (slots, bins, WORDS), contiguous: the sums that the block is added to.
KERNEL(BLOCKS_AT_ONCE) count(
    In<Element> x, In<Element> y, In<double> x_totals, In<double> y_totals, In<Real> param_buffers,
    Index min_shift, In<Real> edges, In<double> x_factors, In<int> x_slots, In<double> y_factors,
    In<int> y_slots, Out<Index> words
) {
    __shared__ SharedWord shared_words[SHARED_WORDS];
    const Place place(x.rows, y.rows);
    // From -TILE down, all the tile's pairs count. Stopping there makes the number fit in an int.
    const Index first_counted = greater(place.top - place.left + min_shift, -TILE);
    if (first_counted >= TILE) return;

    const Index n_shared = lesser(words.items * words.rows * WORDS, SHARED_WORDS);
    for (int at = threadIdx.x; at < n_shared; at += THREADS) shared_words[at] = 0;

    const Pairs pairs{x, y, x_totals, y_totals, param_buffers, place.item};
    Cells totals;
    // The barriers inside this call also come between the zeros above and the first counts.
    contract(pairs, place.top, place.left, totals);
    auto* const global_words = reinterpret_cast<unsigned long long*>(words.data);
    const Weights rows{x_factors.row(0, place.item), x_slots.row(0, place.item), place.top};
    const Weights columns{y_factors.row(0, place.item), y_slots.row(0, place.item), place.left};
    const Count sink{
        edges.data, words.rows, rows, columns, shared_words, global_words, int(first_counted)
    };
    run_epilogue(pairs, place.top, place.left, totals, sink);
    __syncthreads();

    for (int at = threadIdx.x; at < n_shared; at += THREADS) {
        const unsigned long long in_block = shared_words[at];
        if (in_block != 0) atomicAdd(global_words + at, in_block);
    }
}
