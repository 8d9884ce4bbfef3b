// 16-bit floats, which kernels take as their bits. CuPy's own casts could flush subnormals.

// IEEE float16: a sign, 5 bits of exponent with a bias of 15, and 10 bits of fraction.
struct Half {
    unsigned short bits;

    static constexpr int SIGN = 0x8000;
    static constexpr int SMALLEST_NORMAL = 0x0400;
    static constexpr int INFINITE = 0x7c00;

    operator float() const {
        const int magnitude = bits & (SIGN - 1);
        // float32 has a bias of 127. Infinity and NaN move from the top exponent 31 to 255.
        const int added_exponent = magnitude >= INFINITE ? 255 - 31 : 127 - 15;
        // A subnormal number is a multiple of 2^-24. Any other has its fraction widened to 23 bits.
        const float result = magnitude < SMALLEST_NORMAL
                                 ? magnitude * 0x1p-24f
                                 : __int_as_float((magnitude << 13) + (added_exponent << 23));
        return bits & SIGN ? -result : result;
    }
};

// bfloat16: the upper half of a float32.
struct Bfloat {
    unsigned short bits;

    operator float() const { return __int_as_float(unsigned(bits) << 16); }
};
