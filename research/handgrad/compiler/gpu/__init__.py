"""Plans a program as kernels for a GPU, and places its buffers in memory."""
