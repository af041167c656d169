"""Runs a module's forward and backward pass on fake tensors, and records what a GPU would allocate and free."""

import contextlib
import copy
import itertools
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from handgrad.vram import torch_kernels
from handgrad.vram.loop import Input, untraceable
from handgrad.vram.torch_constants import Constants
from handgrad.vram.torch_scratch import MATMULS, scratch_of

Objective = Callable[..., Tensor]  # gives the loss of (module, *inputs)
# What a perceptron calls, besides views and pointwise operations. All that their kernels allocate is known.
_OF_PERCEPTRONS = {"addmm", "mm", "sum", "native_dropout", "empty", "ones_like", "promote_types", "_to_copy"}
_OF_PERCEPTRONS |= {"_log_softmax", "_log_softmax_backward_data", "nll_loss_forward", "nll_loss_backward"}
_OF_PERCEPTRONS |= {"mse_loss", "mse_loss_backward"}


class Event(NamedTuple):
    """`subject` is a buffer's number, the function of a `Scratch`, or the owner of one of cuBLAS's workspaces."""

    what: Literal["allocate", "free", "accumulate", "scratch", "cublas", "backward"]
    subject: Any = None
    numbers: tuple[int, ...] = ()


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)  # of each buffer: a field of Footprint
    residents: set[int] = field(default_factory=set)  # the buffers that are made once, before the first step
    trained: list[int] = field(default_factory=list)  # the bytes of each parameter that has got a gradient
    targets: list[tuple[tuple[int, ...], torch.dtype]] = field(default_factory=list)  # if the loss takes any
    parameters: int = 0
    has_cudnn: bool = False
    has_convolutions: bool = False
    is_exact: bool = True  # no kernel may take scratch memory that the events lack

    @property
    def largest_temporary(self) -> int:
        made = (each for each in self.events if each.what == "allocate" and each.subject not in self.residents)
        return max(each.numbers[0] for each in made)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.trace, self.thread, self.operation = Trace(), "main thread", ""
        self.constants = Constants()
        self._buffers: dict[int, tuple[int, Any]] = {}  # by the id of a storage, with a weak reference to that
        self._sum: tuple[int, int, int] | None = None  # the first term's buffer, the sum's storage, and its event

    def buffer(self, tensor: Tensor, kind: str = "activations", nbytes: int | None = None) -> int:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._buffers:
            self._buffers[key] = len(self.trace.kinds), weakref.ref(storage, lambda _: self._free(key))
            self.trace.events.append(Event("allocate", len(self.trace.kinds), (nbytes or storage.nbytes(),)))
            self.trace.kinds.append(kind)
        return self._buffers[key][0]

    def keep(self, tensor: Tensor, kind: str) -> Tensor:
        self.trace.residents.add(buffer := self.buffer(tensor))
        self.trace.kinds[buffer] = kind
        return tensor

    def _free(self, key: int) -> None:
        buffer, _ = self._buffers.pop(key)
        if self._sum and self._sum[0] == buffer and self._sum[1] in self._buffers:
            # Autograd adds a gradient in place to one that nothing else holds, but never does so with fake tensors.
            (_, total, event), self._sum = self._sum, None
            del self.trace.events[event]
            self._buffers[total] = buffer, self._buffers[total][1]
        else:
            self.trace.events.append(Event("free", buffer))

    def accumulated(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        self.trace.kinds[buffer := self.buffer(parameter.grad)] = "gradients"
        self.trace.events.append(Event("accumulate", buffer))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":
            return op(*args, **kwargs or {})
        name, events = op.overloadpacket.__name__, self.trace.events
        self.operation, self._sum = f"{op.namespace}.{name}", None
        if "embedding" in name and "backward" not in name and args[1].is_floating_point():
            raise TypeError("an embedding takes integers")
        result = self.constants.run(op, args, kwargs or {})
        if isinstance(result, Tensor) and result.layout != torch.strided:
            raise TypeError("the size of a sparse tensor depends on its values; a dense one gives an upper bound")
        self.operation, kind, count = "", "activations", len(events)
        if name == "_to_copy" and (source := self._known(args[0])) in self.trace.residents:
            kind = self.trace.kinds[source]
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):  # mse_loss shrinks its result to a scalar, which keeps all that storage
                self.buffer(tensor, kind, args[0].numel() * tensor.itemsize if name == "mse_loss" else None)
        if name == "mse_loss" and not result.dim():
            self.buffer(torch.empty_like(args[0]))  # the squares
        if op is torch.ops.aten.add.Tensor and self.thread == "backward thread" and len(events) == count + 1:
            first = self._known(args[0])
            if first is not None and args[0].untyped_storage().nbytes() == result.untyped_storage().nbytes():
                self._sum = first, id(result.untyped_storage()), count
        if name in MATMULS:
            events.append(Event("cublas", self.thread))
            if name == "addmm" and args[0].dim() == 1 and min(args[2].shape) > 1:  # then cuBLASLt adds the bias
                events.append(Event("cublas", "cuBLASLt"))
        if (scratch := scratch_of(name, args, result)) and scratch[1]:
            events.append(Event("scratch", *scratch))
        self.trace.has_convolutions |= name.startswith("convolution")
        self.trace.has_cudnn |= name.startswith(("convolution", "_scaled_dot_product"))
        self.trace.is_exact &= op.is_view or torch.Tag.pointwise in op.tags or name in _OF_PERCEPTRONS
        return result

    def _known(self, value: Any) -> int | None:
        return self._buffers.get(id(value.untyped_storage()), (None,))[0] if isinstance(value, Tensor) else None


