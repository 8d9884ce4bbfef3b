// The parts that rendered formulas are made of: special values, and reductions over the features.
//
// Kernels are compiled with contraction off. So the only fused multiply-adds are those spelled out
// here, and every route gives the same bits.
#include "views.cuh"

// All kernels add in one order: the features of each run of this many in turn, and then the runs in
// turn. One long float32 sum would break the accuracy promise.
constexpr int RUN = 128;

// NVRTC has no <limits>, so these two are made from their float32 bits.
template <class T>
T infinity() { return T(__int_as_float(0x7f800000)); }
template <class T>
T not_a_number() { return T(__int_as_float(0x7fc00000)); }

// Unlike fmax and fmin, these keep NaN.
template <class T>
T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T>
T minimum(T a, T b) { return a < b || a != a ? a : b; }

inline float fused(float a, float b, float c) { return fmaf(a, b, c); }
inline double fused(double a, double b, double c) { return fma(a, b, c); }
inline int bits_of(float value) { return __float_as_int(value); }
inline long long bits_of(double value) { return __double_as_longlong(value); }

// The reducers. Each starts empty, takes terms with `add`, and holds its result in `value`.
template <class T>
struct Sum {
    T value = 0;

    void add(T term) { value += term; }
    void add_product(T a, T b) { value = fused(a, b, value); }
};

template <class T>
struct Largest {
    T value = -infinity<T>();

    void add(T term) { value = maximum(value, term); }
};

// The largest of terms that have no sign. Such floats order as their bits do, with NaN on top.
template <class T>
struct LargestSize {
    T value = 0;

    void add(T term) { value = bits_of(term) > bits_of(value) ? term : value; }
};

// Returns the value of the thread whose lane is this one's XOR `gap`. The whole warp must call it.
template <class T>
T from_partner(const T& own, int gap) {
    int words[sizeof(T) / sizeof(int)];
    memcpy(words, &own, sizeof(T));
#pragma unroll
    for (int& word : words) word = __shfl_xor_sync(~0u, word, gap);
    T other;
    memcpy(&other, words, sizeof(T));
    return other;
}

// Makes one pass along the features, calling `add_terms(sums, feature)` for each. `Sums` holds some
// of the reducers above. The threads of a team, which is at most a warp, take the features in turn
// so that their loads coalesce. A team of more than one therefore adds in another order.
template <class Sums, class AddTerms>
Sums reduce(Index n_features, Team team, AddTerms add_terms) {
    Sums total;
    for (Index start = team.member; start < n_features; start += RUN * team.size) {
        const Index stop = lesser(start + RUN * team.size, n_features);
        Sums run;
#pragma unroll 4
        for (Index feature = start; feature < stop; feature += team.size) add_terms(run, feature);
        total.merge(run);
    }
    for (int gap = team.size / 2; gap > 0; gap /= 2) total.merge(from_partner(total, gap));
    return total;
}

// The parameters of one batch item: first the scalars, and then each vector in turn.
template <class T>
struct ParamBuffer {
    const T* values;
    Index n_features;
};
