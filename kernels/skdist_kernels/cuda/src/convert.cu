// Brings rows to the type that a formula reads. CuPy's own casts would flush subnormals.
#include "views.cuh"
#include "short_floats.cuh"
#include "rendered.cuh"

// As in convert.py.
enum Form { NUMBERS, TRUTHS, WORDS };

inline bool truth(Row<const Source> row, bool is_packed, Index at) {
    return is_packed ? int(row[at / 8]) >> (7 - at % 8) & 1 : SourceForm{row[at]} != 0;
}

// A row holds `n_truths` truths: one a feature, or eight a byte if `is_packed`.
KERNEL(1) convert(In<Source> rows, Index form, Index is_packed, Index n_truths, Out<Result> out) {
    const Index line = thread_in_grid() / out.columns, column = thread_in_grid() % out.columns;
    const Index item = line / out.rows;
    if (item >= out.items) return;
    const auto row = rows.row(item, line % out.rows);
    Result& result = out.row(item, line % out.rows)[column];
    if (form == WORDS) {
        // The bits stand where np.packbits puts them, as the other operand may be packed by that.
        unsigned word = 0;
        for (int bit = 0; bit < lesser(n_truths - 32 * column, 32); ++bit)
            word |= unsigned(truth(row, is_packed, 32 * column + bit)) << (bit ^ 7);
        result = int(word);
    } else {
        result = form == TRUTHS ? Result(truth(row, is_packed, column))
                                : Result(SourceForm{row[column]});
    }
}
