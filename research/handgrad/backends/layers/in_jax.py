"""`layer_fn`: a layer as a JAX function, whose VJP is our backward pass.

A pass is one primitive, whose arrays keep their leading axes. So `vmap` only adds an axis of rows, and each device
works on its own rows. Its JVP runs the forward pass that saves, and leaves a second, linear primitive, whose transpose
is the backward pass. `jax.custom_vjp` could not do this: under `vmap`, it takes a gradient for each example apart.
"""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import NamedSharding, PartitionSpec

from handgrad.backends import arrays, open_backend
from handgrad.backends.arguments import check_parameters
from handgrad.backends.base import Backend
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.inside_jax import plan_call
from handgrad.backends.jax import JaxBackend, JaxOps, gpu_device
from handgrad.backends.layers import passes
from handgrad.backends.layers.kernels import kernels, on_arrays
from handgrad.backends.layers.passes import Pass
from handgrad.backends.triton import TritonBackend
from handgrad.compiler.layer_programs import SCALE
from handgrad.errors import HandgradError
from handgrad.model import DTYPES, Layer
from handgrad.model.arrays import Array, Arrays


def layer_fn(
    layer: Layer,
    backend: str = "jax",
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> Callable[..., Any]:
    """Returns `apply(params, x)`, or for a layer that is a loss, `apply(params, x, labels)`.

    `x` is [..., n], and the result has its leading axes and its type. A loss is one number in float32: the mean over
    the rows whose label is not −100. The arrays may have any float type, since `precision` says how matmuls round.
    It works under `jit`, `grad`, `vjp`, `vmap`, `scan` and `remat`, and on rows that are sharded. A frozen parameter
    is a constant to JAX, so its gradient is zero. The options are those of `loss_fn`.

    `apply.init(key)` gives starting parameters for a JAX key, also under `jit` and `vmap`, as Flax needs.
    """
    passes.check_layer(layer, backend)
    apply = _Apply(layer, backend, precision, device, threads)
    _ = apply.function  # a back end that cannot run is refused here, and not at the first call
    return apply


@dataclasses.dataclass(frozen=True)
class _Apply:
    """It equals another with the same options and can be pickled, as a field of an Equinox model must."""

    layer: Layer
    backend: str
    precision: str | None
    device: str | None
    threads: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Apply, (self.layer, self.backend, self.precision, self.device, self.threads)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return on_engine(open_backend(self.backend, self.layer, self.precision, self.device, self.threads))

    def __call__(self, params: Mapping[str, Any], x: Any, labels: Any = None) -> Any:
        return self.function(params, x, labels)

    def init(self, key: Array) -> Arrays:
        return _drawn(self.layer, key)


def on_engine(engine: Backend) -> Callable[..., Any]:
    layer = engine.net
    assert isinstance(layer, Layer)
    if jax.device_count() > 1:  # JAX does not see that our lowering has a custom partitioning, which needs the devices
        importlib.import_module("jax._src.dispatch").prim_requires_devices_during_lowering.add(_pass)
    jitted = jax.jit(functools.partial(_apply, engine))
    home = gpu_device() if engine.device == "gpu" else jax.local_devices(backend="cpu")[0]

    def apply(params: Mapping[str, Any], x: Any, labels: Any = None) -> Any:
        check_parameters(layer, params)
        params = {name: jnp.asarray(a) if hasattr(a, "__jax_array__") else a for name, a in params.items()}  # nnx.Param
        for name, array in {**params, "x": x, **({} if labels is None else {"labels": labels})}.items():
            if arrays.kind_of(array) not in ("numpy", "jax"):
                raise HandgradError(f"{name} must be a NumPy or JAX array, not {type(array).__name__}")
            kind = jnp.integer if array is labels else jnp.floating
            if not jnp.issubdtype(array.dtype, kind):
                raise HandgradError(f"{name} must hold {kind.__name__} numbers, not {array.dtype}")
        passes.check_shapes(layer, params, x, labels)
        if isinstance(labels, np.ndarray):
            passes.check_labels(layer, labels)
        if engine.precision.name == "fp64" and jnp.result_type(float) != jnp.float64:
            raise HandgradError("fp64 inside JAX needs jax.config.update('jax_enable_x64', True)")
        with jax.default_device(home):
            return jitted(params, x, labels)

    return apply


def _drawn(layer: Layer, key: Array) -> Arrays:
    types = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in layer.shapes.items()}
    seed = jax.random.bits(key, dtype=jnp.uint32)
    return jax.pure_callback(lambda seed: layer.init(int(seed)), types, seed, vmap_method="sequential")


