// The backward pass for one side. A block has ROWS rows and WIDTH features of the gradient, and
// sums them over one run of the other side's rows, DEPTH at a time. So no sum is shared between
// threads, and add_runs.cu can add the runs up in a fixed order.
//
// The rendered part supplies N_INPUTS, N_COEFFICIENTS, coefficients, add_term and exact.
#include "reductions.cuh"
#include "rendered.cuh"

constexpr int SIDE = 16, DEPTH = 16, ROW_SPAN = 4, ROWS = SIDE * ROW_SPAN, WIDTH = SIDE * SPAN;
constexpr int CELLS = DEPTH * ROWS / THREADS;

static_assert(SIDE * SIDE == THREADS && DEPTH == SIDE && RUN % DEPTH == 0);

// `grad` and `ties` are (items, own rows, other rows), and `inputs` has N_INPUTS such planes for
// each item. `runs` is (items * runs, own rows, features).
KERNEL(2) gradient(
    In<Element> own, In<Element> other, In<Real> param_buffers, In<Real> grad, In<Real> inputs,
    In<Real> ties, Out<Real> runs
) {
    // A thread's values stand together, for wide loads.
    alignas(16) __shared__ Real weights[DEPTH][ROWS + ROW_SPAN][N_COEFFICIENTS];
    alignas(16) __shared__ Element others[DEPTH][SIDE][SPAN];
    __shared__ unsigned inaccurate[ROWS][RUN / 32];

    const Index n_features = own.columns;
    const unsigned across = ceil_div(n_features, WIDTH), down = ceil_div(own.rows, ROWS);
    const unsigned n_runs = ceil_div(other.rows, RUN), plane = blockIdx.x / across / down;
    const Index item = plane / n_runs, first_other = Index(plane % n_runs) * RUN;
    const Index top = Index(blockIdx.x / across % down) * ROWS;
    const Index left = Index(blockIdx.x % across) * WIDTH;
    const int height = lesser(own.rows - top, ROWS), width = lesser(n_features - left, WIDTH);
    const int n_others = lesser(other.rows - first_other, RUN);
    const int group = threadIdx.x / SIDE, lane = threadIdx.x % SIDE;
    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, n_features};
    inaccurate[threadIdx.x / (RUN / 32)][threadIdx.x % (RUN / 32)] = 0;
    __syncthreads();

    // Past an edge a thread repeats the last row or feature, and stores nothing.
    const auto within = [](int at, int count) { return at < count ? at : count - 1; };
    const auto feature = [&](int f) { return left + within(lane + SIDE * f, width); };
    Element mine[ROW_SPAN][SPAN];
    Real sums[ROW_SPAN][SPAN] = {};
#pragma unroll
    for (int r = 0; r < ROW_SPAN; ++r)
#pragma unroll
        for (int f = 0; f < SPAN; ++f)
            mine[r][f] = own.row(item, top + within(ROW_SPAN * group + r, height))[feature(f)];

    // Neighbouring threads read neighbouring pairs, whichever way the planes lie.
    const bool transposed = grad.row_stride == 1;
    const int pair_depth = transposed ? group : lane, pair_row = transposed ? lane : group;

    for (int start = 0; start < n_others; start += DEPTH) {
        // All the loads come first, so that they wait together.
        const Index j = first_other + within(start + pair_depth, n_others);
        Real grads[CELLS], known[CELLS][N_INPUTS + 1];
#pragma unroll
        for (int cell = 0; cell < CELLS; ++cell) {
            const Index i = top + within(pair_row + SIDE * cell, height);
            grads[cell] = grad.row(item, i)[j];
#pragma unroll
            for (int at = 0; at < N_INPUTS; ++at)
                known[cell][at] = inputs.row(item * N_INPUTS + at, i)[j];
        }
        const auto other_row = other.row(item, first_other + within(start + group, n_others));
#pragma unroll
        for (int f = 0; f < SPAN; ++f) others[group][lane][f] = other_row[feature(f)];
#pragma unroll
        for (int cell = 0; cell < CELLS; ++cell) {
            const int row = pair_row + SIDE * cell, at = start + pair_depth;
            const auto row_ties = ties.row(item, top + within(row, height));
            Real* const out = weights[pair_depth][row];
            const bool is_inaccurate =
                coefficients(param_buffer, grads[cell], known[cell], row_ties, j, out);
            if (is_inaccurate && at < n_others) atomicOr(&inaccurate[row][at / 32], 1u << at % 32);
        }
        __syncthreads();

        const int count = lesser(n_others - start, DEPTH);
#pragma unroll 2
        for (int depth = 0; depth < count; ++depth)
#pragma unroll
            for (int r = 0; r < ROW_SPAN; ++r)
#pragma unroll
                for (int f = 0; f < SPAN; ++f)
                    add_term(
                        sums[r][f], param_buffer, feature(f), weights[depth][ROW_SPAN * group + r],
                        mine[r][f], others[depth][lane][f]
                    );
        __syncthreads();  // The shared arrays are free for the next rows.
    }

#pragma unroll
    for (int r = 0; r < ROW_SPAN; ++r)
#pragma unroll
        for (int f = 0; f < SPAN; ++f)
            if (ROW_SPAN * group + r < height && lane + SIDE * f < width)
                runs.row(plane, top + ROW_SPAN * group + r)[left + lane + SIDE * f] = sums[r][f];

    // The pairs that need recomputing have added nothing so far.
#pragma unroll 1
    for (int row = ROW_SPAN * group; row < lesser(ROW_SPAN * (group + 1), height); ++row)
#pragma unroll 1
        for (int word = 0; word < RUN / 32; ++word)
            for (unsigned pending = inaccurate[row][word]; pending; pending &= pending - 1) {
                const Index i = top + row, j = first_other + 32 * word + __ffsll(pending) - 1;
                exact(
                    param_buffer, own.row(item, i), other.row(item, j), grad.row(item, i)[j],
                    left + lane, left + width, SIDE, runs.row(plane, i)
                );
            }
}
