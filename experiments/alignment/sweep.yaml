# Widths on both sides of a round one. The layers have n/8 and n/32 units.
network: 4
n: [960, 992, 1000, 1016, 1023, 1024, 1025, 1032, 1056, 1088]
batch: 1024
backend: [numpy, torch, jax, cpp, triton, wmma]
