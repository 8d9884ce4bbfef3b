// What the kernels use of CUDA, for a host compiler. It includes no header, as NVRTC has none.
// Only one thread runs at a time, so the atomics are plain.

struct Coordinate {
    unsigned x;
};
extern Coordinate threadIdx, blockIdx;

#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__ inline
#define __syncwarp()
#define __syncthreads() __syncthreads_or(0)

#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
extern "C" {
UNARY(fabs) UNARY(sqrt) UNARY(rint) UNARY(floor) UNARY(log) UNARY(log1p) UNARY(exp)
UNARY(expm1) UNARY(atan) UNARY(sin) UNARY(cos) BINARY(pow) BINARY(fmod) BINARY(copysign)
double fma(double, double, double);
float fmaf(float, float, float);
int __syncthreads_or(int);
// These stand in for the three in panels.cuh.
void multiply_add(const void*, const void*, int, float*);
unsigned short to_half(float);
float from_half(unsigned short);
}

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline int __ffsll(long long word) { return __builtin_ffsll(word); }

#define memcpy __builtin_memcpy

// Only for a whole block at once, and where its barriers can hide no race: past any shared memory.
inline int __shfl_xor_sync(unsigned, int word, int gap) {
    static int words[256];
    words[threadIdx.x] = word;
    __syncthreads();
    word = words[threadIdx.x ^ gap];
    __syncthreads();
    return word;
}

inline unsigned atomicOr(unsigned* at, unsigned bits) {
    const unsigned old = *at;
    *at |= bits;
    return old;
}

template <class T>
T atomicAdd(T* at, T step) {
    return (*at += step) - step;
}

// Calls a kernel as the driver does: each argument is whatever bytes stand at its address.
template <int... at, class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
    if constexpr (sizeof...(at) < sizeof...(Parameters)) {
        call<at..., sizeof...(at)>(kernel, arguments);
    } else {
        kernel(*static_cast<Parameters*>(arguments[at])...);
    }
}
