// Computes the pairs that prefilter.cu has listed, and sorts them in among the k nearest so far.
// A team of threads takes one row. The rendered part supplies pair_value.
#include "filter.cuh"
#include "neighbours.cuh"
#include "rendered.cuh"

// The lists and their counts are as in prefilter.cu. After the first k, each entry holds a row j of
// `y`, which is the reference with the index first_index + j * spacing.
KERNEL(1) refine(
    In<Element> x, In<Element> y, In<Real> param_buffers, Index first_index, Index spacing,
    In<Index> skipped, In<int> query_groups, In<Real> query_floors, In<Byte> allowed,
    In<int> groups, In<Real> floors, Index wants_same_group, Real max_distance,
    Index team_size, Index k, Out<Real> distances, Out<Index> indices, Out<int> counts
) {
    const Filter<Real> filter = make_filter(
        skipped, query_groups, query_floors, allowed, groups, floors, wants_same_group,
        max_distance
    );
    const Team team(team_size);
    const Index row = team.number;
    // A spare team, or one whose row has overflowed, must still reach the barriers of the sort.
    const bool is_open = row < x.rows && counts.data[row] <= indices.columns;
    const Index size = is_open ? counts.data[row] : 0;
    const Neighbours<Real> list = list_at(distances, indices, 0, row);
    for (Index at = k + team.member; at < size; at += team.size) {
        const Index j = list.indices[at];
        const Index index = first_index + j * spacing;
        Real value = pair_value({param_buffers.data, x.columns}, x.row(0, row), y.row(0, j));
        if (filter.admits(row, index, value)) {
            list.set(at, {value, index});
        } else {
            list.set(at, {});
        }
    }
    list.sort(size, team);
    if (is_open && team.member == 0) counts.data[row] = k;
}
