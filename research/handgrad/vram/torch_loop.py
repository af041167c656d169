"""The memory of the plain PyTorch loop: a traced pass, replayed step after step through the caching allocator."""

import functools
import math
import operator
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from handgrad.errors import HandgradError
from handgrad.vram.amounts import MIB
from handgrad.vram.caching_allocator import Block, CachingAllocator
from handgrad.vram.context import torch_context
from handgrad.vram.footprint import MOMENTS, Footprint
from handgrad.vram.loop import Input, Loop, Model, UntraceableError, required_arguments
from handgrad.vram.torch_scratch import CUBLAS_LT_WORKSPACE, cublas_workspace
from handgrad.vram.torch_trace import Objective, Trace, record

STEPS = 3  # the second is the first to start with the optimizer's state, and the third meets the holes that it left
AUTOCAST_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_DOUBT = 0.1  # of the tensors: the kernels' real scratch memory leaves other holes than ours
_LEAST_DOUBT = 22 * MIB  # a new segment in each of the allocator's pools

Loss = str | Callable[..., Tensor] | None
Change = tuple[Hashable, int | None, str]  # a buffer, its bytes or None if it is freed, and its kind


class TorchModel(Model):
    backend, way, method = "torch", "a plain PyTorch loop", "fake tensors"

    def __init__(self, name: str, module: nn.Module, inputs: Sequence[Input], loss: Loss, batch: int) -> None:
        """A loop of `batch` rows is traced. Other batches are derived from it."""
        self.name, self.module, self.inputs, self.loss, self._batch = name, module, inputs, loss, batch
        self.parameters = sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise HandgradError(f"{name} has no parameter to train")
        held = max(module.parameters(), key=lambda p: 0 if nn.parameter.is_lazy(p) else p.numel()).dtype
        if narrow := next((name for name, dtype in AUTOCAST_TYPES.items() if dtype == held), None):
            self.own_type, self.way = narrow, f"{self.way} on {narrow} weights"
        if blocks := _blocks(module):
            self.checkpointed = f"each {Counter(type(block).__name__ for block in blocks).most_common(1)[0][0]}"
        elif isinstance(module, nn.Sequential) and (segments := _segments(module)):
            self.checkpointed = f"{segments} segments of its layers"
        self._traced = functools.cache(self._trace)

    def footprint(self, loop: Loop) -> Footprint:
        """`tensor_bytes` is `max_memory_allocated` after three steps, and `reserved_bytes` is `max_memory_reserved`.

        That has a margin unless the trace is exact, since a cap that is 4 MiB too low can end the job.
        The workspaces of convolutions can double it on an empty GPU, so with those it is what is needed on a full
        one. There the cache is emptied, but a small lasting tensor can pin its segment. If the segment is a little too
        small for the largest tensor, nearly that much is lost.
        """
        trace = self.trace(loop)
        self.parameters = trace.parameters  # with those of lazy layers
        peak = replay(changes(trace, loop), 0 if trace.has_convolutions else math.inf)
        doubt = 0 if trace.is_exact else max(_LEAST_DOUBT, round(_DOUBT * peak.tensor_bytes))
        pinned = trace.largest_temporary if trace.has_convolutions else 0
        return peak + Footprint(reserve=doubt + pinned, context=torch_context(loop.limits, trace.has_cudnn))

    def trace(self, loop: Loop, exactly: bool = False) -> Trace:
        """Sizes are polynomials of at most the second degree in the batch, so three traces give those of any other."""
        settings = AUTOCAST_TYPES.get(loop.precision.name), loop.limits.capability, loop.checkpoints
        if exactly or loop.rows == self._batch:
            return self._traced(loop.rows, *settings)
        unit = max(2, self._batch)
        traces = [self._traced(unit * times, *settings) for times in (1, 2, 3)]
        if len({tuple((*event[:2], len(event.numbers)) for event in trace.events) for trace in traces}) > 1:
            return self._traced(loop.rows, *settings)
        past = loop.rows - unit

        def at_rows(a: int, b: int, c: int) -> int:
            return max(0, a + (2 * unit * (b - a) + (c - 2 * b + a) * (past - unit)) * past // (2 * unit**2))

        events = [
            a if a == c else a._replace(numbers=tuple(map(at_rows, a.numbers, b.numbers, c.numbers)))
            for a, b, c in zip(*(trace.events for trace in traces), strict=True)
        ]
        return replace(traces[0], events=events)

    def _trace(self, rows: int, dtype: torch.dtype | None, capability: int, checkpoints: bool) -> Trace:
        def traced(inputs: Sequence[Input]) -> Trace:
            goal, prepare = functools.partial(objective, self.loss), with_checkpoints if checkpoints else None
            return record(self.name, self.module, goal, inputs, rows, dtype, capability, prepare)

        if all(kind for _, kind in self.inputs):
            return traced(self.inputs)
        weights = next((p.dtype for p in self.module.parameters() if p.is_floating_point()), torch.float32)
        inputs = [(shape, kind or str(weights).removeprefix("torch.")) for shape, kind in self.inputs]
        try:
            trace = traced(inputs)
        except UntraceableError:
            if not any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in self.module.modules()):
                raise
            trace = traced(inputs := [(shape, kind or "int64") for shape, kind in self.inputs])
        self.inputs = inputs
        return trace


