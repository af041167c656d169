# What each precision costs in error, and gains in speed.
network: [4, 7]
n: 1024
batch: 1024
backend: [numpy, torch, jax, cpp, triton, wmma]
precision: [fp64, fp32, tf32, fp16, bf16]
