"""The paradoxes, in the order in which they are reported. Each file has a `PARADOX`."""

from handgrad.report.paradoxes.known import (
    backward_ratio,
    cached_input,
    copy_to_card,
    first_call,
    flat_time,
    gpu_loses,
    hand_wins,
    hidden_tf32,
    idle_tensor_cores,
    more_threads,
    no_synchronise,
    numpy_wins,
    odd_width,
    triple_loop,
    wmma_loses,
)

_FILES = (
    gpu_loses,
    flat_time,
    first_call,
    no_synchronise,
    copy_to_card,
    odd_width,
    idle_tensor_cores,
    backward_ratio,
    hidden_tf32,
    cached_input,
    numpy_wins,
    more_threads,
    triple_loop,
    wmma_loses,
    hand_wins,
)
PARADOXES = {file.PARADOX.name: file.PARADOX for file in _FILES}
