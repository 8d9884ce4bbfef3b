// The tile loop, which runs every metric. A block computes TILE x TILE pairs:
//
//                      y page: DEPTH features of TILE rows
//                      +-----------------------------+
//     x page: DEPTH  x | 16 x 16 threads. Each holds |   While one pair of pages is used,
//     features of    x | SPAN x SPAN pairs, 16 apart |   the next is fetched into registers,
//     TILE rows      x | so that stores coalesce.    |   and then staged in the other pair.
//                      +-----------------------------+
//
// The rendered part supplies Sums, XSide, YSide, add_terms, finish and fallback_value.
#include "reductions.cuh"
#include "rendered.cuh"

constexpr int SIDE = 16, TILE = SIDE * SPAN, DEPTH = 8;
constexpr int FETCHES = TILE * DEPTH / THREADS;
// A thread reads shared memory in groups of up to 16 bytes.
constexpr int GROUP = SPAN < 16 / sizeof(Element) ? SPAN : 16 / sizeof(Element);
// Sums that fit in 64 registers leave room for a second block. One run needs no separate totals.
constexpr int BLOCKS_AT_ONCE = sizeof(Sums) * SPAN * SPAN * (ONE_RUN ? 1 : 2) <= 256 ? 2 : 1;

static_assert(SIDE * SIDE == THREADS && FETCHES >= 1 && SPAN * SPAN <= 64 && RUN % DEPTH == 0);

struct alignas(GROUP * sizeof(Element)) Group {
    Element at[GROUP];
};

// The rows of one batch item, with their own reductions and the parameters.
struct Pairs {
    In<Element> x, y;
    In<double> x_totals, y_totals;
    In<Real> tables;
    Index item;

    Table<Real> table() const { return {tables.row(item, 0).data, x.columns}; }
};

// The row and the column, within the tile, of this thread's pair (i, j).
inline int own_row(int i) { return threadIdx.x / SIDE + SIDE * i; }
inline int own_column(int j) { return threadIdx.x % SIDE + SIDE * j; }

// The channels of one side for DEPTH features. The spare group spreads stores over the banks.
template <class Side>
struct Page {
    Group groups[Side::CHANNELS][DEPTH][TILE / GROUP + 1];

