"""The baselines: JAX's and PyTorch's autodiff on a network's plain formula."""
