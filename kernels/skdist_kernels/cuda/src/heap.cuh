// The k nearest so far, as a heap with the last of them on top. One thread owns a heap.
#include "views.cuh"

template <class T>
struct Neighbour {
    T distance;
    Index index;

    // As a stable sort has it, with NaN last.
    bool sorts_after(const Neighbour& other) const {
        const bool missing = distance != distance, other_missing = other.distance != other.distance;
        if (missing != other_missing) return missing;
        return missing || distance == other.distance ? index > other.index
                                                     : distance > other.distance;
    }
};

template <class T>
struct Heap {
    Row<T> distances;
    Row<Index> indices;

    Neighbour<T> get(Index at) const { return {distances[at], indices[at]}; }

    void set(Index at, Neighbour<T> entry) const {
        distances[at] = entry.distance;
        indices[at] = entry.index;
    }

    // Drops the top of the first `size` entries, and sifts `entry` down to its place.
    void replace_top(Neighbour<T> entry, Index size) const {
        Index hole = 0;
        for (Index child = 1; child < size; child = 2 * hole + 1) {
            if (child + 1 < size && get(child + 1).sorts_after(get(child))) ++child;
            if (!get(child).sorts_after(entry)) break;
            set(hole, get(child));
            hole = child;
        }
        set(hole, entry);
    }

    void offer(Neighbour<T> entry) const {
        if (get(0).sorts_after(entry)) replace_top(entry, distances.size);
    }

    void sort() const {
        for (Index last = distances.size - 1; last > 0; --last) {
            const Neighbour<T> moved = get(last);
            set(last, get(0));
            replace_top(moved, last);
        }
    }
};
