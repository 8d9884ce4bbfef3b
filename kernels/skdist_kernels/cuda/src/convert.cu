// Brings rows to the type that a formula reads. CuPy's own casts would flush subnormals.
// The rendered part supplies Source, SourceValue and Result.
#include "views.cuh"
#include "short_floats.cuh"
#include "rendered.cuh"

// What each element of the result holds, as in convert.py.
enum Conversion {
    NUMBERS,  // One value.
    TRUTHS,   // 1 if one value is not 0, and else 0.
    WORDS,    // 32 such truths, as bits.
};

// Returns one truth of a row. A packed row has eight to a byte, with the first in the highest bit.
inline bool truth_at(Row<const Source> row, bool is_packed, Index at) {
    return is_packed ? int(row[at / 8]) >> (7 - at % 8) & 1 : SourceValue{row[at]} != 0;
}

// A thread writes one element of `out`. For WORDS, a row holds `n_truths` truths.
KERNEL(1) convert(
    In<Source> rows, Index conversion, Index is_packed, Index n_truths, Out<Result> out
) {
    const Index flat_row = thread_in_grid() / out.columns;
    const Index column = thread_in_grid() % out.columns;
    const Index item = flat_row / out.rows;
    if (item >= out.items) return;

    const auto row = rows.row(item, flat_row % out.rows);
    Result& result = out.row(item, flat_row % out.rows)[column];
    if (conversion == WORDS) {
        // `bit ^ 7` reverses the bits of each byte. They then stand where np.packbits puts them, as
        // they must, because the other operand may have been packed by it.
        unsigned word = 0;
        for (int bit = 0; bit < lesser(n_truths - 32 * column, 32); ++bit) {
            word |= unsigned(truth_at(row, is_packed, 32 * column + bit)) << (bit ^ 7);
        }
        result = int(word);
    } else {
        result = conversion == TRUTHS ? Result(truth_at(row, is_packed, column))
                                      : Result(SourceValue{row[column]});
    }
}
