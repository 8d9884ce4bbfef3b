// Merges each row's partial lists of neighbours into the first, and sorts that one.
#include "heap.cuh"
#include "rendered.cuh"

KERNEL(1) merge(Out<Real> distances, Out<Index> indices) {
    const Index row = thread_in_grid();
    if (row >= distances.rows) return;
    const Heap<Real> first{distances.row(0, row), indices.row(0, row)};
    for (Index list = 1; list < distances.items; ++list) {
        const Heap<Real> other{distances.row(list, row), indices.row(list, row)};
        for (Index at = 0; at < distances.columns; ++at) first.offer(other.get(at));
    }
    first.sort();
}