    void put(int depth, int row, const Element* channels) {
        const int owner = row % SIDE, index = row / SIDE;
#pragma unroll
        for (int c = 0; c < Side::CHANNELS; ++c)
            groups[c][depth][index / GROUP * SIDE + owner].at[index % GROUP] = channels[c];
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

// Brings one side's rows to its pages. Neighbouring threads read neighbouring addresses, along
// the features or along the rows, so any layout is read in place and none needs alignment.
template <class Side>
struct Loader {
    const Element* source;
    Index fetch_stride, page_stride;
    int depth, row, n_rows;
    Element fetched[FETCHES];

    static constexpr int ROWS_AT_ONCE = THREADS / DEPTH;

    Loader(const In<Element>& rows, Index item, Index first) {
        const bool column_major = rows.row_stride == 1;
        depth = column_major ? threadIdx.x / ROWS_AT_ONCE : threadIdx.x % DEPTH;
        row = column_major ? threadIdx.x % ROWS_AT_ONCE : threadIdx.x / DEPTH;
        n_rows = lesser(rows.rows - first, TILE);
        source = rows.row(item, first + row).data + depth * rows.column_stride;
        fetch_stride = ROWS_AT_ONCE * rows.row_stride;
        page_stride = DEPTH * rows.column_stride;
    }

    void fetch(Index n_left) {
#pragma unroll
        for (int f = 0; f < FETCHES; ++f) {
            const bool exists = depth < n_left && row + f * ROWS_AT_ONCE < n_rows;
            fetched[f] = exists ? source[f * fetch_stride] : Element(1);
        }
        source += page_stride;
    }

    void stage(Page<Side>& page, Table<Real> table, Index start) const {
        if (start + depth >= table.n_features) return;
#pragma unroll
        for (int f = 0; f < FETCHES; ++f) {
            Element channels[Side::CHANNELS];
            Side::channels(table, start + depth, fetched[f], channels);
            page.put(depth, row + f * ROWS_AT_ONCE, channels);
        }
    }
};

using Cells = Sums[SPAN][SPAN];

__forceinline__ void add_feature(
    Cells& runs, const Page<XSide>& x_page, const Page<YSide>& y_page, Table<Real> table,
    Index start, int depth
) {
    Element x[SPAN][XSide::CHANNELS], y[SPAN][YSide::CHANNELS];
    x_page.get(depth, own_row(0), x);
    y_page.get(depth, own_column(0), y);
#pragma unroll
    for (int i = 0; i < SPAN; ++i)
#pragma unroll
        for (int j = 0; j < SPAN; ++j) add_terms(runs[i][j], table, start + depth, x[i], y[j]);
}

__forceinline__ void close_runs(Cells& totals, Cells& runs) {
#pragma unroll
    for (int i = 0; i < SPAN; ++i)
#pragma unroll
        for (int j = 0; j < SPAN; ++j) {
            totals[i][j].merge(runs[i][j]);
            runs[i][j] = Sums();
        }
}

// The joint reductions of the tile at (top, left). Every thread of the block must call it.
// It is static because a host's sanitizer puts no guard around the pages of an inline function.
static __forceinline__ void contract(const Pairs& pairs, Index top, Index left, Cells& totals) {
    __shared__ Page<XSide> x_pages[2];
    __shared__ Page<YSide> y_pages[2];
    const Table<Real> table = pairs.table();
    const Index n_features = table.n_features;
    Loader<XSide> x(pairs.x, pairs.item, top);
    Loader<YSide> y(pairs.y, pairs.item, left);
    Cells runs;

    x.fetch(n_features);
    y.fetch(n_features);
    int page = 0;
    for (Index start = 0; start < n_features; start += DEPTH, page ^= 1) {
        x.stage(x_pages[page], table, start);
        y.stage(y_pages[page], table, start);
        __syncthreads();  // The pages are whole, and nobody still reads the other two.
        x.fetch(n_features - start - DEPTH);
        y.fetch(n_features - start - DEPTH);
        // The features are never padded, as a term need not be 0 at any particular value.
        const int count = lesser(n_features - start, DEPTH);
#pragma unroll 2
        for (int depth = 0; depth < count; ++depth)
            add_feature(runs, x_pages[page], y_pages[page], table, start, depth);
        if (!ONE_RUN && (start + DEPTH) % RUN == 0) close_runs(totals, runs);
    }
    close_runs(totals, runs);
    __syncthreads();  // The pages are free for the next tile.
}

// Hands each pair of the tile that the sink wants to `sink.take(row, column, value)`, counting
// from the tile's corner. Pairs whose value is not trusted come last, from the fallback, so
// that the threads of a warp recompute theirs side by side.
template <class Sink>
__forceinline__ void run_tile(const Pairs& pairs, Index top, Index left, const Sink& sink) {
    Cells totals;
    contract(pairs, top, left, totals);

    const Table<Real> table = pairs.table();
    const int height = lesser(pairs.x.rows - top, TILE), width = lesser(pairs.y.rows - left, TILE);
    unsigned long long doubts = 0;
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
        const int row = own_row(i);
        if (row >= height) continue;
        const double* x_totals = pairs.x_totals.row(pairs.item, top + row).data;
#pragma unroll
        for (int j = 0; j < SPAN; ++j) {
            const int column = own_column(j);
            if (column >= width || !sink.wants(row, column)) continue;
            const double* y_totals = pairs.y_totals.row(pairs.item, left + column).data;
            const Finished pair = finish(totals[i][j], table, x_totals, y_totals);
            if (pair.trusted) sink.take(row, column, pair.value);
            else doubts |= 1ull << (i * SPAN + j);
        }
    }
    if constexpr (HAS_FALLBACK) {
        for (; doubts; doubts &= doubts - 1) {
            const int cell = __ffsll(doubts) - 1;
            const int row = own_row(cell / SPAN), column = own_column(cell % SPAN);
            const auto x = pairs.x.row(pairs.item, top + row);
            const auto y = pairs.y.row(pairs.item, left + column);
            sink.take(row, column, fallback_value(table, x, y));
        }
    }
}

// Where a block stands, in a grid that has one for each tile of each batch item.
struct Place {
    Index item, top, left;

    Place(Index n_rows, Index n_columns) {
        const unsigned across = parts(n_columns, TILE), down = parts(n_rows, TILE);
        item = blockIdx.x / across / down;
        top = Index(blockIdx.x / across % down) * TILE;
        left = Index(blockIdx.x % across) * TILE;
    }
};

// A block's diagonal, column - row, as the tile at (top, left) sees it; out of reach if it is far.
inline int diagonal_in_tile(Index diagonal, Index top, Index left) {
    return lesser(greater(diagonal + top - left, -TILE), TILE);
}
