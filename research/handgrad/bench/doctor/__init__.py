"""`doctor`: what this machine, or a named GPU, can run.

This process imports neither JAX, PyTorch, Triton, NVML nor the driver: any of them may crash or hang.
"""
