"""The benchmark: what users call, against the best that PyTorch and JAX can do, over many networks and shapes.

entries     the ways of calling us, their contenders, and the cases; `drawn` has the random ones
training    drives whole training steps; in the workers, `loops` runs `train`, `jax_loop` or `torch_loop`
run         drives the other ways; in the workers, `trial` runs a back end's step, one of `calls`, or a `scan`
"""
