"""Makes JAX and Keras trace what they would on a GPU, where attention and LSTMs are calls of cuDNN.

Those calls cannot be traced or compiled without a GPU. In their place stand calls that compute nothing, and that take
and give buffers of the same sizes.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.experimental.rnn
import jax.numpy as jnp

from handgrad.vram import cudnn

OPAQUE_CALL = "AllocateBuffer"  # XLA has this target built in
_KERAS_ATTENTION = "keras.src.backend.jax.ops.nn", "keras.src.backend.jax.nn"  # in later and in earlier releases
_stand_ins = jax.make_user_context()  # with it, `jit` keeps these traces apart from those that the user will run


@contextlib.contextmanager
def as_on_gpu(has_flash_attention: bool) -> Iterator[None]:
    def can_use_flash(query: Any, *_: Any, **__: Any) -> bool:
        return has_flash_attention and query.dtype.itemsize == 2 and query.shape[-1] in range(8, 129, 8)

    replaced: list[tuple[str, str, Any]] = [
        ("jax._src.nn.functions", "cudnn_dot_product_attention", _attention),
        ("jax.experimental.rnn", "lstm", _lstm),
        ("keras.src.backend.jax.rnn", "_is_gpu_available", lambda: True),
        *((module, "_can_use_flash_attention", can_use_flash) for module in _KERAS_ATTENTION),
    ]
    with contextlib.ExitStack() as stack, _stand_ins(has_flash_attention):
        for module, name, stand_in in replaced:
            if hasattr(sys.modules.get(module), name):
                stack.enter_context(mock.patch.object(sys.modules[module], name, stand_in))
        yield


def _call(operands: Sequence[Any], results: Sequence[Any], *byte_counts: int) -> list[Any]:
    """Gives arrays like `results`, and then a vector of so many bytes for each count."""
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results]
    types += [jax.ShapeDtypeStruct((count,), jnp.uint8) for count in byte_counts]
    return list(jax.ffi.ffi_call(OPAQUE_CALL, types, vmap_method="broadcast_all")(*operands))


def _kernel(inputs: Sequence[Any], results: Sequence[Any], reserve: int, workspaces: tuple[int, int]) -> list[Any]:
    """Backward reads the inputs, the first result and the reserve. Each pass has a workspace of its own."""

    def forward(*inputs: Any) -> tuple[list[Any], list[Any]]:
        *outputs, kept, _ = _call(inputs, results, reserve, workspaces[0])
        return outputs, [*inputs, outputs[0], kept]

    def backward(saved: list[Any], grads: list[Any]) -> tuple[Any, ...]:
        return tuple(_call([*saved, *grads], saved[:-2], workspaces[1])[:-1])

    function = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
    function.defvjp(forward, backward)
    return function(*inputs)


def _attention(q: Any, k: Any, v: Any, bias: Any = None, mask: Any = None, *_: Any, **options: Any) -> Any:
    batch, queries, heads, width = q.shape
    biases = [each.astype(q.dtype) for each in (bias, mask) if each is not None]
    sums = sum(cudnn.attention_sums(batch, heads, queries, width))
    (out,) = _kernel([q, k, v, *biases], [q], 4 * batch * heads * queries, (0, sums))
    return (out, jnp.zeros((batch, heads, queries))) if options.get("return_residual") else out


def _lstm(
    x: Any,
    h_0: Any,
    c_0: Any,
    weights: Any,
    seq_lengths: Any,
    input_size: int,
    hidden_size: int,
    num_layers: int,
    dropout: float,
    bidirectional: bool,
    precision: Any = None,
) -> list[Any]:
    (batch, steps, _), directions = x.shape, 1 + bidirectional
    out = jax.ShapeDtypeStruct((batch, steps, hidden_size * directions), x.dtype)
    sizes = cudnn.Recurrent(
        "lstm", batch, steps, input_size, hidden_size, num_layers, directions, dropout > 0, 4, has_narrow_kernels=False
    )
    reserve, workspace = 4 * sizes.reserve_bytes, 4 * sizes.workspace_bytes  # JAX makes a float32 for each byte
    return _kernel([x, h_0, c_0, weights], [out, h_0, c_0], reserve, (workspace, workspace))
