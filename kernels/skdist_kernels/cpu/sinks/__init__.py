"""The consumers of a loop's values: a matrix, neighbours, a fold or a histogram."""
