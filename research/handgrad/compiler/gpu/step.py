"""Plans a network's step. In fp16 that is one try of `loss_scaling.py`, or two in a row."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from handgrad.compiler.gpu.arena import aligned
from handgrad.compiler.gpu.plan import Plan, Tensor, TilingT
from handgrad.compiler.gpu.store import WIDE
from handgrad.compiler.loss_scaling import CHECKED_LOSS, SCALES, scaled_step
from handgrad.compiler.lowering import step_program
from handgrad.model import Network, Precision, Program

Tries = Literal["first", "later", "both"]  # only a later try on its own takes the scales, as its last input


def plan_step(
    plan: Callable[[Program, bool], Plan[TilingT]],
    net: Network,
    batch: int,
    precision: Precision,
    split: bool = False,
    tries: Tries = "first",
) -> Plan[TilingT]:
    """If `split`, nothing is checked, since forward gives its loss before the gradients exist."""
    if precision.operand != "fp16":
        return plan(step_program(net, batch, precision), split)

    def one_try(is_first: bool) -> Plan[TilingT]:
        planned = plan(scaled_step(net, batch, is_first, checks=not split, wide=WIDE), split)
        return planned if split else replace(planned, results=planned.results | {"loss": planned.results[CHECKED_LOSS]})

    planned = one_try(tries != "later")
    can_help = tries == "both" and not split and planned.results[SCALES].elements > 1
    return _chained(planned, one_try(is_first=False)) if can_help else planned


def _chained(first: Plan[TilingT], second: Plan[TilingT]) -> Plan[TilingT]:
    """Both write the same results. The scales pass between them past the end of those, where no scratch can lie."""
    made, taken = first.results[SCALES], second.inputs[SCALES]
    made.offset = taken.offset = first.results_bytes
    taken.home = "results"
    verdict = Tensor(taken, (1, 1), (1, 1), offset=taken.elements - 1)
    return replace(
        first,
        arena_bytes=max(first.arena_bytes, second.arena_bytes),
        results_bytes=first.results_bytes + aligned(made.nbytes),
        retry=replace(second, inputs=first.inputs, only_if_nan=verdict),
    )
