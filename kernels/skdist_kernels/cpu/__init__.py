"""Formulas rendered to vector code through numba."""
