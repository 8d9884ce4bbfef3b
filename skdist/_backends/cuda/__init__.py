"""The CUDA back end: cuts a problem into blocks that fit a card, and queues a kernel for each."""
