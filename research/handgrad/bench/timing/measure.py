"""What runs in a worker: preparing a workload once, and checking one back end on it."""

import functools
import time
import weakref
from dataclasses import dataclass, replace

from handgrad.backends import Backend
from handgrad.backends.layers.steps import open_step
from handgrad.bench.check.bounds import Trial, draw_trial
from handgrad.bench.check.cases import Case
from handgrad.bench.check.conditioning import kinks
from handgrad.bench.check.repeats import repeated_trial
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields
from handgrad.model import DTYPES, PRECISIONS, Network

SMALL_BYTES = 2**25  # of a workload that is not worth freeing memory for
_in_use: "weakref.WeakValueDictionary[tuple[Cell, Network], Backend]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Workload:
    checked: Trial
    timed: Case  # the same, unless the checked rows are repeats: a GPU runs faster on regular data
    autodiff_flops: int

    @property
    def nbytes(self) -> int:
        """An upper limit, since the two cases may share their arrays."""
        case, results = self.checked.case, self.checked.reference.values.values()
        held = (case.x, self.timed.x, case.y, self.timed.y, *case.params.values(), *results)
        return sum(array.nbytes for array in held if array is not None)


def make_workload(net: Network, batch: int, precision: str, against: str = "jax-autodiff") -> Workload:
    from handgrad.bench.timing.arithmetic import autodiff_flops

    repeats = repeated_trial(net, batch, PRECISIONS[precision], against)
    trial = repeats or draw_trial(net, batch, PRECISIONS[precision], (True, False), against=against)
    checked, operand = trial.case, DTYPES[PRECISIONS[precision].operand]
    timed = Case(checked.params, *net.sample(batch)) if repeats or kinks(net) else checked
    params = {name: values.astype(operand, copy=False) for name, values in checked.params.items()}
    narrow = {id(case): replace(case, params=params, x=case.x.astype(operand, copy=False)) for case in (checked, timed)}
    return Workload(replace(trial, case=narrow[id(checked)]), narrow[id(timed)], autodiff_flops(net, batch))


def open_cell(cell: Cell, in_jax: bool = False) -> Backend:
    return open_step(cell.backend, cell.net, cell.precision, cell.device, in_jax)


def kept_open(cell: Cell, workload: Workload) -> Backend:
    """The last few small cells stay open, so a control that times one again does not compile it again.

    A large one is shared only while it is in use.
    """
    if workload.nbytes <= SMALL_BYTES:
        return _kept(cell, cell.net)
    backend = _in_use[cell, cell.net] = _in_use.get((cell, cell.net)) or open_cell(cell)
    return backend


@functools.lru_cache(4)
def _kept(cell: Cell, _: Network) -> Backend:
    """Two files may have one name, so the network is part of the key."""
    return open_cell(cell)


def require_backend(cell: Cell) -> None:
    open_cell(cell)


def check_workload(cell: Cell, backend: Backend, workload: Workload, passes: bool = True) -> Fields:
    return check_phases(backend, workload.checked, passes)


def check_phases(backend: Backend, trial: Trial, passes: bool = True) -> dict[str, float]:
    """Checks all that will be timed: the step, and with `passes`, forward and then a backward pass that is repeated."""
    case, by_hand = trial.case, backend.by_hand
    phases = backend.phases(backend.place(case.params, case.x, case.y), case.seed)
    with phases.settings():
        start = time.perf_counter()
        result = phases.step()
        phases.wait(result)
        first_call_ms = 1000 * (time.perf_counter() - start)
        verdicts = [trial.require_agreement(by_hand, *phases.read(*result), "after the step, ")]
        if passes:
            loss = phases.forward()
            phases.backward()
            verdicts.append(trial.require_agreement(by_hand, *phases.read(loss, phases.backward()), "after backward, "))
    worst = max(verdicts, key=lambda verdict: verdict.error)
    return {"first_call_ms": first_call_ms, "max_error": worst.error, "error_bound": worst.bound}
