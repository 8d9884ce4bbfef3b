// The backward pass for one side, which is called its own. A block has ROWS rows and WIDTH features
// of the gradient, and sums them over one run of the other side's rows, DEPTH rows at a time. So no
// sum is shared between threads, and add_runs.cu can add the runs up in a fixed order.
//
// The threads stand in SIDE groups of SIDE lanes. A group has ROW_SPAN consecutive rows, and a lane
// has SPAN of their features, SIDE apart.
//
// The rendered part supplies SPAN, N_INPUTS, N_COEFFICIENTS, store_coefficients, add_term and
// add_exact_terms. backward.py describes those.
#include "reductions.cuh"
#include "rendered.cuh"

constexpr int SIDE = 16;
constexpr int DEPTH = 16;
constexpr int ROW_SPAN = 4;
constexpr int ROWS = SIDE * ROW_SPAN;
constexpr int WIDTH = SIDE * SPAN;
// Of the ROWS x DEPTH pairs that are taken at a time, a thread computes the coefficients of these.
constexpr int PAIRS_PER_THREAD = DEPTH * ROWS / THREADS;
constexpr int FLAG_WORDS = RUN / 32;

static_assert(SIDE * SIDE == THREADS && DEPTH == SIDE && RUN % DEPTH == 0);
static_assert(ROWS * FLAG_WORDS == THREADS, "Each thread clears one word of flags.");

// `grad` and `ties` are (items, own rows, other rows), and `inputs` has N_INPUTS such planes for
// each item. `run_sums` is (items * runs, own rows, features).
KERNEL(2) gradient(
    In<Element> own, In<Element> other, In<Real> param_buffers, In<Real> grad, In<Real> inputs,
    In<Real> ties, Out<Real> run_sums
) {
    // A thread's values stand together, for wide loads. The spare rows spread them over the banks.
    alignas(16) __shared__ Real coefficients[DEPTH][ROWS + ROW_SPAN][N_COEFFICIENTS];
    alignas(16) __shared__ Element other_features[DEPTH][SIDE][SPAN];
    // For each own row, there is a bit for each row of the run whose pair needs recomputing.
    __shared__ unsigned inaccurate[ROWS][FLAG_WORDS];

    // The grid runs over the features first, then the own rows, the runs and the items.
    const Index n_features = own.columns;
    const unsigned blocks_across = ceil_div(n_features, WIDTH);
    const unsigned blocks_down = ceil_div(own.rows, ROWS);
    const unsigned n_runs = ceil_div(other.rows, RUN);
    const unsigned plane = blockIdx.x / blocks_across / blocks_down;
    const Index item = plane / n_runs;
    const Index first_other = Index(plane % n_runs) * RUN;
    const Index top = Index(blockIdx.x / blocks_across % blocks_down) * ROWS;
    const Index left = Index(blockIdx.x % blocks_across) * WIDTH;
    const int height = lesser(own.rows - top, ROWS);
    const int width = lesser(n_features - left, WIDTH);
    const int n_others = lesser(other.rows - first_other, RUN);
    const int group = threadIdx.x / SIDE;
    const int lane = threadIdx.x % SIDE;
    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, n_features};
    inaccurate[threadIdx.x / FLAG_WORDS][threadIdx.x % FLAG_WORDS] = 0;
    __syncthreads();

    // Past an edge a thread repeats the last row or feature, and stores nothing.
    const auto clamp = [](int at, int count) { return at < count ? at : count - 1; };
    const auto feature_at = [&](int f) { return left + clamp(lane + SIDE * f, width); };
    Element own_features[ROW_SPAN][SPAN];
    Real sums[ROW_SPAN][SPAN] = {};
