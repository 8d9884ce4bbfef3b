// Copies the upper triangle of each square onto the lower. A block transposes a tile at a time,
// through shared memory so that both the reads and the writes coalesce.
#include "views.cuh"
#include "rendered.cuh"

constexpr int TILE = 32;

// Each block takes every `n_blocks`-th tile. If `differs` is not empty, it holds the flag of
// equal.cu for the two operands, and nothing is copied unless they are equal.
KERNEL(1) mirror(Out<Real> squares, In<Index> differs, Index n_blocks) {
    // The spare column spreads a column of the tile over the banks.
    __shared__ Real tile[TILE][TILE + 1];
    if (differs.columns && *differs.data) return;

    const Index n = squares.rows;
    const Index tiles_across = ceil_div(n, TILE);
    const Index n_tiles = squares.items * tiles_across * tiles_across;
    const int lane = threadIdx.x % TILE;
    for (Index place = blockIdx.x; place < n_tiles; place += n_blocks) {
        const Index item = place / tiles_across / tiles_across;
        const Index top = place / tiles_across % tiles_across * TILE;
        // Each row of tiles is rotated by its own number, so no block stays below the diagonal.
        const Index left = (place + top / TILE) % tiles_across * TILE;
        if (top > left) continue;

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
        __syncthreads();  // The shared tile is free for the next one.
    }
}
