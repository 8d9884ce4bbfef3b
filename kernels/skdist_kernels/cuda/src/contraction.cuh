// The contraction that runs every metric on the ordinary cores. It is tiled as a GEMM is, through
// double-buffered pages of shared memory:
//
//                      y page: DEPTH features of TILE rows
//                      +-----------------------------+
//     x page: DEPTH  x | 16 x 16 threads. Each holds |   While one pair of pages is used,
//     features of    x | SPAN x SPAN pairs, 16 apart |   the next is fetched into registers,
//     TILE rows      x | so that stores coalesce.    |   and then staged in the other pair.
//                      +-----------------------------+
//
// A page holds channels: the values that the terms need of one feature of one row, such as the
// feature itself and its logarithm. They are computed once, as the page is staged.
//
// The rendered part supplies Sums, XSide, YSide and add_terms.
#include "pairs.cuh"

constexpr int SIDE = TILE / SPAN;  // The threads on each side of the block's square.
constexpr int DEPTH = 8;           // The features in a page.
constexpr int FETCHES = TILE * DEPTH / THREADS;  // The features that one thread brings to a page.
// A thread reads shared memory in groups of elements, of up to 16 bytes.
constexpr int GROUP = SPAN < 16 / sizeof(Element) ? SPAN : 16 / sizeof(Element);

static_assert(SIDE * SIDE == THREADS && FETCHES >= 1 && RUN % DEPTH == 0);
static_assert(SPAN * SPAN <= 64, "The epilogue keeps a bit for each pair in one 64-bit word.");

struct alignas(GROUP * sizeof(Element)) Group {
    Element at[GROUP];
};

// Within the tile, this thread's pair (i, j) is at own_row(i) and first_column() + COLUMN_STEP * j.
constexpr int COLUMN_STEP = SIDE;

inline int own_row(int i) { return threadIdx.x / SIDE + SIDE * i; }
inline int first_column() { return threadIdx.x % SIDE; }

// The channels of one side's TILE rows, for DEPTH features. The rows are permuted, so that those of
// one thread stand together in groups. A row's position after that is its slot.
template <class Side>
struct Page {
    // The spare group spreads the stores over the banks.
    Group groups[Side::CHANNELS][DEPTH][TILE / GROUP + 1];

    // Returns the row of the tile that a slot holds.
    static int row_at(unsigned slot) {
        const unsigned owner = slot / GROUP % SIDE;
        const unsigned within_span = slot / GROUP / SIDE * GROUP + slot % GROUP;
        return owner + SIDE * within_span;
    }

    // Stores the channels of one feature of one row.
    void put(int depth, unsigned slot, const Element* channels) {
#pragma unroll
        for (int channel = 0; channel < Side::CHANNELS; ++channel) {
            groups[channel][depth][slot / GROUP].at[slot % GROUP] = channels[channel];
        }
    }

    // Loads the channels of one feature, for the SPAN rows that start at the row `owner`.
    void get(int depth, int owner, Element (&channels)[SPAN][Side::CHANNELS]) const {
#pragma unroll
        for (int channel = 0; channel < Side::CHANNELS; ++channel) {
#pragma unroll
            for (int g = 0; g < SPAN / GROUP; ++g) {
                const Group group = groups[channel][depth][g * SIDE + owner];
#pragma unroll
                for (int e = 0; e < GROUP; ++e) channels[g * GROUP + e][channel] = group.at[e];
            }
        }
    }
};

// The features that one thread has loaded, and has yet to stage.
struct alignas(FETCHES * sizeof(Element)) Fetched {
    Element at[FETCHES];
};

// Brings one side's rows to its pages. A thread takes FETCHES features of one row, and a warp reads
// whole sectors, along the features or along the rows. So any layout is read in place.
template <class Side>
struct Loader {
    const Element* source;  // This thread's first feature in the next page.
    Index stride;
    int depth;        // The place of that feature in a page.
    int slot;         // The place of this thread's row in a page.
    bool is_aligned;  // Whether one wide load can take all FETCHES features.
    Fetched fetched = {};

