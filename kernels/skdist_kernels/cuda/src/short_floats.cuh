// 16-bit floats, which kernels take as their bits. CuPy's own casts could flush subnormals.

struct Half {
    unsigned short bits;

    operator float() const {
        const int size = bits & 0x7fff;
        const int rebias = size >= 0x7c00 ? 224 : 112;  // Infinity and NaN keep the top exponent.
        const float result =
            size < 0x400 ? size * 0x1p-24f : __int_as_float((size << 13) + (rebias << 23));
        return bits & 0x8000 ? -result : result;
    }
};

struct Bfloat {
    unsigned short bits;

    operator float() const { return __int_as_float(unsigned(bits) << 16); }
};