def _apply(engine: Backend, params: Arrays, x: Array, labels: Array) -> Array:
    layer = engine.net
    assert isinstance(layer, Layer)
    given = {"x": x} | {name: params[name].reshape(shape) for name, shape in layer.matrix_shapes.items()}
    given |= {name: jax.lax.stop_gradient(given[name]) for name in layer.traced.frozen}
    operand = engine.precision.operand
    types = [passes.held_type(engine, operand if a.dtype == DTYPES[operand] else None) for a in given.values()]
    inputs = {name: array.astype(DTYPES[dtype]) for (name, array), dtype in zip(given.items(), types, strict=True)}
    if layer.is_loss:
        y = inputs["y"] = labels[..., None].astype(DTYPES[engine.precision.sums])
        inputs["dout"] = passes.row_weights(jnp, y, layer.outputs)
    out = _call(passes.inference(engine, tuple(types)), inputs)["out"]
    return out.reshape(()) if layer.is_loss else out.astype(x.dtype)


# One device's rows


@functools.lru_cache(1024)
def _built(step: Pass, rows: int) -> Callable[[Arrays], Arrays]:
    engine, program = step.engine, step.sized(rows)
    shapes = {name: value.shape for name, value in program.outputs.items()}
    if isinstance(engine, JaxBackend):
        return on_arrays(program, JaxOps(engine.precision, engine.device, None))
    is_interpreted = isinstance(engine, TritonBackend) and engine.device == "cpu"
    if isinstance(engine, CompiledBackend) and not is_interpreted:
        return plan_call(engine, step.plan(rows), shapes)
    types = {name: jax.ShapeDtypeStruct(shape, DTYPES[program.output_dtypes[name]]) for name, shape in shapes.items()}

    def on_host(given: Arrays) -> Arrays:
        inputs = {name: np.array(array, order="C") for name, array in given.items()}
        outputs = {name: np.empty(kind.shape, kind.dtype) for name, kind in types.items()}
        outputs |= {name: inputs[total] for name, total in step.totals.items()}
        kernels(step, rows).run(inputs, outputs)
        return outputs

    return functools.partial(jax.pure_callback, on_host, types)


def _in_blocks(step: Pass, *operands: Array) -> list[Array]:
    """Flattens and pads the rows, and runs the kernels on each block of them."""
    inputs, program = dict(zip(step.inputs, operands, strict=True)), step.program
    leading = inputs[step.row_inputs[0]].shape[:-1]
    if not (rows := math.prod(leading)):
        return [jnp.zeros(kind.shape, kind.dtype) for kind in _output_types(*operands, step=step)]
    count, block, last = step.blocks(rows)
    padding = ((0, count * block + last - rows), (0, 0))
    by_row = {name: inputs.pop(name).reshape(rows, -1) for name in step.row_inputs}
    by_row = {name: jnp.pad(a, padding, "constant" if name == "dout" else "edge") for name, a in by_row.items()}
    if SCALE in program.inputs:
        inputs[SCALE] = passes.dout_scale(jnp, jax.lax.stop_gradient(by_row["dout"]).astype(jnp.float32))

    def run(totals: Arrays, piece: Arrays) -> tuple[Arrays, Arrays]:
        own = step.adding if totals else step
        sums = {own.totals[name]: total for name, total in totals.items()}
        outputs = _built(own, len(piece[step.row_inputs[0]]))(inputs | piece | sums)
        return outputs, {name: outputs.pop(name) for name in step.row_outputs}

    outputs, first = run({}, {name: a[: block if count else last] for name, a in by_row.items()})
    pieces = [first]
    if count > 1:
        blocks = {name: a[block : count * block].reshape(count - 1, block, -1) for name, a in by_row.items()}
        outputs, stacked = jax.lax.scan(run, outputs, blocks)
        pieces.append({name: a.reshape(-1, a.shape[-1]) for name, a in stacked.items()})
    if count and last:
        outputs, piece = run(outputs, {name: a[count * block :] for name, a in by_row.items()})
        pieces.append(piece)
    for name in step.row_outputs:
        outputs[name] = jnp.concatenate([piece[name] for piece in pieces])[:rows].reshape(*leading, -1)
    return [outputs[name] for name in step.outputs]


