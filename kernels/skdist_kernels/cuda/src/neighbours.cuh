// Lists of neighbours. An empty place holds NaN and the largest index, and so sorts last.
#include "reductions.cuh"

template <class T>
struct Neighbour {
    T distance = not_a_number<T>();
    Index index = ~0ull >> 1;

    // As a stable sort has it, with NaN last.
    bool sorts_after(const Neighbour& other) const {
        const bool missing = distance != distance, other_missing = other.distance != other.distance;
        if (missing != other_missing) return missing;
        return missing || distance == other.distance ? index > other.index
                                                     : distance > other.distance;
    }
};

template <class T>
struct Neighbours {
    T* distances;
    Index* indices;

    Neighbour<T> get(Index at) const { return {distances[at], indices[at]}; }

    void set(Index at, Neighbour<T> entry) const {
        distances[at] = entry.distance;
        indices[at] = entry.index;
    }

    // For a heap with the last neighbour on top, which one thread owns.
    void offer(Neighbour<T> entry, Index size) const {
        if (!get(0).sorts_after(entry)) return;
        Index hole = 0;
        for (Index child = 1; child < size; child = 2 * hole + 1) {
            if (child + 1 < size && get(child + 1).sorts_after(get(child))) ++child;
            if (!get(child).sorts_after(entry)) break;
            set(hole, get(child));
            hole = child;
        }
        set(hole, entry);
    }

    // A bitonic network in which every exchange points the same way, so that any size will do.
    // Every thread of the block must call it.
    void sort(Index size, Team team) const {
        for (Index half = 1; __syncthreads_or(half < size); half *= 2)
            for (Index gap = half; gap; gap /= 2) {
                for (Index pair = team.member; half < size; pair += team.size) {
                    const Index low = 2 * pair - (pair & (gap - 1));
                    const Index high = gap == half ? low ^ (2 * half - 1) : low + gap;
                    if (low >= size) break;
                    if (high >= size) continue;
                    const Neighbour<T> first = get(low), second = get(high);
                    if (!first.sorts_after(second)) continue;
                    set(low, second);
                    set(high, first);
                }
                if (gap > 1) __syncthreads();
            }
    }
};

// The list at (item, row) of two arrays whose columns are next to each other.
template <class T>
Neighbours<T> list_at(Out<T> distances, Out<Index> indices, Index item, Index row) {
    return {distances.row(item, row).data, indices.row(item, row).data};
}

// `selves` is (1, 1, rows) and holds the index that each row leaves out, or is empty.
inline Index self_of(In<Index> selves, Index row) {
    return selves.columns ? selves.row(0, 0)[row] : -1;
}
