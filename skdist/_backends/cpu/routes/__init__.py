"""The ways to compute a dense block: the direct form and the guarded forms."""