# Several devices


def _specs(step: Pass, rows: Sequence[Any]) -> tuple[tuple[PartitionSpec, ...], list[PartitionSpec]]:
    """Returns how the inputs and the outputs lie, if the leading axes are sharded as `rows` says."""
    split, whole = PartitionSpec(*rows, None), PartitionSpec()
    inputs = tuple(split if name in step.row_inputs else whole for name in step.inputs)
    return inputs, [split if name in step.row_outputs else whole for name in step.outputs]


def _mesh_axes(entries: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(jax.tree.leaves(list(entries)))


def _on_shards(run: Callable[..., list[Array]], step: Pass, axes: tuple[Any, ...], *operands: Array) -> list[Array]:
    pairs = zip(step.outputs, run(step, *operands), strict=True)
    return [array if name in step.row_outputs or not axes else jax.lax.psum(array, axes) for name, array in pairs]


def _leading_spec(spec: PartitionSpec, rank: int) -> tuple[Any, ...]:
    return (*spec, *[None] * rank)[: rank - 1]


def _partitioned(step: Pass, *operands: Array) -> list[Array]:
    """XLA chooses the shardings on the automatic axes of a mesh, and asks how to split the pass once it has."""
    first = step.inputs.index(step.row_inputs[0])
    if jax.device_count() == 1 or operands[first].ndim == 1:
        return _in_blocks(step, *operands)
    leading = " ".join(f"r{axis}" for axis in range(operands[first].ndim - 1))

    def factors(names: Sequence[str], by_row: Sequence[str], side: str) -> str:
        return ", ".join(f"{leading if name in by_row else f'{side}r{k}'} {side}c{k}" for k, name in enumerate(names))

    def partition(_: Any, types: Sequence[Any], __: Any) -> tuple[Any, ...]:
        shape, mesh = types[first].shape, types[first].sharding.mesh
        entries = zip(_leading_spec(types[first].sharding.spec, len(shape)), shape, strict=False)
        rows = [e if size % math.prod(mesh.shape[a] for a in _mesh_axes([e])) == 0 else None for e, size in entries]
        inputs, outputs = jax.tree.map(functools.partial(NamedSharding, mesh), _specs(step, rows))
        return mesh, functools.partial(_on_shards, _in_blocks, step, _mesh_axes(rows)), outputs, inputs

    split = custom_partitioning(lambda *arrays: _in_blocks(step, *arrays))
    rule = f"{factors(step.inputs, step.row_inputs, 'i')} -> {factors(step.outputs, step.row_outputs, 'o')}"
    split.def_partition(partition, sharding_rule=rule)
    return split(*operands)


def _lowered(*operands: Array, step: Pass) -> list[Array]:
    """The types say how the rows lie on the explicit axes of a mesh, so each device's part is known at once."""
    sharding = (model := jax.typeof(operands[step.inputs.index(step.row_inputs[0])])).sharding
    if not (axes := _mesh_axes(rows := _leading_spec(sharding.spec, model.ndim))):
        return _partitioned(step, *operands)
    (in_specs, out_specs), mesh = _specs(step, rows), sharding.mesh
    local = functools.partial(_on_shards, _partitioned, step, axes)
    placed = (jax.reshard(array, NamedSharding(mesh, spec)) for array, spec in zip(operands, in_specs, strict=True))
    manual = set(mesh.explicit_axes)
    return jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=manual, check_vma=False)(
        *placed
    )


