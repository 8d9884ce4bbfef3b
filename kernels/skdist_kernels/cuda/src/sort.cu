// Sorts each list of neighbours in two arrays of shape (1, lists, entries).
#include "neighbours.cuh"
#include "rendered.cuh"

KERNEL(1) sort(Index team_size, Out<Real> distances, Out<Index> indices) {
    const Team team(team_size);
    const Index size = team.number < distances.rows ? distances.columns : 0;
    list_at(distances, indices, 0, team.number).sort(size, team);
}
