"""A layer's two passes as PyTorch's custom ops.

The ops keep no state between calls: all that backward needs is among forward's results. An op's arguments can only be
tensors and plain values, so it finds its layer by a key, which is the same in every process.
"""

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from handgrad.backends import arrays, backend_named, open_backend
from handgrad.backends.base import Backend
from handgrad.backends.capabilities import require_capability
from handgrad.backends.layers import passes
from handgrad.backends.layers.kernels import kernels
from handgrad.backends.layers.passes import Pass
from handgrad.compiler.layer_programs import SCALE, by_row
from handgrad.errors import BackendUnavailableError, HandgradError
from handgrad.model import DTYPES, Layer, Value
from handgrad.system.hardware.gpu import require_gpu

_TYPES = {name: arrays.torch_dtype(name) for name in ("fp64", "fp32", "fp16", "bf16")}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_PLAIN = (Tensor, torch.nn.Parameter)
_NAMED = {str(dtype): dtype for dtype in _TYPES.values()}


class Options(NamedTuple):
    layer: Layer
    backend: str | None
    precision: str | None
    threads: int | None

    @property
    def key(self) -> str:
        layer = self.layer
        assert layer.source is not None
        digest = layer.digest or zlib.crc32(layer.source.text.encode())  # torch.compile's cache outlasts an upgrade
        return f"{layer.name} {layer.sizes} {digest} {self.backend} {self.precision} {self.threads}"


_options: dict[str, Options] = {}


def register(key: str, options: Options) -> None:
    _options.setdefault(key, options)


def layer_output(tensors: Sequence[Tensor], labels: Tensor | None, key: str, dtype: torch.dtype, wanted: str) -> Tensor:
    call = _with_autograd if _are_plain(*tensors, labels) else torch.ops.handgrad.layer_forward.default
    return call(tensors, labels, key, dtype, wanted)[0]


# Choosing the passes


@functools.cache
def _engine(key: str, device: str, dtype: torch.dtype) -> Backend:
    layer, backend, precision, threads = _options[key]
    if backend is None:
        backend = _default_backend(device, precision or _NAMES.get(dtype))
    if precision is None and _NAMES.get(dtype) in backend_named(backend).precisions:
        precision = _NAMES[dtype]
    return open_backend(backend, layer, precision, device, threads)


def _default_backend(device: str, precision: str | None) -> str:
    """A GPU that is too old for Triton may still have tensor cores."""
    if device == "cpu":
        return "numpy" if precision == "fp64" else "cpp"
    try:
        require_capability("triton", "fp16", require_gpu())
    except BackendUnavailableError:
        if precision == "fp16":
            return "wmma"
    return "triton"


@functools.cache
def _passes(
    key: str, device: torch.device, dtype: torch.dtype, dtypes: tuple[torch.dtype, ...], wanted: str
) -> tuple[Pass, Pass | None]:
    """`dtypes` and `wanted` are for x and then the parameters. The latter has a 1 for each that needs a gradient."""
    if key not in _options:  # as in an exported program that another process loads
        raise HandgradError(f"call handgrad.torch_module for this layer first, with the same options: {key}")
    layer = _options[key].layer
    names = ("x", *layer.shapes)
    asked = [name for name, bit in zip(names, wanted, strict=True) if bit == "1"]
    for name, given in zip(names, dtypes, strict=True):
        if given not in _NAMES:
            raise HandgradError(f"{name} must hold floating-point numbers of 16 bits or more, not {given}")
        if name in asked and name in layer.traced.frozen:
            raise HandgradError(
                f"{name} is frozen in {layer.name}, and has no gradient; set its requires_grad to False"
            )
    if device.type not in ("cpu", "cuda", "meta"):
        raise HandgradError(f"{layer.name} runs on the CPU and on NVIDIA GPUs, and not on {device}")
    engine = _engine(key, "gpu" if device.type == "cuda" else "cpu", dtype)
    inference = passes.inference(engine, tuple(passes.held_type(engine, _NAMES.get(given)) for given in dtypes))
    return inference.for_gradients(asked)