def _with_whole_rows(array: Array, is_by_row: bool) -> Array:
    """Gathers along the explicit axes all that is not rows. JAX then knows to split the gradient again."""
    kind = jax.typeof(array)
    rows = _leading_spec(kind.sharding.spec, kind.ndim) if is_by_row else ()
    if _mesh_axes(rows) == _mesh_axes(kind.sharding.spec):
        return array
    return jax.reshard(array, NamedSharding(kind.sharding.mesh, PartitionSpec(*rows)))


def _call(step: Pass, inputs: Mapping[str, Array]) -> Arrays:
    """Under `shard_map`, the parameters are made to vary like the rows, so that JAX sums their gradients."""
    operands = [_with_whole_rows(inputs[name], name in step.row_inputs) for name in step.inputs]
    varying = [jax.typeof(operand).mat.varying for operand in operands]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    alike = [jax.lax.pcast(a, axes, to="varying") if axes else a for a, axes in zip(operands, missing, strict=True)]
    return dict(zip(step.outputs, _pass.bind(*alike, step=step), strict=True))


# The primitives


def _output_types(*operands: Any, step: Pass) -> list[Any]:
    model, program = operands[step.inputs.index(step.row_inputs[0])], step.program
    model = model if isinstance(model, jax.core.ShapedArray) else jax.typeof(model)
    return [
        model.update(
            shape=(*model.shape[:-1], value.shape[1]) if name in step.row_outputs else value.shape,
            dtype=DTYPES[program.output_dtypes[name]],
            weak_type=False,
            sharding=model.sharding if name in step.row_outputs else model.sharding.update(spec=PartitionSpec()),
        )
        for name, value in program.outputs.items()
    ]


def _batched(operands: Sequence[Array], axes: Sequence[Any], *, step: Pass) -> tuple[list[Array], list[int]]:
    """The mapped axis is one more axis of rows, unless each example has parameters or sums of its own."""
    mapped = {
        name: jnp.moveaxis(a, axis, 0)
        for name, a, axis in zip(step.inputs, operands, axes, strict=True)
        if axis is not None
    }
    shared, size = dict(zip(step.inputs, operands, strict=True)), len(next(iter(mapped.values())))
    if step.outputs == step.row_outputs and set(mapped) <= set(step.row_inputs):
        spread = {name: jax.lax.broadcast(shared[name], (size,)) for name in step.row_inputs if name not in mapped}
        outputs = _call(step, shared | mapped | spread)
    else:
        outputs = jax.lax.map(lambda example: _call(step, shared | example), mapped)
    return [outputs[name] for name in step.outputs], [0] * len(outputs)


def _with_tangents(primals: Sequence[Array], tangents: Sequence[Any], *, step: Pass) -> tuple[Any, Any]:
    if step.outputs != ("out",):
        _require_jax(step, "second derivative")
        return _by_autodiff(functools.partial(_in_blocks, step), primals, tangents)
    inputs = dict(zip(step.inputs, primals, strict=True))
    moved = {name: t for name, t in zip(step.inputs, tangents, strict=True) if type(t) is not ad.Zero}
    moved = {name: tangent for name, tangent in moved.items() if name in step.layer.differentiable}
    forward, backward = step.for_gradients(moved)
    outputs = _call(forward, inputs)
    out = outputs["out"]
    if backward is None:
        terms = ((outputs[name].astype(out.dtype) * tangent.astype(out.dtype)).sum() for name, tangent in moved.items())
        return [out], [sum(terms, jnp.zeros_like(out))]
    saved = [(inputs | outputs)[name] for name in backward.inputs if name != "dout"]
    return [out], [_tangent.bind(*saved, *map(moved.get, backward.outputs), step=backward, out=jax.typeof(out))]


