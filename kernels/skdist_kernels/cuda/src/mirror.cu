// Copies the upper triangle of each square onto the lower, through shared memory so that both
// the reads and the writes coalesce.
#include "views.cuh"
#include "rendered.cuh"

constexpr int TILE = 32;

KERNEL(1) mirror(Out<Real> squares) {
    __shared__ Real tile[TILE][TILE + 1];
    const Index n = squares.rows, across = ceil_div(n, TILE), item = blockIdx.x / across / across;
    const Index top = blockIdx.x / across % across * TILE, left = blockIdx.x % across * TILE;
    if (top > left) return;

    const int lane = threadIdx.x % TILE;
    for (int line = threadIdx.x / TILE; line < TILE; line += THREADS / TILE) {
        const Index i = top + line, j = left + lane;
        if (i < j && j < n) tile[line][lane] = squares.row(item, i)[j];
    }
    __syncthreads();
    for (int line = threadIdx.x / TILE; line < TILE; line += THREADS / TILE) {
        const Index i = top + lane, j = left + line;
        if (i < j && j < n) squares.row(item, j)[i] = tile[lane][line];
    }
}
