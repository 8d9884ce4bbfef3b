"""Hierarchical clustering in the place of SciPy's, without the matrix where the method allows."""
