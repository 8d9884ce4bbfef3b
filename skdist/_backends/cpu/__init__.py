"""The CPU back end: cuts a problem into blocks, and runs a kernel on each."""
