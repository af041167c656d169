"""Makes PyTorch choose for fake CPU tensors what it would choose on a CUDA GPU: autocast's types, and the kernels.

Fake CUDA tensors have no backward pass without a driver. So these choices are registered under a dispatch key that
PyTorch does not use, which stands above autograd and is switched on only within `as_on_cuda`, for its own thread.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from handgrad.vram import cudnn
from handgrad_native.blocks import ceil_div

aten: Any = torch.ops.aten
_KEY, _CPU_AUTOCAST = torch._C._dispatch_key_parse("AutocastIPU"), torch._C._dispatch_key_parse("AutocastCPU")
# The other operations that CUDA's autocast knows run in fp32.
_IN_16_BITS = (
    *("conv", "_conv", "cudnn_conv", "prelu", "addmm", "addmv", "addr", "addbmm", "baddbmm", "bmm", "mm", "mv"),
    *("matmul", "chain_matmul", "einsum", "linear", "linalg_vecdot", "linalg_multi_dot", "scaled_dot_product"),
    *("lstm", "gru", "rnn_"),
)
_IN_WIDEST = ("addc", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler", "index_put", "tensordot", "scatter")


class _State(threading.local):
    capability = 0
    copies: dict[Tensor, Tensor] | None = None  # of the parameters, in 16 bits


_state = _State()


@contextlib.contextmanager
def as_on_cuda(capability: int) -> Iterator[None]:
    _register()
    _state.capability = capability
    with torch._C._IncludeDispatchKeyGuard(_KEY), torch._C._SetExcludeDispatchKeyGuard(_KEY, False), CudaAsCpu():
        yield


@contextlib.contextmanager
def autocast(dtype: torch.dtype | None) -> Iterator[None]:
    """A parameter is cast once, and its copy is kept at least to the end of the block."""
    _state.copies = {}
    try:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            yield
    finally:
        _state.copies = None


class CudaAsCpu(TorchFunctionMode):
    """Code that names a GPU gets the CPU."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            return "cpu" if isinstance(value, str | torch.device) and "cuda" in str(value) else value

        if function is Tensor.cuda:
            return args[0]
        if function in (Tensor.to, torch._C._nn._parse_to):
            args = tuple(map(moved, args))
        return function(*args, **{name: moved(value) for name, value in (kwargs or {}).items()})


