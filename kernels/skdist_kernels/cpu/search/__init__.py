"""The loops behind the structures of a search: codes, k-d trees, sorts and edge lists."""