    Loader(const In<Element>& rows, Index item, Index first_row) : stride(rows.column_stride) {
        constexpr int THREADS_PER_ROW = THREADS / TILE;
        const bool column_major = rows.row_stride == 1;
        depth = FETCHES * (column_major ? threadIdx.x / TILE : threadIdx.x % THREADS_PER_ROW);
        slot = column_major ? threadIdx.x % TILE : threadIdx.x / THREADS_PER_ROW;
        // Past the edge a thread repeats the last row.
        const Index row = lesser(first_row + Page<Side>::row_at(slot), rows.rows - 1);
        source = rows.row(item, row).data + depth * stride;
        // Every row is aligned if the first one and the step between rows both are.
        const Index first_address = Index(rows.row(item, 0).data);
        const Index address_bits = first_address | rows.row_stride * sizeof(Element);
        is_aligned = stride == 1 && address_bits % sizeof(Fetched) == 0;
    }

    // Loads this thread's part of the next page, which has `count` features, into registers.
    void fetch(int count) {
        if (is_aligned && count == DEPTH) {
            fetched = *reinterpret_cast<const Fetched*>(source);
        } else {
            const Element* at = source;
#pragma unroll
            for (int f = 0; f < FETCHES; ++f, at += stride) {
                if (depth + f < count) fetched.at[f] = *at;
            }
        }
        source += DEPTH * stride;
    }

    // Puts the channels of what was fetched in a page, whose first feature is `start`. Whatever it
    // puts past the last feature is never read.
    void stage(Page<Side>& page, ParamBuffer<Real> param_buffer, Index start) const {
#pragma unroll
        for (int f = 0; f < FETCHES; ++f) {
            Element channels[Side::CHANNELS];
            const Index feature = lesser(start + depth + f, param_buffer.n_features - 1);
            Side::channels(param_buffer, feature, fetched.at[f], channels);
            page.put(depth + f, slot, channels);
        }
    }
};

// Adds one feature of the pages to the sums of all this thread's pairs.
__forceinline__ void add_feature(
    Cells& runs, const Page<XSide>& x_page, const Page<YSide>& y_page,
    ParamBuffer<Real> param_buffer, Index start, int depth
) {
    Element x[SPAN][XSide::CHANNELS], y[SPAN][YSide::CHANNELS];
    x_page.get(depth, own_row(0), x);
    y_page.get(depth, first_column(), y);
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
#pragma unroll
        for (int j = 0; j < SPAN; ++j) {
            add_terms(runs[i][j], param_buffer, start + depth, x[i], y[j]);
        }
    }
}

// Computes the joint reductions of the tile at (top, left). Every thread of the block must call it.
// It is static because a host's sanitizer puts no guard around the pages of an inline function.
static __forceinline__ void contract(const Pairs& pairs, Index top, Index left, Cells& totals) {
    __shared__ Page<XSide> x_pages[2];
    __shared__ Page<YSide> y_pages[2];
    const ParamBuffer<Real> param_buffer = pairs.param_buffer();
    const Index n_features = param_buffer.n_features;
    Loader<XSide> x(pairs.x, pairs.item, top);
    Loader<YSide> y(pairs.y, pairs.item, left);
    Cells runs;

    // The features are never padded, as a term need not be 0 at any particular value.
    int next_count = lesser(n_features, DEPTH);
    x.fetch(next_count);
    y.fetch(next_count);
    for (Index start = 0; next_count > 0; start += DEPTH) {
        const int page = start / DEPTH & 1;
        const int count = next_count;
        next_count = lesser(n_features - start - DEPTH, DEPTH);
        x.stage(x_pages[page], param_buffer, start);
        y.stage(y_pages[page], param_buffer, start);
        __syncthreads();  // The pages are whole, and nobody still reads the other two.

        x.fetch(next_count);
        y.fetch(next_count);
        // The smallest span is for long terms, which are not worth unrolling for a whole page.
        if (SPAN > 2 && count == DEPTH) {
#pragma unroll
            for (int depth = 0; depth < DEPTH; ++depth) {
                add_feature(runs, x_pages[page], y_pages[page], param_buffer, start, depth);
            }
        } else {
#pragma unroll(SPAN > 2 ? 1 : 2)
            for (int depth = 0; depth < count; ++depth) {
                add_feature(runs, x_pages[page], y_pages[page], param_buffer, start, depth);
            }
        }
        if (!ONE_RUN && (start + DEPTH) % RUN == 0) close_runs(totals, runs);
    }
    close_runs(totals, runs);
    __syncthreads();  // The pages are free for the next tile.
}
