# How large a batch must be to fill the device, for a network with a product and for one without.
network: [7, 8]
n: 512
batch: {from: 1, to: 16384, times: 4}
backend: [numpy, torch, jax, cpp, triton]
