# The assignment's five ways, with JAX and Triton, for all 18 variants. With no card, add device=cpu.
network: all
n: 1024
batch: 256
backend: [numpy, torch, jax, cpp, triton, wmma]
device: [cpu, gpu]