def _forward_passes(tensors: Sequence[Tensor], key: str, dtype: torch.dtype, wanted: str) -> Any:
    return _passes(key, tensors[0].device, dtype, tuple([tensor.dtype for tensor in tensors]), wanted)


# Running one


class _Result(NamedTuple):
    name: str
    dtype: torch.dtype
    is_by_row: bool
    shape: tuple[int, ...]  # after the leading axes, if it has those


@functools.cache
def _results(step: Pass) -> list[_Result]:
    shapes = {**step.layer.shapes, "out": ()}
    return [
        _Result(
            name, _TYPES[step.program.output_dtypes[name]], is_by_row, value.shape[1:] if is_by_row else shapes[name]
        )
        for name, value in step.program.outputs.items()
        for is_by_row in [name in step.row_outputs]
    ]


def _allocated(
    step: Pass, model: Tensor, leading: Sequence[int], reused: Mapping[str, Tensor] = {}
) -> dict[str, Tensor]:
    made = {}
    for name, dtype, is_by_row, shape in _results(step):
        shape = (*leading, *shape) if is_by_row else shape
        made[name] = reused[name].view(shape) if name in reused else model.new_empty(shape, dtype=dtype)
    return made


def _misplaced(name: str, tensor: Tensor, rows: Tensor) -> HandgradError:
    return HandgradError(f"{name.strip()} is on {tensor.device}, and the rows are on {rows.device}")


def _run(step: Pass, given: Mapping[str, Tensor], donates: bool = False) -> list[Tensor]:
    """A step of a small layer takes no longer than this function does, so the usual call makes no views."""
    model, inputs, dtypes = given[step.row_inputs[0]], {}, step.program.dtypes
    leading, device = model.shape[:-1], model.get_device()
    for name in step.inputs:
        tensor, dtype = given[name], _TYPES[dtypes[name]]
        if tensor.get_device() != device:
            raise _misplaced(name, tensor, model)
        if tensor.dtype is not dtype or not tensor.is_contiguous() or tensor.data_ptr() % 16:
            tensor = arrays.aligned_tensor(tensor.to(dtype).contiguous())
        inputs[name] = tensor
    if not (rows := math.prod(leading)):
        return [tensor.zero_() for tensor in _allocated(step, model, leading).values()]
    if SCALE in step.program.inputs:
        inputs[SCALE] = passes.dout_scale(torch, inputs["dout"].float())
    count, block, last = step.blocks(rows)
    if count * block + last == rows and count + bool(last) == 1:
        run, overwritten = kernels(step, rows, donates)
        outputs = _allocated(step, model, leading, {name: inputs[home] for name, home in overwritten.items()})
        run(*(inputs, outputs) if model.is_cuda else _matrices(step, inputs, outputs))
        return list(outputs.values())
    outputs = _allocated(step, model, [count * block + last])
    _in_blocks(step, inputs, outputs, rows)
    for name in step.row_outputs:  # a slice or a reshape would be a view, which autograd lets nobody change in place
        outputs[name].resize_(*leading, outputs[name].shape[1])
    return list(outputs.values())


def _matrices(step: Pass, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], padded: int = 0) -> Any:
    """Flattens the rows of both, and pads them. On the CPU, the kernels take NumPy's arrays."""

    def matrix(name: str, tensor: Tensor, value: Value) -> Any:
        tensor = tensor.view(-1, value.shape[1])
        if by_row(value) and len(tensor) < padded:
            padding = tensor.new_zeros(()) if name == "dout" else tensor[-1]
            tensor = torch.cat([tensor, padding.expand(padded - len(tensor), value.shape[1])])
        if tensor.is_cuda:
            return tensor
        flat = tensor.detach().as_strided([tensor.numel()], [1])  # an axis of one element may have had any stride
        return flat.view(torch.uint8).numpy().view(DTYPES[_NAMES[tensor.dtype]]).reshape(tensor.shape)

    taken = {name: matrix(name, tensor, step.program.inputs[name]) for name, tensor in inputs.items()}
    return taken, {name: matrix(name, tensor, step.program.outputs[name]) for name, tensor in outputs.items()}


