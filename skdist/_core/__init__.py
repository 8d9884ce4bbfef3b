"""One validated call, and the kinds of result that it can ask for."""
