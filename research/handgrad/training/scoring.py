"""Evaluation on the validation or test rows: by the plain formula, in fp32, with no dropout."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from handgrad.backends.base import Backend
from handgrad.backends.baselines.jax_autodiff import JaxFormulaOps
from handgrad.model.precision import PRECISIONS
from handgrad.training.feed import Chunk
from handgrad.training.mesh import AXIS, DeviceMesh
from handgrad.training.scaling import Scaling
from handgrad.training.schedule import BatchIndices
from handgrad.training.update import batch_of, specs_of

Score = Callable[[dict[str, Any], Scaling, Chunk, BatchIndices], Any]


def scorer(engine: Backend, mesh: DeviceMesh) -> Score:
    """The scorer gives two sums over its rows: of the loss, and of right answers or unscaled squared errors."""
    net = engine.net
    on_tensor_cores = engine.device == "gpu" and engine.precision.name != "fp32"  # or scoring would outlast training
    plain = JaxFormulaOps(PRECISIONS["tf32" if on_tensor_cores else "fp32"], engine.device, None)

    def of_row(params: Any, scaling: Scaling, x: Any, y: Any) -> Any:
        x, y = x[None], None if y is None else y[None]
        out = net.run_predict(plain, params, x)  # XLA shares this with the loss
        if net.target == "labels":
            measure = (out.argmax(1) == y).sum()
        else:
            measure = jnp.square((out - (x if y is None else y)) * scaling.y_scale[None]).mean()
        return jnp.array([net.run_loss(plain, params, x, y), measure], jnp.float32)

    def sums(params: Any, scaling: Scaling, chunk: Chunk, count: Any) -> Any:
        rows = jax.vmap(functools.partial(of_row, params, scaling))(*batch_of(net, scaling, chunk, 0))
        first = len(rows) * jax.lax.axis_index(AXIS) if mesh.size > 1 else 0
        total = jnp.where((first + jnp.arange(len(rows)) < count)[:, None], rows, 0).sum(0)
        return jax.lax.psum(total, AXIS) if mesh.size > 1 else total

    @functools.cache
    def compiled(specs: Chunk) -> Callable[..., Any]:
        return mesh.spread(sums, (PartitionSpec(), PartitionSpec(), specs, PartitionSpec()))

    return lambda params, scaling, chunk, indices: compiled(specs_of(chunk))(params, scaling, chunk, indices.count)
