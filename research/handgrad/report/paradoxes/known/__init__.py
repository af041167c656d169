"""The paradoxes, in the order in which they are reported. Each file has a `PARADOX`."""

from importlib import import_module

from handgrad.report.paradoxes.surprise import Paradox

_FILES = (
    *("gpu_loses", "flat_time", "first_call", "no_synchronise", "copy_to_gpu", "odd_width", "idle_tensor_cores"),
    *("backward_ratio", "hidden_tf32", "cached_input", "numpy_wins", "more_threads", "triple_loop", "wmma_loses"),
    "hand_wins",
)
PARADOXES: dict[str, Paradox] = {
    paradox.name: paradox for paradox in (import_module(f"{__name__}.{file}").PARADOX for file in _FILES)
}
