"""Neighbour search on the CPU, and the structures that rule pairs out of it."""
