// Arrays as kernels take them. NVRTC has no standard headers, so nothing here needs one.

using Index = long long;

constexpr int THREADS = 256;

// Every kernel runs a flat grid of THREADS-wide blocks: y and z would stop at 65,535.
#define KERNEL(blocks_at_once) extern "C" __global__ void __launch_bounds__(THREADS, blocks_at_once)

template <class T>
struct Row {
    T* data;
    Index size, stride;

    T& operator[](Index at) const { return data[at * stride]; }
};

// An array of shape (items, rows, columns). Strides count elements, and are 0 on an axis of
// length 1, which therefore broadcasts. launch.py lays out the same fields.
template <class T>
struct View {
    T* data;
    Index items, rows, columns, item_stride, row_stride, column_stride;

    Row<T> row(Index item, Index at) const {
        return {data + item * item_stride + at * row_stride, columns, column_stride};
    }

    // The element at that place in C order. A view of one row needs no division.
    T& flat(Index at) const {
        const Index line = at < columns ? 0 : at / columns, item = line < rows ? 0 : line / rows;
        return row(item, line - item * rows)[at - line * columns];
    }
};

template <class T>
using In = View<const T>;
template <class T>
using Out = View<T>;

inline Index lesser(Index a, Index b) { return a < b ? a : b; }
inline Index greater(Index a, Index b) { return a > b ? a : b; }
inline Index ceil_div(Index whole, Index part) { return (whole + part - 1) / part; }
inline Index thread_in_grid() { return Index(blockIdx.x) * THREADS + threadIdx.x; }

// Neighbouring threads that share one row. Their count is a power of two.
struct Team {
    int size = 1, member = 0;
    Index number = 0;

    Team() = default;
    explicit Team(int size) : size(size) {
        member = threadIdx.x & (size - 1);
        number = thread_in_grid() >> __popc(size - 1);
    }
};

// Where the pair (i, j) of n rows stands in the condensed form, given j > i.
inline Index condensed_at(Index n, Index i, Index j) {
    return i * (n - 1) - i * (i + 1) / 2 + j - 1;
}
