// Compares two arrays in place, by exact value, whatever their types.
#include "views.cuh"
#include "short_floats.cuh"

template <class T>
struct Complex {
    T real, imaginary;
};

// A and B are the types as stored, and AForm and BForm what those bits stand for.
#include "rendered.cuh"

// Any number, exactly: the double nearest to its real part, what that leaves over, and the rest.
struct Number {
    double nearest, remainder, imaginary;

    bool is_nan() const { return nearest != nearest || imaginary != imaginary; }
};

inline Number from_halves(double high, double low) {
    const double nearest = high * 4294967296.0 + low;
    return {nearest, (high * 4294967296.0 - nearest) + low, 0};
}

template <class T>
Number number(T value) { return {double(value), 0, 0}; }
template <class T>
Number number(Complex<T> value) { return {value.real, 0, value.imaginary}; }
inline Number number(long long value) { return from_halves(value >> 32, unsigned(value)); }
inline Number number(unsigned long long value) { return from_halves(value >> 32, unsigned(value)); }

constexpr int AT_ONCE = 8;  // Loads that wait together, between two looks at `differs`.

// Sets `differs` to 1 at the first difference, which stops every thread.
KERNEL(1) equal(In<A> a, In<B> b, Index equal_nan, Index n_threads, Out<Index> differs) {
    volatile Index& found = *differs.data;
    const Index size = a.items * a.rows * a.columns;
    for (Index first = thread_in_grid(); first < size && !found; first += AT_ONCE * n_threads) {
        A stored_a[AT_ONCE];
        B stored_b[AT_ONCE];
#pragma unroll
        for (int turn = 0; turn < AT_ONCE; ++turn) {
            const Index at = lesser(first + turn * n_threads, size - 1);
            stored_a[turn] = a.flat(at);
            stored_b[turn] = b.flat(at);
        }
        bool all_same = true;
#pragma unroll
        for (int turn = 0; turn < AT_ONCE; ++turn) {
            const Number p = number(AForm{stored_a[turn]}), q = number(BForm{stored_b[turn]});
            const bool same =
                p.nearest == q.nearest && p.remainder == q.remainder && p.imaginary == q.imaginary;
            all_same &= same || (equal_nan && p.is_nan() && q.is_nan());
        }
        if (!all_same) found = 1;
    }
}
