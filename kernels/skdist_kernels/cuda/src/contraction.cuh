// The contraction that runs every metric, through shared memory:
//
//                      y page: DEPTH features of TILE rows
//                      +-----------------------------+
//     x page: DEPTH  x | 16 x 16 threads. Each holds |   While one pair of pages is used,
//     features of    x | SPAN x SPAN pairs, 16 apart |   the next is fetched into registers,
//     TILE rows      x | so that stores coalesce.    |   and then staged in the other pair.
//                      +-----------------------------+
//
// The rendered part supplies Sums, XSide, YSide and add_terms.
#include "pairs.cuh"

constexpr int SIDE = TILE / SPAN, DEPTH = 8;
constexpr int FETCHES = TILE * DEPTH / THREADS;
// A thread reads shared memory in groups of up to 16 bytes.
constexpr int GROUP = SPAN < 16 / sizeof(Element) ? SPAN : 16 / sizeof(Element);

static_assert(SIDE * SIDE == THREADS && FETCHES >= 1 && SPAN * SPAN <= 64 && RUN % DEPTH == 0);

struct alignas(GROUP * sizeof(Element)) Group {
    Element at[GROUP];
};

// Within the tile, this thread's pair (i, j) is at own_row(i) and first_column() + COLUMN_STEP * j.
constexpr int COLUMN_STEP = SIDE;

inline int own_row(int i) { return threadIdx.x / SIDE + SIDE * i; }
inline int first_column() { return threadIdx.x % SIDE; }

// The channels of one side for DEPTH features. The spare group spreads stores over the banks.
template <class Side>
struct Page {
    Group groups[Side::CHANNELS][DEPTH][TILE / GROUP + 1];

    // The rows of a thread stand together, in groups.
    static int row_at(unsigned place) {
        return place / GROUP % SIDE + SIDE * (place / GROUP / SIDE * GROUP + place % GROUP);
    }

    void put(int depth, unsigned place, const Element* channels) {
#pragma unroll
        for (int c = 0; c < Side::CHANNELS; ++c)
            groups[c][depth][place / GROUP].at[place % GROUP] = channels[c];
    }

    void get(int depth, int owner, Element (&channels)[SPAN][Side::CHANNELS]) const {
#pragma unroll
        for (int c = 0; c < Side::CHANNELS; ++c)
#pragma unroll
            for (int g = 0; g < SPAN / GROUP; ++g) {
                const Group group = groups[c][depth][g * SIDE + owner];
#pragma unroll
                for (int e = 0; e < GROUP; ++e) channels[g * GROUP + e][c] = group.at[e];
            }
    }
};

struct alignas(FETCHES * sizeof(Element)) Fetched {
    Element at[FETCHES];
};

// Brings one side's rows to its pages. A thread takes FETCHES features of one row, and a warp reads
// whole sectors, along the features or along the rows. So any layout is read in place.
template <class Side>
struct Loader {
    const Element* source;
    Index stride;
    int depth, place;
    bool is_aligned;
    Fetched fetched = {};

    Loader(const In<Element>& rows, Index item, Index first) : stride(rows.column_stride) {
        const bool column_major = rows.row_stride == 1;
        depth = FETCHES * (column_major ? threadIdx.x / TILE : threadIdx.x % (THREADS / TILE));
        place = column_major ? threadIdx.x % TILE : threadIdx.x / (THREADS / TILE);
        // Past the edge a thread repeats the last row.
        const Index row = lesser(first + Page<Side>::row_at(place), rows.rows - 1);
        source = rows.row(item, row).data + depth * stride;
        const Index offset = Index(rows.row(item, 0).data) | rows.row_stride * sizeof(Element);
        is_aligned = stride == 1 && offset % sizeof(Fetched) == 0;
    }

    // The page has `count` features.
    void fetch(int count) {
        if (is_aligned && count == DEPTH) {
            fetched = *reinterpret_cast<const Fetched*>(source);
        } else {
            const Element* at = source;
#pragma unroll
            for (int f = 0; f < FETCHES; ++f, at += stride)
                if (depth + f < count) fetched.at[f] = *at;
        }
        source += DEPTH * stride;
    }

    // What this puts past the last feature is never read.
    void stage(Page<Side>& page, ParamBuffer<Real> param_buffer, Index start) const {
#pragma unroll
        for (int f = 0; f < FETCHES; ++f) {
            Element channels[Side::CHANNELS];
            const Index feature = lesser(start + depth + f, param_buffer.n_features - 1);
            Side::channels(param_buffer, feature, fetched.at[f], channels);
            page.put(depth + f, place, channels);
        }
    }
};

__forceinline__ void add_feature(
    Cells& runs, const Page<XSide>& x_page, const Page<YSide>& y_page,
    ParamBuffer<Real> param_buffer, Index start, int depth
) {
    Element x[SPAN][XSide::CHANNELS], y[SPAN][YSide::CHANNELS];
    x_page.get(depth, own_row(0), x);
    y_page.get(depth, first_column(), y);
#pragma unroll
    for (int i = 0; i < SPAN; ++i)
#pragma unroll
        for (int j = 0; j < SPAN; ++j)
            add_terms(runs[i][j], param_buffer, start + depth, x[i], y[j]);
}

// The joint reductions of the tile at (top, left). Every thread of the block must call it.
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
        const int page = start / DEPTH & 1, count = next_count;
        next_count = lesser(n_features - start - DEPTH, DEPTH);
        x.stage(x_pages[page], param_buffer, start);
        y.stage(y_pages[page], param_buffer, start);
        __syncthreads();  // The pages are whole, and nobody still reads the other two.
        x.fetch(next_count);
        y.fetch(next_count);
        if (SPAN > 2 && count == DEPTH) {
#pragma unroll
            for (int depth = 0; depth < DEPTH; ++depth)
                add_feature(runs, x_pages[page], y_pages[page], param_buffer, start, depth);
        } else {
#pragma unroll(SPAN > 2 ? 1 : 2)
            for (int depth = 0; depth < count; ++depth)
                add_feature(runs, x_pages[page], y_pages[page], param_buffer, start, depth);
        }
        if (!ONE_RUN && (start + DEPTH) % RUN == 0) close_runs(totals, runs);
    }
    close_runs(totals, runs);
    __syncthreads();  // The pages are free for the next tile.
}
