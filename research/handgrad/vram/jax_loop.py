"""The memory of a user's JAX step: XLA's own figure if its CUDA plug-in is there, and otherwise an upper bound."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from handgrad.errors import HandgradError
from handgrad.vram import jax_kernels, xla_absent
from handgrad.vram.context import jax_context
from handgrad.vram.footprint import H100, Footprint
from handgrad.vram.jax_arguments import arrays_of, find_batch, jitted, traced
from handgrad.vram.jaxpr_bound import largest_operation, nbytes, primitives_of, upper_bound
from handgrad.vram.loop import BY_XLA, UPPER_BOUND, Loop, Model, untraceable
from handgrad.vram.run import pool_bytes

_FEWEST, _MORE = 2, 64  # the other batches that are compiled: these rows, and this many times the job's


class _Compiled(NamedTuple):
    temporaries: int  # the bytes beyond the arguments
    workspace: int  # an allowance for cuDNN's, which only a real GPU would tell
    primitives: set[str]


class XlaModel(Model):
    def __init__(self, name: str, batch: int) -> None:
        self.name, self.batch = name, batch
        self.method, self.why_bound = (BY_XLA, None) if xla_absent.has_plugin() else (UPPER_BOUND, xla_absent.NO_PLUGIN)
        self._during_step = functools.cache(self._compile)
        self._compiled_with = ""  # the job's optimizer; for another, only the state is counted anew

    @abstractmethod
    def step(self, loop: Loop) -> tuple[Any, Sequence[Any]]:
        """A jitted function and its arguments, of which some may have only a shape and a type."""

    @abstractmethod
    def held(self, loop: Loop) -> Footprint:
        """What lies on the GPU between the steps."""

    @abstractmethod
    def train(self, loop: Loop, steps: int) -> None:
        """Takes real steps on zeros, as the user would take them. It changes or uses up the model."""

    def footprint(self, loop: Loop) -> Footprint:
        """A step's temporaries are the greatest of some lines in the batch. So the chord between two batches lies
        above them, and beyond the last batch they grow at most in proportion."""
        other = self.batch * _MORE if loop.rows > self.batch else min(self.batch, _FEWEST)
        batches = sorted({self.batch, other}) if loop.rows != self.batch else [self.batch]
        lacks_flash = loop.limits.capability < 80 and loop.precision.operand != "fp32"
        self._compiled_with = self._compiled_with or loop.optimizer
        plain = Loop(self.batch, self._compiled_with, loop.precision, loop.limits if lacks_flash else H100)
        points = [self._during_step(replace(plain, batch=rows)) for rows in batches]
        temporaries, workspace = (
            round(np.interp(loop.rows, batches, sizes) * max(1, loop.rows / batches[-1]))
            for sizes in ([each.temporaries for each in points], [each.workspace for each in points])
        )
        peak = self.held(loop) + Footprint(activations=temporaries, reserve=workspace)
        reserve = pool_bytes(peak, is_in_doubt=True) - peak.tensor_bytes
        return replace(peak, reserve=reserve, context=jax_context(loop.limits, points[0].primitives))

    def _compile(self, loop: Loop) -> _Compiled:
        function, arguments = self.step(loop)
        try:
            found = traced(function, arguments, has_flash_attention=loop.limits.capability >= 80)
        except Exception as error:
            shapes = [leaf.shape for leaf in jax.tree.leaves(arguments) if np.shape(leaf)[:1] == (loop.batch,)]
            raise untraceable(self.name, error, None, shapes[-2:]) from None
        program = found.jaxpr
        donated = tuple(place for place, each in enumerate(jax.tree.leaves(found.args_info)) if each.donated)
        constants = sum(map(nbytes, program.consts))
        workspace, primitives = largest_operation(program.jaxpr, "conv_general_dilated"), primitives_of(program.jaxpr)
        if self.method == BY_XLA:
            try:
                allowed = [jax.export.DisabledSafetyCheck.custom_call(jax_kernels.OPAQUE_CALL)]
                export = jax.export.export(jax.jit(jaxpr_as_fun(program)), platforms=["cuda"], disabled_checks=allowed)
                exported = export(*program.in_avals)
                figure = xla_absent.without_gpu(xla_absent.bytes_of_exported, exported.serialize(), donated)
                return _Compiled(figure + constants, workspace, primitives)
            except (HandgradError, ValueError, NotImplementedError, ImportError) as error:
                if (loop.batch, self._during_step.cache_info().currsize) == (self.batch, 0):
                    cause = str(error).strip().partition("\n")[0][:200]
                    self.method, self.why_bound = UPPER_BOUND, f"XLA could not compile it without a GPU ({cause})"
        bound = upper_bound(program.jaxpr, donated) + constants + loop.limits.cublas_workspace
        return _Compiled(bound, workspace, primitives)


class JaxStep(XlaModel):
    backend, way, has_own_step = "jax", "a JAX step", True

    def __init__(self, name: str, function: Callable[..., Any], arguments: Sequence[Any], batch: int | None) -> None:
        self._function, self._arguments = jitted(function, arguments)
        try:
            program = traced(self._function, self._arguments).jaxpr
        except Exception as error:
            raise untraceable(name, error, None, [a.shape for a in arrays_of(arguments)[-2:]]) from None
        if not (found := find_batch(self._function, self._arguments, program)):
            raise HandgradError(f"no argument of {name} is a batch, with one row of each array for each sample")
        super().__init__(name, batch or found.rows)
        self._batch = found
        others = (getattr(each, "params", each) for place, each in enumerate(arguments) if place not in found.places)
        sizes = (sum(a.size for a in arrays_of(each) if jnp.issubdtype(a.dtype, jnp.inexact)) for each in others)
        self.parameters = next(filter(None, sizes), 0)

    def step(self, loop: Loop) -> tuple[Any, Sequence[Any]]:
        return self._function, self._batch.resized(self._arguments, loop.rows)

    def train(self, loop: Loop, steps: int) -> None:
        """The arguments that are only shapes become zeros, and so do those that a step has used up."""

        def real(a: Any) -> Any:
            is_absent = isinstance(a, jax.ShapeDtypeStruct) or (isinstance(a, jax.Array) and a.is_deleted())
            return jnp.zeros(a.shape, a.dtype) if is_absent else a

        step, arguments = self.step(loop)
        for _ in range(steps):
            arguments = jax.tree.map(real, arguments)
            jax.block_until_ready(step(*arguments))

    def held(self, loop: Loop) -> Footprint:
        sizes = [sum(map(nbytes, arrays_of(argument))) for argument in self.step(loop)[1]]
        batch = sum(sizes[place] for place in self._batch.places)
        return Footprint(weights=sum(sizes) - batch, batch=batch)