def _in_blocks(step: Pass, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], rows: int) -> None:
    count, block, last = step.blocks(rows)
    taken, made = _matrices(step, inputs, outputs, padded := count * block + last)
    for start in range(0, padded, block or padded):
        part, own = slice(start, stop := min(start + (block or padded), padded)), step.adding if start else step
        totals = {total: made[name] for name, total in own.totals.items()}
        kernels(own, stop - start).run(
            taken | totals | {name: taken[name][part] for name in step.row_inputs},
            made | {name: made[name][part] for name in step.row_outputs},
        )


# The ops. Forward gives "out", and then what it saves, or for a loss its gradients.

_library = torch.library.Library("handgrad", "DEF")
_library.define("layer_forward(Tensor[] tensors, Tensor? labels, str key, ScalarType dtype, str wanted) -> Tensor[]")
_library.define("layer_backward(Tensor[] tensors, str key, ScalarType dtype, str dtypes, str wanted) -> Tensor[]")


def _forward(
    tensors: Sequence[Tensor], labels: Tensor | None, key: str, dtype: torch.dtype, wanted: str
) -> list[Tensor]:
    step, _ = _forward_passes(tensors, key, dtype, wanted)
    layer = step.layer
    given = dict(zip(("x", *layer.shapes), tensors, strict=True))
    if labels is not None:
        if labels.is_floating_point() or labels.dtype == torch.bool:
            raise HandgradError(f"labels must hold integers, not {labels.dtype}")
        if labels.is_cpu:
            passes.check_labels(layer, labels.numpy())
        y = given["y"] = labels.to(_TYPES[step.engine.precision.sums])
        given["dout"] = passes.row_weights(torch, y, layer.outputs)
    return _with_type_of_x(step, _run(step, given), tensors[0])


def _with_type_of_x(step: Pass, results: list[Tensor], x: Tensor) -> list[Tensor]:
    return results if results[0].dtype is x.dtype or step.layer.is_loss else [results[0].to(x.dtype), *results[1:]]


def _backward_pass(tensors: Sequence[Tensor], key: str, dtype: torch.dtype, dtypes: str, wanted: str) -> Any:
    return _passes(key, tensors[0].device, dtype, tuple(map(_NAMED.__getitem__, dtypes.split())), wanted)[1]


def _backward(tensors: Sequence[Tensor], *options: Any) -> list[Tensor]:
    step = _backward_pass(tensors, *options)
    return _run(step, dict(zip(step.inputs, tensors, strict=True)))


@torch.library.register_fake("handgrad::layer_forward", lib=_library)
def _fake_forward(tensors: Sequence[Tensor], labels: Tensor | None, *options: Any) -> list[Tensor]:
    step, x = _forward_passes(tensors, *options)[0], tensors[0]
    for name, tensor in zip((*step.layer.shapes, "labels"), (*tensors[1:], labels), strict=True):
        if tensor is not None and tensor.device != x.device:  # one that was left on meta sends real rows here too
            raise _misplaced(name, tensor, x)
    return _with_type_of_x(step, list(_allocated(step, x, x.shape[:-1]).values()), x)


@torch.library.register_fake("handgrad::layer_backward", lib=_library)
def _fake_backward(tensors: Sequence[Tensor], *options: Any) -> list[Tensor]:
    dout = tensors[(step := _backward_pass(tensors, *options)).inputs.index("dout")]
    return list(_allocated(step, dout, dout.shape[:-1]).values())


