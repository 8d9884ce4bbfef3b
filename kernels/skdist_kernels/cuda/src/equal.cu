// Compares two arrays in place, by exact value, whatever their types.
#include "views.cuh"
#include "short_floats.cuh"

template <class T>
struct Complex {
    T real, imaginary;
};

// The rendered part supplies A and B, the types as stored, and AValue and BValue, which convert
// those to their values.
#include "rendered.cuh"

// A form that holds any number exactly, and in only one way.
struct ExactNumber {
    double nearest;    // The double that is nearest to the real part.
    double remainder;  // What that leaves over. Only a 64-bit integer can have any.
    double imaginary;

    bool is_nan() const { return nearest != nearest || imaginary != imaginary; }
};

// Returns a 64-bit integer from its upper and lower 32 bits, by Dekker's error-free sum.
inline ExactNumber from_halves(double high, double low) {
    constexpr double TWO_TO_THE_32 = 4294967296.0;
    const double nearest = high * TWO_TO_THE_32 + low;
    const double remainder = (high * TWO_TO_THE_32 - nearest) + low;
    return {nearest, remainder, 0};
}

template <class T>
ExactNumber exact(T value) { return {double(value), 0, 0}; }
template <class T>
ExactNumber exact(Complex<T> value) { return {value.real, 0, value.imaginary}; }
inline ExactNumber exact(long long value) { return from_halves(value >> 32, unsigned(value)); }
inline ExactNumber exact(unsigned long long value) {
    return from_halves(value >> 32, unsigned(value));
}

// A thread loads this many elements of each array together, between two looks at `differs`.
constexpr int AT_ONCE = 8;

// Sets `differs` to 1 at the first difference, which stops every thread. The grid has `n_threads`.
KERNEL(1) equal(In<A> a, In<B> b, Index equal_nan, Index n_threads, Out<Index> differs) {
    volatile Index& any_differs = *differs.data;
    const Index size = a.items * a.rows * a.columns;
    const Index stride = AT_ONCE * n_threads;
    for (Index first = thread_in_grid(); first < size && !any_differs; first += stride) {
        A stored_a[AT_ONCE];
        B stored_b[AT_ONCE];
#pragma unroll
        for (int turn = 0; turn < AT_ONCE; ++turn) {
            // Past the end a thread repeats the last element.
            const Index at = lesser(first + turn * n_threads, size - 1);
            stored_a[turn] = a.flat(at);
            stored_b[turn] = b.flat(at);
        }

        bool all_same = true;
#pragma unroll
        for (int turn = 0; turn < AT_ONCE; ++turn) {
            const ExactNumber p = exact(AValue{stored_a[turn]});
            const ExactNumber q = exact(BValue{stored_b[turn]});
            const bool is_same =
                p.nearest == q.nearest && p.remainder == q.remainder && p.imaginary == q.imaginary;
            all_same &= is_same || (equal_nan && p.is_nan() && q.is_nan());
        }
        if (!all_same) any_differs = 1;
    }
}
