// Sorts lists of neighbours, with a team of threads for each.
#include "neighbours.cuh"
#include "rendered.cuh"

// Both arrays have shape (1, lists, entries).
KERNEL(1) sort(Index team_size, Out<Real> distances, Out<Index> indices) {
    const Team team(team_size);
    // A spare team sorts nothing, but must still reach the barriers.
    const Index size = team.number < distances.rows ? distances.columns : 0;
    list_at(distances, indices, 0, team.number).sort(size, team);
}
