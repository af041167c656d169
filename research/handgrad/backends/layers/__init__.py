"""A layer inside a JAX or a PyTorch model.

passes     a layer's programs on one back end, and how a call's rows are padded and cut into blocks
kernels    one of those programs, built for a number of rows, on NumPy's arrays or PyTorch's
in_jax     `layer_fn`
in_torch   `torch_module`; `torch_ops` has its custom ops
steps      either of them, or a baseline, as a back end to check and time; `jax_step` and `torch_step` are its kinds
"""
