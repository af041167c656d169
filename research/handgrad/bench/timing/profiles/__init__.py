"""Where the time of a phase goes, by the profiler of the library that runs it.

operations.py  what a profile holds
kineto.py      PyTorch's profiler, which on a GPU also sees the kernels of our own back ends
xla.py         JAX's profiler, with the shapes from the compiled HLO
calls.py       Python's profiler, for NumPy's operations and for the C++ that Inductor generates
job.py         chooses among them, in a worker
"""