class WithoutWeights(TorchFunctionMode):
    """Layers make their weights with `torch.empty`, which here takes no memory. Masks keep their values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.to and args[0].is_meta:
            return args[0].to(dtype=torch._C._nn._parse_to(*args[1:], **kwargs or {})[1])
        return function(*args, **(kwargs or {}) | ({"device": "meta"} if function is torch.empty else {}))


@functools.cache
def _register() -> tuple[torch.library.Library, ...]:
    others, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastIPU")
    on_cpu, on_cuda = (
        {name[6:] for name in torch._C._dispatch_get_registrations_for_dispatch_key(key) if name.startswith("aten::")}
        for key in ("AutocastCPU", "AutocastCUDA")
    )
    recurrent = {f"{name}.input": functools.partial(_recurrent, name) for name in cudnn.RECURRENT}
    own: dict[str, Callable[..., Any]] = {"dropout": _dropout, "scaled_dot_product_attention": _attention, **recurrent}
    for name in on_cpu | on_cuda | set(own):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        kernel = functools.partial(_kernel, op, name in on_cuda or name in recurrent, own.get(name))
        library.impl(name, kernel, "AutocastIPU", with_keyset=True)
    return others, library


def _kernel(op: Any, is_cast: bool, own: Callable[..., Any] | None, keys: Any, *args: Any, **kwargs: Any) -> Any:
    run = own or functools.partial(op.redispatch, keys.remove(_KEY).remove(_CPU_AUTOCAST))
    if not is_cast or not torch.is_autocast_enabled("cpu"):
        return run(*args, **kwargs)
    name, names = op.overloadpacket.__name__, [argument.name for argument in op._schema.arguments]
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_CPU_AUTOCAST)):
        if "dtype" in names:  # such as a sum or a softmax, which reads 16 bits and writes 32
            if (dict(zip(names, args, strict=False)) | kwargs).get("dtype") or not _is_eligible(args[0]):
                return run(*args, **kwargs)
            if name.endswith("softmax") and args[0].dtype == torch.float16:
                return getattr(aten, f"_{name}")(args[0], args[1], True)
            return run(*args, **kwargs | {"dtype": torch.float32})
        is_narrow = name.startswith(_IN_16_BITS) or (
            name.startswith(_IN_WIDEST) and all(a.dtype != torch.float32 for a in tree_leaves(args) if _is_eligible(a))
        )
        narrow = torch.float16 if name in cudnn.RECURRENT else torch.get_autocast_dtype("cpu")  # even under bf16
        cast = functools.partial(_cast, narrow if is_narrow else torch.float32)
        return run(*tree_map_only(Tensor, cast, args[::-1])[::-1], **kwargs)  # from the last, as its C++ does


def _is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if not _is_eligible(tensor) or tensor.dtype == dtype:
        return tensor
    if _state.copies is None or not (tensor.is_leaf and tensor.requires_grad and tensor.dtype == torch.float32):
        return tensor.to(dtype)
    if tensor not in _state.copies:
        _state.copies[tensor] = tensor.to(dtype)
    return _state.copies[tensor]


def _dropout(a: Tensor, rate: float, is_training: bool) -> Tensor:
    """The GPU keeps a mask of bytes, where the CPU keeps floats."""
    return torch.native_dropout(a, rate, True)[0] if is_training and rate else a


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, rate: float = 0.0, is_causal: bool = False, **options: Any
) -> Tensor:
    """FlashAttention, or else the memory-efficient kernel, or else the plain formula with its whole matrix of scores.

    Where PyTorch prefers cuDNN's kernel, that keeps the same tensors as the first two.
    """
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill_(mask.logical_not(), -torch.inf)
    width, is_modern = q.shape[-1], _state.capability >= 80
    is_dense = all(a.dim() == 4 and a.stride(-1) == 1 and a.shape[0] == q.shape[0] for a in (q, k, v))
    if is_dense and is_modern and q.itemsize == 2 and mask is None and width == v.shape[-1] <= 256:
        if padding := -width % 8:
            q, k, v = (functional.pad(a, (0, padding)) for a in (q, k, v))
        out = aten._scaled_dot_product_flash_attention(q, k, v, rate, is_causal)[0]
        return out[..., :width] if padding else out
    multiple = 16 // q.itemsize if is_modern or (q.itemsize == 2 and _state.capability >= 70) else 1
    has_type = q.dtype in (torch.float32, torch.float16) or (q.dtype == torch.bfloat16 and is_modern)
    if is_dense and has_type and q.shape[1] == k.shape[1] and not (width % multiple or v.shape[-1] % multiple):
        if mask is not None:
            keys = k.shape[2]
            mask = functional.pad(mask, (0, 8 * ceil_div(keys, 8) - keys))[..., :keys] if keys % 8 else mask
            mask = mask.expand(*q.shape[:3], keys)
        return aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, rate, is_causal)[0]
    return aten._scaled_dot_product_attention_math(q, k, v, mask, rate, is_causal, **options)[0]


def _recurrent(name: str, x: Tensor, hidden: Any, weights: list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    _, layers, rate, _, is_bidirectional, is_batch_first = options
    states, x = hidden if name == "lstm" else [hidden], x.transpose(0, 1) if is_batch_first else x
    (steps, batch, inputs), directions = x.shape, 1 + is_bidirectional
    sizes = cudnn.Recurrent(name, batch, steps, inputs, states[-1].shape[-1], layers, directions, rate > 0, x.itemsize)
    out, *last = _CudnnRnn.apply(sizes, len(states), x, *states, *weights)
    return out.transpose(0, 1) if is_batch_first else out, *last


class _CudnnRnn(torch.autograd.Function):
    """Allocates as cuDNN's calls for all the layers do, and in their order."""

    @staticmethod
    def forward(context: Any, sizes: cudnn.Recurrent, states: int, x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        held = [x.contiguous()]
        out = x.new_empty(*x.shape[:2], sizes.directions * others[0].shape[-1])
        last = [torch.empty_like(state) for state in others[:states]]
        held.append(x.new_empty(sizes.workspace_bytes, dtype=torch.uint8))
        context.save_for_backward(x.new_empty(sizes.reserve_bytes, dtype=torch.uint8), out, x, *others)
        context.sizes = sizes
        return out, *last

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _, _, x, *others = context.saved_tensors

        def call(operands: list[Tensor], results: list[Tensor]) -> list[Tensor]:
            held = [operand.contiguous() for operand in operands]
            made = [result.new_empty(result.shape) for result in results]
            held.append(x.new_empty(context.sizes.workspace_bytes, dtype=torch.uint8))
            return made

        return None, None, *call([x, grads[0]], [x]), *call([x], others)
