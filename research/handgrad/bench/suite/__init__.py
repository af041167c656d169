"""The benchmark: our step against the best that PyTorch and JAX can do, over many networks and shapes in one run."""
