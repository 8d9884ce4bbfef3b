// Packs rows as panels.cuh lays them out. A block makes one band of 16 rows, and each of its warps
// takes one step at a time. It passes over the rows twice: for their norms, and then to scale and
// round them.
//
// The rendered part supplies N_PARTS and value_to_pack.
#include "panels.cuh"
#include "reductions.cuh"
#include "rendered.cuh"

constexpr int WARPS = THREADS / LANES;

// A row is scaled to a norm of about 2^10. Then no element overflows float16, and what underflows
// is below float32's precision.
constexpr int SCALED_NORM_EXPONENT = 10;
// Rows of a norm under 2^-60 are too small to matter, and the square of a norm over 2^64 is beyond
// float32. Between these limits a scale and its inverse are normal numbers.
constexpr int MIN_NORM_EXPONENT = -60;
constexpr int MAX_NORM_EXPONENT = 64;

// Returns the exponent of the power of two by which a row is divided.
inline int scale_exponent(double squared_norm) {
    const int squared_exponent = int(bits_of(squared_norm) >> 52 & 0x7ff) - 1023;
    const int norm_exponent = squared_exponent >> 1;
    const Index clamped = lesser(greater(norm_exponent, MIN_NORM_EXPONENT), MAX_NORM_EXPONENT);
    return clamped - SCALED_NORM_EXPONENT;
}

inline float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

// `is_y` says which of the instruction's two operands the rows will be.
KERNEL(1) pack(In<Element> rows, In<Real> param_buffers, Index is_y, Out<int> panels) {
    // Four lanes of every warp share a row. The spare column spreads the rows over the banks.
    __shared__ double partial_norms[BAND][4 * WARPS + 1];
    __shared__ float inverse_scales[BAND];
    const unsigned n_bands = panels.rows * (PANEL / BAND);
    const unsigned item = blockIdx.x / n_bands;
    const Index top = Index(blockIdx.x % n_bands) * BAND;
    const int warp = threadIdx.x / LANES;
    const int lane = threadIdx.x % LANES;
    const int n_steps = ceil_div(rows.columns, STEP);
    const ParamBuffer<Real> param_buffer{param_buffers.row(item, 0).data, rows.columns};
    int* const words = panels.row(item, top / PANEL).data;
    float* const scales = reinterpret_cast<float*>(words) + top % PANEL;

    // A lane has two rows, one in each half of the band, and four features of each in a step.
    const auto value_at = [&](int band_half, int step, int own_feature) {
        const Index row = top + band_half * 8 + lane / 4;
        const Index feature = Index(step) * STEP + 4 * own_feature + lane % 4;
        const bool exists = row < rows.rows && feature < rows.columns;
        return exists ? value_to_pack(param_buffer, feature, rows.row(item, row)[feature])
                      : Real(0);
    };

    double sums[2] = {};
    for (int step = warp; step < n_steps; step += WARPS) {
#pragma unroll
        for (int cell = 0; cell < 8; ++cell) {
            const int band_half = cell / 4;
            const double value = value_at(band_half, step, cell % 4);
            sums[band_half] = fused(value, value, sums[band_half]);
        }
    }
    for (int band_half = 0; band_half < 2; ++band_half) {
        partial_norms[band_half * 8 + lane / 4][4 * warp + lane % 4] = sums[band_half];
    }
    __syncthreads();

    if (const int row = threadIdx.x; row < BAND) {
        double squared_norm = 0;
        for (int at = 0; at < 4 * WARPS; ++at) squared_norm += partial_norms[row][at];
        const int exponent = scale_exponent(squared_norm);
        inverse_scales[row] = power_of_two(-exponent);
        scales[row] = power_of_two(exponent);
        // The squared norms follow the scales. Sums of larger ones than this could overflow
        // float32, so those are stored as NaN.
        constexpr double MAX_SQUARED_NORM = 0x1p120;
        scales[PANEL + row] =
            squared_norm < MAX_SQUARED_NORM ? float(squared_norm) : not_a_number<float>();
    }
    __syncthreads();

    Quad* const band = reinterpret_cast<Quad*>(words + HEADER_WORDS) + top % PANEL / BAND * LANES;
    for (int step = warp; step < n_steps; step += WARPS) {
        Quad parts[2] = {};  // The high part, and the low one.
#pragma unroll
        for (int word = 0; word < 4; ++word) {
            // A word holds two features of one row. The two operands order the words differently.
            const int band_half = is_y ? word % 2 : word / 2;
            const int feature_pair = is_y ? word / 2 : word % 2;
            const float inverse_scale = inverse_scales[band_half * 8 + lane / 4];
#pragma unroll
            for (int in_word = 0; in_word < 2; ++in_word) {
                const int own_feature = 2 * feature_pair + in_word;
                const Real scaled = value_at(band_half, step, own_feature) * inverse_scale;
                const unsigned high = to_half(scaled);
                const unsigned low = to_half(scaled - from_half(high));
                parts[0].words[word] |= high << 16 * in_word;
                parts[1].words[word] |= low << 16 * in_word;
            }
        }
        for (int part = 0; part < N_PARTS; ++part) {
            band[(step * N_PARTS + part) * PART_QUADS + lane] = parts[part];
        }
    }
}
