// The filter of a search, which says which pairs may be found. DeviceFilter in filters.py describes
// its arguments, which a kernel takes in this order.
#include "views.cuh"

template <class T>
struct Filter {
    // Each is null if it does not apply. The first three have a value for each query of the launch,
    // and the others one for each reference of the whole search.
    const Index* skipped;
    const int* query_groups;
    const T* query_floors;
    const Byte* allowed;
    const int* groups;
    const T* floors;
    bool wants_same_group;
    T max_distance;

    // Returns whether a query may find a reference, and raises their distance to its floors.
    bool admits(Index query, Index reference, T& distance) const {
        if (skipped && skipped[query] == reference) return false;
        if (allowed && !allowed[reference]) return false;
        if (groups && (query_groups[query] == groups[reference]) != wants_same_group) return false;
        if (floors) {
            // A distance of NaN stays NaN.
            if (distance < query_floors[query]) distance = query_floors[query];
            if (distance < floors[reference]) distance = floors[reference];
        }
        const bool has_limit = max_distance == max_distance;
        return !has_limit || distance <= max_distance;
    }
};

template <class T>
const T* row_or_null(In<T> values, Index item) {
    return values.columns ? values.row(0, item).data : nullptr;
}

// Returns the filter of one batch item.
template <class T>
Filter<T> make_filter(
    In<Index> skipped, In<int> query_groups, In<T> query_floors, In<Byte> allowed,
    In<int> groups, In<T> floors, Index wants_same_group, T max_distance, Index item = 0
) {
    return {
        row_or_null(skipped, item), row_or_null(query_groups, item),
        row_or_null(query_floors, item), row_or_null(allowed, item),
        row_or_null(groups, item), row_or_null(floors, item),
        wants_same_group != 0, max_distance,
    };
}
