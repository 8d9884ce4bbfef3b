"""Anything that a user passes, as rows that are read a block at a time."""
