// Packs rows as panels.cuh lays them out. A block makes one band, and each of its warps a step at
// a time. The rendered part supplies N_PARTS, and `packed`, the value to pack for a feature.
#include "panels.cuh"
#include "reductions.cuh"
#include "rendered.cuh"

constexpr int WARPS = THREADS / LANES;

// A row's norm becomes about 2^10. Then no element overflows float16, and what underflows is
// below float32's precision. Rows of a norm under 2^-60 are too small to matter.
inline int exponent_for(double squared_norm) {
    const int of_norm = (int(bits_of(squared_norm) >> 52 & 0x7ff) - 1023) >> 1;
    return lesser(greater(of_norm, -60), 64) - 10;
}

inline float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

KERNEL(1) pack(In<Element> rows, In<Real> param_buffers, Index is_y, Out<int> panels) {
    __shared__ double partial_norms[BAND][4 * WARPS + 1];
    __shared__ float factors[BAND];
    const unsigned n_bands = panels.rows * (PANEL / BAND), item = blockIdx.x / n_bands;
    const Index top = Index(blockIdx.x % n_bands) * BAND;
    const int warp = threadIdx.x / LANES, lane = threadIdx.x % LANES;
    const int n_steps = ceil_div(rows.columns, STEP);
    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, rows.columns};
    int* const words = panels.row(item, top / PANEL).data;
    float* const scales = reinterpret_cast<float*>(words) + top % PANEL;

    // A lane has four features of each step, in a lower and an upper row of the band.
    const auto value = [&](int upper, int step, int at) {
        const Index row = top + upper * 8 + lane / 4;
        const Index feature = Index(step) * STEP + 4 * at + lane % 4;
        const bool exists = row < rows.rows && feature < rows.columns;
        return exists ? packed(param_buffer, feature, rows.row(item, row)[feature]) : Real(0);
    };

    double sums[2] = {};
    for (int step = warp; step < n_steps; step += WARPS)
#pragma unroll
        for (int cell = 0; cell < 8; ++cell) {
            const double each = value(cell / 4, step, cell % 4);
            sums[cell / 4] = fused(each, each, sums[cell / 4]);
        }
    for (int upper = 0; upper < 2; ++upper)
        partial_norms[upper * 8 + lane / 4][4 * warp + lane % 4] = sums[upper];
    __syncthreads();

    if (const int row = threadIdx.x; row < BAND) {
        double squared_norm = 0;
        for (int at = 0; at < 4 * WARPS; ++at) squared_norm += partial_norms[row][at];
        const int exponent = exponent_for(squared_norm);
        factors[row] = power_of_two(-exponent);
        scales[row] = power_of_two(exponent);
        // Sums of larger norms could overflow.
        scales[PANEL + row] = squared_norm < 0x1p120 ? float(squared_norm) : not_a_number<float>();
    }
    __syncthreads();

    Quad* const own = reinterpret_cast<Quad*>(words + HEADER_WORDS) + top % PANEL / BAND * LANES;
    for (int step = warp; step < n_steps; step += WARPS) {
        Quad quads[2] = {};
#pragma unroll
        for (int word = 0; word < 4; ++word) {
            const int upper = is_y ? word % 2 : word / 2, pair = is_y ? word / 2 : word % 2;
            const float factor = factors[upper * 8 + lane / 4];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const Real scaled = value(upper, step, 2 * pair + half) * factor;
                const unsigned high = to_half(scaled), low = to_half(scaled - from_half(high));
                quads[0].words[word] |= high << 16 * half;
                quads[1].words[word] |= low << 16 * half;
            }
        }
        for (int part = 0; part < N_PARTS; ++part)
            own[(step * N_PARTS + part) * PART_QUADS + lane] = quads[part];
    }
}