def record(
    name: str,
    module: nn.Module,
    objective: Callable[[list[Tensor]], Objective],
    inputs: Sequence[Input],
    rows: int,
    dtype: torch.dtype | None,
    capability: int,
    prepare: Callable[[nn.Module], nn.Module] | None = None,
) -> Trace:
    """`module` is left as it is. `objective` is given a list, to which it adds the targets that it makes."""
    recorder, fake_mode = _Recorder(), FakeTensorMode(allow_non_fake_inputs=True)
    try:
        with _quiet(), torch.enable_grad(), recorder.constants.shown_to_transformers():
            fake = _fake_copy(_sized(module, inputs), fake_mode, recorder.constants).train()
            fake = prepare(fake) if prepare else fake
            for tensor in _tensors(fake):
                recorder.keep(tensor, "weights")
            for parameter in fake.parameters():
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(recorder.accumulated)
            with fake_mode, torch_kernels.as_on_cuda(capability), recorder:
                batch = [recorder.keep(torch.empty(rows, *s, dtype=getattr(torch, t)), "batch") for s, t in inputs]
                loss_of = objective(targets := list[Tensor]())
                with torch_kernels.autocast(dtype):
                    loss = loss_of(fake, *batch)
                batch += [recorder.keep(each, "batch") for each in targets]
                recorder.thread = "backward thread"
                recorder.trace.events.append(Event("backward"))
                loss.backward()
    except Exception as error:
        raise untraceable(name, error, recorder.operation, [(rows, *shape) for shape, _ in inputs]) from None
    trace, recorder.trace = recorder.trace, Trace()  # what is still alive is freed into the new one
    trace.trained = [p.numel() * p.itemsize for p in fake.parameters() if p.grad is not None]
    trace.targets = [(tuple(each.shape), each.dtype) for each in targets]
    trace.parameters = sum(parameter.numel() for parameter in fake.parameters())
    trace.has_cudnn |= any(isinstance(part, nn.RNNBase) for part in fake.modules())
    return trace


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    attributes = (value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor))
    return itertools.chain(module.parameters(), module.buffers(), attributes)


def _sized(module: nn.Module, inputs: Sequence[Input]) -> nn.Module:
    """Lazy layers take their sizes from a first call, which is made on a copy."""
    lazy: list[Any] = [tensor for tensor in _tensors(module) if nn.parameter.is_lazy(tensor)]
    if lazy:
        module = copy.deepcopy(module, {id(each): type(each)(each.requires_grad, "meta") for each in lazy}).to("meta")
        module(*(torch.empty(2, *shape, dtype=getattr(torch, kind), device="meta") for shape, kind in inputs))
    return module


def _fake_copy(module: nn.Module, fake_mode: FakeTensorMode, constants: Constants) -> nn.Module:
    """No parameter's values are copied, and the module may be on any device."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise TypeError(
            "a TorchScript module cannot be copied without its values, so give the module that it came from"
        )
    fakes: dict[int, Any] = {}
    for tensor in _tensors(module):
        shape, strides, dtype = tensor.shape, tensor.stride(), tensor.dtype
        with fake_mode:
            fake = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            fakes[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
        if not isinstance(tensor, nn.Parameter):
            constants.add(fake, tensor)
    return copy.deepcopy(module, fakes)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Fake tensors log a traceback before they raise."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = was_disabled