def _require_jax(step: Pass, what: str) -> None:
    if not isinstance(step.engine, JaxBackend) or step.engine.precision.name == "fp16":
        remedy = 'use backend="jax", in a precision other than fp16'
        raise HandgradError(f"{step.layer.name} has no {what} on this back end, only a backward pass; {remedy}")


def _by_autodiff(function: Callable[..., Any], primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return jax.jvp(function, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _without_dead_outputs(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """So the first run under `remat` saves nothing, and a gradient that is thrown away is not computed."""
    if not any(used):
        return [False] * len(equation.invars), None
    step = equation.params["step"]
    part = step.only([name for name, is_used in zip(step.outputs, used, strict=True) if is_used])
    taken = [name in part.inputs for name in step.inputs]
    invars = [var for var, is_taken in zip(equation.invars, taken, strict=True) if is_taken]
    outvars = [var for var, is_used in zip(equation.outvars, used, strict=True) if is_used]
    return taken, equation.replace(invars=invars, outvars=outvars, params={"step": part})


def _gradients(dout: Array, saved: Sequence[Array], step: Pass) -> Arrays:
    names = (name for name in step.inputs if name != "dout")
    return _call(step, dict(zip(names, saved, strict=True)) | {"dout": dout})


def _transposed(dout: Any, *operands: Any, step: Pass, out: Any) -> list[Any]:
    """The operands are what backward takes besides dout, and then a tangent for each of its outputs."""
    saved = operands[: len(step.inputs) - 1]
    grads = {} if type(dout) is ad.Zero else _gradients(dout, saved, step)
    pairs = zip(step.outputs, operands[len(saved) :], strict=True)
    return [None] * len(saved) + [grads.get(name) if ad.is_undefined_primal(t) else None for name, t in pairs]


def _forward_mode(*operands: Array, step: Pass, out: Any) -> Array:
    """Backward is linear in dout, and its transpose is the layer's JVP."""
    _require_jax(step, "forward mode (jax.jvp or jax.jacfwd)")
    saved = operands[: len(step.inputs) - 1]
    _, pull_back = jax.vjp(lambda dout: _gradients(dout, saved, step), ad.zeros_like_aval(out))
    return pull_back(dict(zip(step.outputs, operands[len(saved) :], strict=True)))[0]


_pass = Primitive("handgrad_pass")
_pass.multiple_results = True
_pass.def_impl(_lowered)
_pass.def_abstract_eval(_output_types)
mlir.register_lowering(_pass, mlir.lower_fun(_lowered, multiple_results=True))
ad.primitive_jvps[_pass] = _with_tangents
batching.fancy_primitive_batchers[_pass] = lambda _, operands, axes, step: (
    _batched(operands, axes, step=step)
    if any(axis is not None for axis in axes)
    else (_pass.bind(*operands, step=step), [None] * len(step.outputs))
)
partial_eval.dce_rules[_pass] = _without_dead_outputs

_tangent = Primitive("handgrad_tangent")
_tangent.def_impl(_forward_mode)
_tangent.def_abstract_eval(lambda *_, step, out: out)
mlir.register_lowering(_tangent, mlir.lower_fun(_forward_mode, multiple_results=False))
ad.primitive_transposes[_tangent] = _transposed
ad.primitive_jvps[_tangent] = lambda primals, tangents, **params: _by_autodiff(
    functools.partial(_forward_mode, **params), primals, tangents
)
batching.fancy_primitive_batchers[_tangent] = lambda _, operands, axes, **params: (
    (jax.vmap(functools.partial(_forward_mode, **params), tuple(axes))(*operands), 0)
    if any(axis is not None for axis in axes)
    else (_tangent.bind(*operands, **params), None)
)
