"""What the estimators that keep rows are built on: the rows, their ledger and their search."""
