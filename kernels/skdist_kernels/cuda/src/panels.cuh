// Rows as tensor cores take them, and the 128 x 128 tile of their products.
//
// pack.cu scales each row by a power of two and rounds it to float16. That is its high part. What
// the rounding lost may follow as a low part. A panel holds the 128 rows of a tile:
//
//     | scales | squared norms | step 0: high (low) | step 1: high (low) | ...
//
// A step has 16 features. One part of a step has a quad of words for each band of 16 rows and each
// lane of a warp, in the order that the instruction wants. So operands go from the cache to
// registers, with no shared memory. Zeros pad the rows to a whole panel, and the features to whole
// steps.
#include "views.cuh"

constexpr int LANES = 32;   // The threads of a warp.
constexpr int PANEL = 128;  // The rows of a panel.
constexpr int BAND = 16;    // The rows of the instruction's larger operand.
constexpr int STEP = 16;    // The features that the instruction sums.
constexpr int HEADER_WORDS = 2 * PANEL;           // The scales and the squared norms.
constexpr int PART_QUADS = PANEL / BAND * LANES;  // The quads in one part of one step.

// Eight float16 values, which one lane loads at once.
struct alignas(16) Quad {
    int words[4];
};

#ifdef __CUDA_ARCH__  // The tests' emulator has its own versions of these three functions.
// Adds the products of the 16 rows in quad `a` with the 8 in one half of quad `b`. Lane 4g + t
// holds the sums for rows g and g + 8 of `a`, each with rows 2t and 2t + 1 of `b`. The products are
// exact, but their sum is truncated, and may lose 10 units in the last place.
inline void multiply_add(const void* a, const void* b, int half, float* sums) {
    const int4 a_words = *static_cast<const int4*>(a);
    const int4 b_words = *static_cast<const int4*>(b);
    asm(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a_words.x), "r"(a_words.y), "r"(a_words.z), "r"(a_words.w),
          "r"(half ? b_words.z : b_words.x), "r"(half ? b_words.w : b_words.y)
    );
}

inline unsigned short to_half(float value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

inline float from_half(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}
#endif

// The eight warps of a block stand 4 down and 2 across. Each has 32 rows of x and 64 of y, and each
// of its threads has 8 x 8 of those pairs: (i, j) is at own_row(i) and first_column() +
// COLUMN_STEP * j. The rows of y are the operand `a`, so that a warp's stores to a row of the
// matrix fill whole 32-byte sectors.
constexpr int COLUMN_STEP = 8;

inline int warp_row() { return threadIdx.x / LANES / 2 * 32; }
inline int warp_column() { return threadIdx.x / LANES % 2 * 64; }
inline int own_row(int i) { return warp_row() + int(threadIdx.x % 4 * 2) + i / 2 * 8 + i % 2; }
inline int first_column() { return warp_column() + threadIdx.x % LANES / 4; }

// Returns the steps times the parts of each, in panels of shape (items, panels, words).
inline int count_parts(In<int> panels) {
    return (panels.columns - HEADER_WORDS) / (4 * PART_QUADS);
}

// The panel whose first row is `top`.
struct Panel {
    const int* words;

    Panel(In<int> panels, Index item, Index top) : words(panels.row(item, top / PANEL).data) {}

    const float* scales() const { return reinterpret_cast<const float*>(words); }
    const float* squared_norms() const { return scales() + PANEL; }

    // Returns this lane's quad in the first part, for the band that starts at `row`.
    const Quad* quad(int row) const {
        const Quad* const first_part = reinterpret_cast<const Quad*>(words + HEADER_WORDS);
        return first_part + row / BAND * LANES + threadIdx.x % LANES;
    }
};

// Adds to the sums of the thread's pairs (2i, 2j), (2i + 1, 2j), (2i, 2j + 1) and (2i + 1, 2j + 1).
// `x` and `y` are the thread's quads in one part each, for the warp's first bands.
__forceinline__ void add_products(const Quad* x, int i, const Quad* y, int j, float* sums) {
    multiply_add(y + j * LANES, x + i / 2 * LANES, i % 2, sums);
}
