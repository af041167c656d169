"""The plain PyTorch loop's memory on a GPU, without PyTorch: `run_plain_loop` line for line, on shapes."""

from handgrad.model import ITEMSIZES, Network
from handgrad.vram.context import context_bytes
from handgrad.vram.footprint import MOMENTS, Footprint, Job
from handgrad.vram.torch_layers import ShapeOps
from handgrad.vram.torch_tape import INT64, Tape, TapeTensor
from handgrad.vram.torch_trace import Trace, replay

STEPS = 3  # the second is the first to start with the optimizer's state, and the third meets the holes that it left


def footprint(job: Job, steps: int = STEPS) -> Footprint:
    """`tensor_bytes` is `max_memory_allocated` after these steps, and `reserved_bytes` is `max_memory_reserved`."""
    return replay(trace_plain_loop(job, steps)) + Footprint(context=context_bytes(job))


def takes_mse_loss(net: Network) -> bool:
    """Whether the loss is the squared error and nothing else, for which a PyTorch user calls `mse_loss`."""
    return net.target != "labels" and not (net.source and net.source.has_loss)


def trace_plain_loop(job: Job, steps: int = STEPS) -> Trace:
    net, tape = job.net, Tape(job.limits)
    operand, sums = ITEMSIZES[job.precision.operand], ITEMSIZES[job.precision.sums]
    f = ShapeOps(tape, operand, sums)
    params = {name: tape.parameter(shape, sums) for name, shape in net.shapes.items()}
    x = y = tape.empty((job.batch, net.n), sums, "batch")
    if net.target == "labels":
        y = tape.empty((job.batch,), INT64, "batch")
    elif net.target == "values":
        y = tape.empty((job.batch, net.outputs), sums, "batch")
    moments: list[TapeTensor] = []
    for _ in range(steps):
        for param in params.values():
            assert param.node
            param.node.grad = None
        with f.autocast():
            loss = (
                f.mse_loss(net.run_predict(f, params, x), y) if takes_mse_loss(net) else net.run_loss(f, params, x, y)
            )
        tape.backward(loss)  # a GradScaler unscales in place, and adds only a few scalars
        moments = moments or [
            param.like("optimizer") for param in params.values() for _ in range(MOMENTS[job.optimizer])
        ]
        if job.optimizer in ("adam", "adamw"):
            roots = [param.like("optimizer") for param in params.values()]  # √v of every parameter at once
            del roots
    return tape.trace.copy()
