"""The Dask back end: graphs whose tasks run a local back end on blocks."""
