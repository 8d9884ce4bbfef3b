"""Estimators that take the place of scikit-learn's, and stand on the public searches."""