def objective(loss: Loss, targets: list[Tensor]) -> Objective:
    """If `targets` is empty, the first call adds some with no values, once the shape of the outputs is known."""

    def loss_of(module: nn.Module, *inputs: Tensor) -> Tensor:
        outputs = module(*inputs)
        if callable(loss) and required_arguments(loss) == 1:
            return loss(outputs)
        heads, scalars = _heads_and_losses(outputs)
        del outputs
        # Each further head has a loss too, though the user's may suit only the first.
        function: Any = loss if callable(loss) else functional.mse_loss if loss == "squared" else _cross_entropy
        functions = [function, *(functional.mse_loss if callable(loss) else function for _ in heads[1:])]
        for out, function in [*zip(heads, functions, strict=False)][len(targets) :]:
            shape = _label_shape(function, out)
            like = torch.promote_types(out.dtype, torch.float32) if shape is None else torch.int64
            targets.append(torch.empty(out.shape if shape is None else shape, dtype=like))
        return functools.reduce(torch.add, [*map(operator.call, functions, heads, targets), *scalars])

    return loss_of


def _heads_and_losses(outputs: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs that need a loss, and the scalars that are losses. A model that gives its loss first has no heads."""
    if is_dataclass(outputs) and not isinstance(outputs, Mapping):
        outputs = vars(outputs)
    if isinstance(outputs, Mapping):  # the models of transformers also give their hidden states
        given = {key: value for key, value in outputs.items() if value is not None}
        outputs = given.get(
            "loss", [given["logits"], given.get("aux_loss")] if "logits" in given else [*given.values()]
        )
    tensors = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
    if not tensors:
        raise TypeError("it returns no tensor")
    first, *others = tensors
    trained = [first, *(each for each in others if each.requires_grad)]
    # The last state of a recurrent layer has its layers first, and is no head.
    heads = [each for each in trained if first.dim() and each.shape[:1] == first.shape[:1]]
    return heads, [each for each in trained if not each.dim()]


def _cross_entropy(out: Tensor, labels: Tensor) -> Tensor:
    """A sequence has its classes last, and an image has them second."""
    if out.dim() == 1:
        return functional.cross_entropy(out[:, None], labels)
    return functional.cross_entropy(*((out.flatten(0, 1), labels.flatten()) if out.dim() == 3 else (out, labels)))


def _label_shape(loss: Callable[..., Tensor], out: Tensor) -> tuple[int, ...] | None:
    """None if the loss takes targets like the outputs. A loss that takes labels refuses them as floats."""
    last, second = tuple(out.shape[:-1]), (out.shape[0], *out.shape[2:])
    if loss is _cross_entropy:
        return last if out.dim() == 3 else second
    for shape in (last, second):
        if _takes(loss, out, shape, torch.int64) and not _takes(loss, out, shape, torch.float32):
            return shape
    return None


def _takes(loss: Callable[..., Tensor], out: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """It is tried on the CPU, outside the trace, on two rows."""
    with torch.utils._python_dispatch._disable_current_modes(), torch.autocast("cpu", enabled=False):
        try:
            with warnings.catch_warnings(action="ignore"):
                loss(torch.full((2, *out.shape[1:]), 0.5), torch.zeros(2, *shape[1:], dtype=dtype))
        except Exception:
            return False
    return True


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost members of lists that have layers of their own, such as the blocks of a ResNet or a transformer."""
    found, kinds = [], Counter(map(type, module.children()))
    for child in module.children():
        is_member = isinstance(module, nn.Sequential | nn.ModuleList) and any(child.children())
        is_stage = isinstance(child, nn.Sequential | nn.ModuleList) and all(any(c.children()) for c in child)
        inner = _blocks(child)
        is_stack = kinds[type(child)] == 1 and len(inner) > 1  # such as a whole encoder between other layers
        found += [child] if is_member and not (is_stage or is_stack or isinstance(child, nn.ModuleList)) else inner
    return list(dict.fromkeys(found))


def _segments(layers: nn.Sequential) -> int | None:
    """For `checkpoint_sequential`: near the root of the layers' number, and so that no segment starts in place."""
    counts = sorted(range(2, len(layers) // 2 + 1), key=lambda count: abs(count - math.isqrt(len(layers))))

    def cuts_well(count: int) -> bool:
        return not any(getattr(layers[k * (len(layers) // count)], "inplace", False) for k in range(count - 1))

    return next(filter(cuts_well, counts), None)


def with_checkpoints(module: Any) -> nn.Module:
    """Changes the module."""
    for block in (blocks := _blocks(module)):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if not blocks:
        module.forward = functools.partial(checkpoint_sequential, module, _segments(module), use_reentrant=False)
    return module


def changes(trace: Trace, loop: Loop, steps: int = STEPS) -> Iterator[Change]:
    """Of `zero_grad`, the passes, and the stock optimizer with `foreach`. A GradScaler adds only a few scalars."""
    sizes = {event.subject: event.numbers[0] for event in trace.events if event.what == "allocate"}
    lasting = set(sizes) - {event.subject for event in trace.events if event.what == "free"} - trace.residents
    gradients = {event.subject: None for event in trace.events if event.what == "accumulate"}
    events = [event for event in trace.events if event.subject not in trace.residents]
    yield from ((buffer, sizes[buffer], trace.kinds[buffer]) for buffer in sorted(trace.residents))
    workspaces, passes = set(), 2 if loop.micro_batch else 1
    for turn in range(steps * passes):
        is_first = turn % passes == 0
        if is_first and turn:
            yield from (((turn - passes, buffer), None, "") for buffer in gradients)
        for what, subject, numbers in events:
            if what == "allocate":
                yield (turn, subject), numbers[0], trace.kinds[subject]
            elif what == "free" or (what == "accumulate" and not is_first):
                yield (turn, subject), None, ""
            elif what == "scratch":
                for launch in subject(loop.limits, *numbers):
                    yield from _briefly(launch, "workspace")
            elif what == "cublas" and subject not in workspaces:
                workspaces.add(subject)
                yield (
                    subject,
                    CUBLAS_LT_WORKSPACE if subject == "cuBLASLt" else cublas_workspace(loop.limits),
                    "workspace",
                )
            elif what == "backward":  # the loss has replaced that of the last pass
                yield from (((turn - 1, buffer), None, "") for buffer in sorted(lasting - set(gradients)))
        if turn == passes - 1:
            moments = [size for size in trace.trained for _ in range(MOMENTS[loop.optimizer])]
            yield from ((("moment", place), size, "optimizer") for place, size in enumerate(moments))
        if turn % passes == passes - 1 and loop.optimizer in ("adam", "adamw"):
            yield from _briefly(trace.trained, "optimizer")  # √v of every parameter at once


def _briefly(sizes: Sequence[int], kind: str) -> Iterator[Change]:
    yield from ((("temporary", place), size, kind) for place, size in enumerate(sizes))
    yield from ((("temporary", place), None, "") for place in range(len(sizes)))


def replay(changes: Iterable[Change], room: float = math.inf) -> Footprint:
    allocator, peak = CachingAllocator(room), 0
    blocks: dict[Hashable, tuple[Block, int, str]] = {}
    alive = at_peak = dict.fromkeys(vars(Footprint()), 0)
    for buffer, size, kind in changes:
        if size:
            blocks[buffer] = allocator.allocate(size), size, kind
            alive[kind] += size
            if allocator.allocated > peak:
                peak, at_peak = allocator.allocated, alive.copy()
        elif held := blocks.pop(buffer, None):
            allocator.free(held[0])
            alive[held[2]] -= held[1]
    return Footprint(**at_peak) + Footprint(
        workspace=peak - sum(at_peak.values()), reserve=allocator.most_reserved - peak
    )
