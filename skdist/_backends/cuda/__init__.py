"""The CUDA back end: it cuts a problem into blocks that fit a GPU, and queues a kernel for each."""
