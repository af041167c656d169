# A derivation by hand against jax.grad and autograd. It saves arithmetic in 5, 7 and 13, and none in 4 and 15.
network: [4, 5, 7, 13, 15, 16]
n: 2048
batch: 512
backend: [jax, jax-autodiff, torch]
