// Lists of neighbours, as a heap or in order.
#include "reductions.cuh"

// One entry of a list. By default it is empty: it holds NaN and the largest index, and sorts last.
template <class T>
struct Neighbour {
    T distance = not_a_number<T>();
    Index index = ~0ull >> 1;

    // This is the order of a stable sort by distance, with NaN last.
    bool sorts_after(const Neighbour& other) const {
        const bool is_nan = distance != distance;
        const bool other_is_nan = other.distance != other.distance;
        if (is_nan != other_is_nan) return is_nan;
        const bool is_tie = is_nan || distance == other.distance;
        return is_tie ? index > other.index : distance > other.distance;
    }
};

// One list, whose entries are spread over two arrays.
template <class T>
struct Neighbours {
    T* distances;
    Index* indices;

    Neighbour<T> get(Index at) const { return {distances[at], indices[at]}; }

    void set(Index at, Neighbour<T> entry) const {
        distances[at] = entry.distance;
        indices[at] = entry.index;
    }

    // Replaces the farthest neighbour by `entry`, if that is nearer. The list must be a max-heap of
    // that size, which one thread owns.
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

    // Sorts the list with a bitonic network. Each stage merges sorted pieces of `half` entries in
    // twos. Its first step compares one piece with the mirror image of the other, so that every
    // exchange points the same way. Entries past the end would then never move, and any size works.
    //
    // Every thread of the block must call it. The block goes on until its longest list is sorted.
    void sort(Index size, Team team) const {
        for (Index half = 1; __syncthreads_or(half < size); half *= 2) {
            for (Index gap = half; gap; gap /= 2) {
                for (Index comparison = team.member; half < size; comparison += team.size) {
                    const Index low = 2 * comparison - (comparison & (gap - 1));
                    const Index high = gap == half ? low ^ (2 * half - 1) : low + gap;
                    if (low >= size) break;
                    if (high >= size) continue;
                    const Neighbour<T> first = get(low);
                    const Neighbour<T> second = get(high);
                    if (!first.sorts_after(second)) continue;
                    set(low, second);
                    set(high, first);
                }
                // After a stage's last step, the barrier is the test of the outer loop.
                if (gap > 1) __syncthreads();
            }
        }
    }
};

// Returns the list at (item, row) of two arrays whose columns are next to each other.
template <class T>
Neighbours<T> list_at(Out<T> distances, Out<Index> indices, Index item, Index row) {
    return {distances.row(item, row).data, indices.row(item, row).data};
}
