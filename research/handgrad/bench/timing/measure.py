"""What runs in a worker: preparing a workload once, and checking one back end on it."""

import time
from dataclasses import dataclass, replace

from handgrad.backends import BACKENDS, Backend, open_backend
from handgrad.bench.check.agreement import Reference, bound_for, compute_reference
from handgrad.bench.check.cases import Case, draw_case
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields
from handgrad.errors import WrongResultError
from handgrad.model import DTYPES, PRECISIONS, Network, roles


@dataclass(frozen=True)
class Workload:
    checked: Case
    reference: Reference
    timed: Case  # the same, unless the checked rows are repeats: a GPU runs faster on regular data
    autodiff_flops: int

    @property
    def nbytes(self) -> int:
        """An upper limit, since the two cases may share their arrays."""
        held = (self.checked.x, self.timed.x, self.checked.y, self.timed.y, *self.checked.params.values())
        return sum(array.nbytes for array in (*held, *self.reference.values.values()) if array is not None)


def make_workload(net: Network, batch: int, precision: str, against: str = "jax-autodiff") -> Workload:
    from handgrad.bench.timing.arithmetic import autodiff_flops

    checked = timed = draw_case(net, batch, PRECISIONS[precision])
    if any(roles.kinks(net.traced.predict)):
        timed = Case(checked.params, *net.sample(batch))
    reference, operand = compute_reference(net, checked, against), DTYPES[PRECISIONS[precision].operand]
    params = {name: values.astype(operand, copy=False) for name, values in checked.params.items()}
    narrow = {id(case): replace(case, params=params, x=case.x.astype(operand, copy=False)) for case in (checked, timed)}
    return Workload(narrow[id(checked)], reference, narrow[id(timed)], autodiff_flops(net, batch))


def open_cell(cell: Cell) -> Backend:
    return open_backend(cell.backend, cell.net, cell.precision, cell.device)


def require_backend(cell: Cell) -> None:
    open_cell(cell)


def check_workload(cell: Cell, backend: Backend, workload: Workload, passes: bool = True) -> Fields:
    bound = bound_for(BACKENDS[cell.backend], backend.precision)
    return {"error_bound": bound} | check_phases(backend, workload.checked, workload.reference, bound, passes)


def check_phases(
    backend: Backend, case: Case, reference: Reference, bound: float, passes: bool = True
) -> dict[str, float]:
    """Checks all that will be timed: the step, and with `passes`, forward and then a backward pass that is repeated."""
    phases = backend.phases(backend.place(case.params, case.x, case.y), case.seed)
    with phases.settings():
        start = time.perf_counter()
        result = phases.step()
        phases.wait(result)
        first_call_ms = 1000 * (time.perf_counter() - start)
        worst = {"the step": reference.worst(*phases.read(*result))}
        if passes:
            loss = phases.forward()
            phases.backward()
            worst["backward"] = reference.worst(*phases.read(loss, phases.backward()))
    for phase, (tensor, error) in worst.items():
        if not error <= bound:
            raise WrongResultError(f"after {phase}, {tensor} is off by {error:.1e}, and the bound is {bound:.0e}")
    return {"first_call_ms": first_call_ms, "max_error": max(error for _, error in worst.values())}
