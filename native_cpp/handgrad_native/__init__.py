"""handgrad's C++ and CUDA kernels, and the code that builds, loads and launches them. All of it is private."""