def _are_plain(*tensors: Tensor | None) -> bool:
    """Whether nothing traces or watches the ops. Their functions are then called directly, which saves host time."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled():
        return False
    return all(
        t is None or (type(t) in _PLAIN and not (t.is_meta or t.is_neg() or t._is_zerotensor())) for t in tensors
    )


def _below_autograd(tensors: Sequence[Tensor], labels: Tensor | None, *options: Any) -> list[Tensor]:
    if _are_plain(*tensors, labels):
        return _forward(tensors, labels, *options)
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.handgrad.layer_forward.default(tensors, labels, *options)


class _Differentiable(torch.autograd.Function):
    """`torch.library.register_autograd` would do the same, but spends hundreds of microseconds on lists of tensors."""

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], labels: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = _below_autograd(tensors, labels, *options)
        forward, backward = ctx.passes = _forward_passes(tensors, *options)
        key, dtype, wanted = options
        ctx.options = key, dtype, " ".join([str(tensor.dtype) for tensor in tensors]), wanted
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)
        held = dict(zip(("x", *forward.layer.shapes, *forward.outputs), (*tensors, *results), strict=True))
        ctx.save_for_backward(*[held[name] for name in backward.inputs if name != "dout"] if backward else results[1:])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        (forward, backward), saved = ctx.passes, list(ctx.saved_tensors)
        if torch.is_grad_enabled():
            remedy = 'leave out create_graph=True, or use handgrad.layer_fn with backend="jax"'
            raise HandgradError(f"{forward.layer.name} has no second derivative in PyTorch; {remedy}")
        if ("0", True) in zip(ctx.options[3], ctx.needs_input_grad[2:], strict=True):  # as after torch.export
            remedy = "trace it again on inputs that require their gradients"
            raise HandgradError(f"{forward.layer.name} was traced without a gradient that is now needed; {remedy}")
        if type(dout) is Tensor and not torch._C._has_storage(dout):
            raise HandgradError(
                f"{forward.layer.name} takes no batch of gradients; leave out vectorize or is_grads_batched"
            )
        grads: dict[str, Tensor] = {}
        if dout is not None and backward:
            saved.insert(backward.inputs.index("dout"), dout)
            if _are_plain(*saved):  # the op never overwrites what was saved
                is_last_use = not torch._C._autograd._get_current_graph_task_keep_graph()
                results = _run(backward, dict(zip(backward.inputs, saved, strict=True)), donates=is_last_use)
            else:
                results = torch.ops.handgrad.layer_backward.default(saved, *ctx.options)
            grads = dict(zip(backward.outputs, results, strict=True))
        elif dout is not None:
            dtypes = dict(zip(("x", *forward.layer.shapes), ctx.options[2].split(), strict=True))
            for name, grad in zip(forward.outputs[1:], saved, strict=True):
                grads[name] = _scaled(forward, name, grad, dout, _NAMED[dtypes[name]])
        return None, None, *map(grads.get, ("x", *forward.layer.shapes))


def _scaled(step: Pass, name: str, grad: Tensor, dout: Tensor, dtype: torch.dtype) -> Tensor:
    """On a GPU, PyTorch's kernel for a matrix times a tensor's one number takes twice as long as ours."""
    scaled = torch.empty_like(grad, dtype=dtype)  # so that no second copy is made in fp32
    shape = step.layer.matrix_shapes.get(name)  # x has none, since its rows vary
    is_dense = grad.is_cuda and grad.dtype is dout.dtype is torch.float32 and grad.is_contiguous()
    if not (shape and is_dense and dtype.itemsize <= 4 and _are_plain(grad, dout)):
        return torch.mul(grad, dout, out=scaled)
    inputs = {"grad": arrays.aligned_tensor(grad), "dout": arrays.aligned_tensor(dout)}
    kernels(passes.scaling(step.engine, shape, _NAMES[dtype]), 1).run(inputs, {"scaled": scaled})
    return scaled


def _with_autograd(tensors: Sequence[Tensor], labels: Tensor | None, *options: Any) -> list[Tensor]:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return list(_Differentiable.apply(options, labels, *tensors))
    return _below_autograd(tensors, labels, *options)


_library.impl("layer_forward", _with_autograd, "Autograd")
_library.impl("layer_forward", _forward, "CompositeExplicitAutograd")
_library.impl("layer_backward", _backward, "CompositeExplicitAutograd")
_library.impl("layer_backward", torch.library.fallthrough_kernel, "Autograd")  # it runs only with autograd off
