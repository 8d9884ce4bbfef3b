"""Helpers that know nothing of distances."""
