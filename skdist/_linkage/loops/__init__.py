"""The CPU kernels that merge clusters. Each merge depends on the last, so they are serial."""
