"""The CPU back end: it cuts a problem into blocks, and runs a kernel on each."""
