// Arrays as kernels take them, and the places of threads. NVRTC has no standard headers, so nothing
// here needs one.

using Index = long long;
using Byte = unsigned char;

constexpr int THREADS = 256;

// Declares a kernel, and how many of its blocks should fit on a multiprocessor at once. Every
// kernel runs a flat grid of THREADS-wide blocks, because a grid's y and z would stop at 65,535.
#define KERNEL(blocks_at_once) extern "C" __global__ void __launch_bounds__(THREADS, blocks_at_once)

// A vector whose elements are `stride` apart.
template <class T>
struct Row {
    T* data;
    Index size, stride;

    T& operator[](Index at) const { return data[at * stride]; }
};

// An array of shape (items, rows, columns). Strides count elements, and are 0 on an axis of
// length 1, which therefore broadcasts. View.packed in gpu.py lays out the same fields.
template <class T>
struct View {
    T* data;
    Index items, rows, columns, item_stride, row_stride, column_stride;

    Row<T> row(Index item, Index at) const {
        return {data + item * item_stride + at * row_stride, columns, column_stride};
    }

    // Returns the element at that place in C order. A view of one row needs no division.
    T& flat(Index at) const {
        const Index flat_row = at < columns ? 0 : at / columns;
        const Index item = flat_row < rows ? 0 : flat_row / rows;
        return row(item, flat_row - item * rows)[at - flat_row * columns];
    }
};

// A kernel's signature says which arrays it writes, and launch.py reads that.
template <class T>
using In = View<const T>;
template <class T>
using Out = View<T>;

inline Index lesser(Index a, Index b) { return a < b ? a : b; }
inline Index greater(Index a, Index b) { return a > b ? a : b; }
inline Index ceil_div(Index whole, Index part) { return (whole + part - 1) / part; }
inline Index thread_in_grid() { return Index(blockIdx.x) * THREADS + threadIdx.x; }

// Neighbouring threads that share one row. By default a thread is a team of its own.
struct Team {
    int size = 1;      // A power of two.
    int member = 0;    // This thread's place in the team.
    Index number = 0;  // The team's place in the grid.

    Team() = default;
    explicit Team(int size) : size(size) {
        member = threadIdx.x & (size - 1);
        number = thread_in_grid() >> __popc(size - 1);  // This divides by the size.
    }
};

// Returns where the pair (i, j) of n rows stands in the condensed form, given j > i.
inline Index condensed_at(Index n, Index i, Index j) {
    return i * (n - 1) - i * (i + 1) / 2 + j - 1;
}
