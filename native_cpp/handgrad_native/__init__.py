"""handgrad's C++ and CUDA kernels, and the code that builds, loads and launches them. All of it is private.

For the CPU: cxx, cpu and multiply. For CUDA: nvcc, tiling, driver, cublas and pinned. The rest serves both.
"""
