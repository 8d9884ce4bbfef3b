// Copies the upper triangle of each square onto the lower. A block transposes one tile, through
// shared memory so that both the reads and the writes coalesce.
#include "views.cuh"
#include "rendered.cuh"

constexpr int TILE = 32;

KERNEL(1) mirror(Out<Real> squares) {
    // The spare column spreads a column of the tile over the banks.
    __shared__ Real tile[TILE][TILE + 1];
    const Index n = squares.rows;
    const Index tiles_across = ceil_div(n, TILE);
    const Index item = blockIdx.x / tiles_across / tiles_across;
    const Index top = blockIdx.x / tiles_across % tiles_across * TILE;
    const Index left = blockIdx.x % tiles_across * TILE;
    if (top > left) return;

    const int lane = threadIdx.x % TILE;
    for (int row = threadIdx.x / TILE; row < TILE; row += THREADS / TILE) {
        const Index i = top + row;
        const Index j = left + lane;
        if (i < j && j < n) tile[row][lane] = squares.row(item, i)[j];
    }
    __syncthreads();
    for (int column = threadIdx.x / TILE; column < TILE; column += THREADS / TILE) {
        const Index i = top + lane;
        const Index j = left + column;
        if (i < j && j < n) squares.row(item, j)[i] = tile[lane][column];
    }
}
