// Tensor cores as coarse as the kernels allow for: 8 products and the sum so far are aligned to the
// largest, with one spare bit, and both that and the result are truncated.
// This text is compiled after worker.cpp.
#include <math.h>

extern "C" unsigned short to_half(float value) {
    const unsigned short sign = signbit(value) << 15;
    if (!(fabsf(value) < 65520)) return sign | (isnan(value) ? 0x7e00 : 0x7c00);
    const int exponent = fabsf(value) < 0x1p-14f ? -14 : ilogbf(value);
    return sign | (((exponent + 14) << 10) + int(rintf(ldexpf(fabsf(value), 10 - exponent))));
}

static const struct Halves {
    float values[1 << 16];

    Halves() {
        for (int half = 0; half < 1 << 16; ++half) {
            const int exponent = half >> 10 & 31, digits = half & 1023;
            const float size = exponent == 31 ? (digits ? NAN : INFINITY)
                               : exponent     ? ldexpf(1024 + digits, exponent - 25)
                                              : ldexpf(digits, -24);
            values[half] = half >> 15 ? -size : size;
        }
    }
} halves;

extern "C" float from_half(unsigned short half) { return halves.values[half]; }

// Keeps the bits of `mask`, and so rounds toward zero.
static double masked(double value, long long mask) {
    return __builtin_bit_cast(double, __builtin_bit_cast(long long, value) & mask);
}

__attribute__((no_sanitize("address")))
static float add_eight(float sum, const int* a, const int* b) {
    double terms[9] = {sum}, largest = fabs(sum), plain = sum;
    for (int at = 0; at < 8; ++at) {
        const int word = at / 2 * 4, shift = at % 2 * 16;
        terms[at + 1] = double(halves.values[a[word] >> shift & 0xffff]) *
                        halves.values[b[word] >> shift & 0xffff];
        largest = fmax(largest, fabs(terms[at + 1]));
        plain += terms[at + 1];
    }
    if (!isfinite(plain) || !largest) return plain;
    const double unit = masked(largest, 0x7ffll << 52) * 0x1p-24, per_unit = 1 / unit;
    long long units = 0;
    for (double term : terms) units += (long long)(term * per_unit);
    return masked(units * unit, -1ll << 29);
}

// The kernels pass pointers into panels, where the other lanes' words are 4 words apart. So no lane
// has to wait for another.
extern "C" void multiply_add(const int* a, const int* b, int half, float* sums) {
    b += 2 * half;
    const int lane = threadIdx.x % 32;
    // The sanitizer sees each lane's own words, and so between them it sees all.
    [[maybe_unused]] const volatile int own = a[0] | a[3] | b[0] | b[1];
    for (int at = 0; at < 4; ++at) {
        const int* row = a - 4 * (lane % 4) + at / 2;
        const int* column = b + 4 * (4 * (lane % 4 * 2 + at % 2) - lane);
        sums[at] = add_eight(add_eight(sums[at], row, column), row + 2, column + 1);
    }
}