#pragma unroll
    for (int r = 0; r < ROW_SPAN; ++r) {
#pragma unroll
        for (int f = 0; f < SPAN; ++f) {
            const Index i = top + clamp(ROW_SPAN * group + r, height);
            own_features[r][f] = own.row(item, i)[feature_at(f)];
        }
    }

    // Neighbouring threads read neighbouring pairs, whichever way the planes lie.
    const bool is_transposed = grad.row_stride == 1;
    const int pair_depth = is_transposed ? group : lane;
    const int first_pair_row = is_transposed ? lane : group;

    for (int start = 0; start < n_others; start += DEPTH) {
        // First, all the loads are issued, so that they wait together.
        const Index j = first_other + clamp(start + pair_depth, n_others);
        Real pair_grads[PAIRS_PER_THREAD];
        Real pair_inputs[PAIRS_PER_THREAD][N_INPUTS + 1];  // C++ has no array of length 0.
#pragma unroll
        for (int pair = 0; pair < PAIRS_PER_THREAD; ++pair) {
            const Index i = top + clamp(first_pair_row + SIDE * pair, height);
            pair_grads[pair] = grad.row(item, i)[j];
#pragma unroll
            for (int input = 0; input < N_INPUTS; ++input) {
                pair_inputs[pair][input] = inputs.row(item * N_INPUTS + input, i)[j];
            }
        }
        const auto other_row = other.row(item, first_other + clamp(start + group, n_others));
#pragma unroll
        for (int f = 0; f < SPAN; ++f) other_features[group][lane][f] = other_row[feature_at(f)];

        // Then each pair gets its coefficients, which are 0 if it needs recomputing.
#pragma unroll
        for (int pair = 0; pair < PAIRS_PER_THREAD; ++pair) {
            const int row = first_pair_row + SIDE * pair;
            const int in_run = start + pair_depth;
            const auto row_ties = ties.row(item, top + clamp(row, height));
            Real* const out = coefficients[pair_depth][row];
            const bool needs_recompute = store_coefficients(
                param_buffer, pair_grads[pair], pair_inputs[pair], row_ties, j, out
            );
            if (needs_recompute && in_run < n_others) {
                atomicOr(&inaccurate[row][in_run / 32], 1u << in_run % 32);
            }
        }
        __syncthreads();

        // Last, every thread adds the terms of these pairs to its own sums.
        const int count = lesser(n_others - start, DEPTH);
#pragma unroll 2
        for (int depth = 0; depth < count; ++depth) {
#pragma unroll
            for (int r = 0; r < ROW_SPAN; ++r) {
#pragma unroll
                for (int f = 0; f < SPAN; ++f) {
                    add_term(
                        sums[r][f], param_buffer, feature_at(f),
                        coefficients[depth][ROW_SPAN * group + r], own_features[r][f],
                        other_features[depth][lane][f]
                    );
                }
            }
        }
        __syncthreads();  // The shared arrays are free for the next rows.
    }

#pragma unroll
    for (int r = 0; r < ROW_SPAN; ++r) {
#pragma unroll
        for (int f = 0; f < SPAN; ++f) {
            if (ROW_SPAN * group + r < height && lane + SIDE * f < width) {
                const Row<Real> out = run_sums.row(plane, top + ROW_SPAN * group + r);
                out[left + lane + SIDE * f] = sums[r][f];
            }
        }
    }

    // The pairs that need recomputing have added nothing so far. They are added now, one by one.
#pragma unroll 1
    for (int row = ROW_SPAN * group; row < lesser(ROW_SPAN * (group + 1), height); ++row) {
#pragma unroll 1
        for (int word = 0; word < FLAG_WORDS; ++word) {
            for (unsigned pending = inaccurate[row][word]; pending; pending &= pending - 1) {
                const Index i = top + row;
                const Index j = first_other + 32 * word + __ffsll(pending) - 1;
                add_exact_terms(
                    param_buffer, own.row(item, i), other.row(item, j), grad.row(item, i)[j],
                    left + lane, left + width, SIDE, run_sums.row(plane, i)
                );
            }
        }
    }
}
