"""The sources of blocks of distances: dense rows, sparse rows and functions of two rows."""
