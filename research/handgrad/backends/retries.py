"""Tries an fp16 step again until its scales fit. `compiler/loss_scaling.py` says what those are.

A try gives the next scales among its gradients, under SCALES. Every call starts with no scales, so its bits do not
depend on earlier calls. Each try settles at least one more matrix, which bounds their number.
"""

import math
from collections.abc import Callable
from typing import Any

from handgrad.backends.base import Result
from handgrad.compiler.loss_scaling import SCALES

Try = Callable[[Any], Result]  # of the scales, which are None for the first


def _most_retries(grads: dict[str, Any]) -> int:
    return grads[SCALES].shape[1] - 1


def on_host(attempt: Try) -> tuple[Any, Result]:
    """Returns the scales of the last try, and its result."""
    scales, (loss, grads) = None, attempt(None)
    for _ in range(_most_retries(grads)):
        if not math.isnan(loss):
            break
        loss, grads = attempt(scales := grads[SCALES])
    del grads[SCALES]
    return scales, (loss, grads)


def inside_jax(attempt: Try) -> Result:
    import jax

    def again(state: tuple[Any, Result]) -> tuple[Any, Result]:
        count, (_, grads) = state
        return count + 1, attempt(grads[SCALES])

    def has_failed(state: tuple[Any, Result]) -> Any:
        count, (loss, grads) = state
        return jax.numpy.isnan(loss) & (count < _most_retries(grads))

    loss, grads = attempt(None)
    if _most_retries(grads):
        _, (loss, grads) = jax.lax.while_loop(has_failed, again, (0, (loss, grads)))
    del grads[SCALES]
    return loss, grads
