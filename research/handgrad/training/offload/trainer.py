"""A step, and a score, as lists of tasks."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from handgrad.backends.inside_jax import multiplier
from handgrad.compiler.offload.passes import Pass, Passes, is_matrix, scoring_passes, step_passes
from handgrad.compiler.offload.windows import SUMMED, Axis
from handgrad.model import DTYPES, Value
from handgrad.training.feed import Chunk
from handgrad.training.mesh import SAME_BITS
from handgrad.training.offload.prefetcher import Blocks, Key, Prefetcher, Task
from handgrad.training.offload.state import BLOCK, BlockStore, needed_kinds, parted, rejoined
from handgrad.training.offload.tasks import pass_program
from handgrad.training.scaling import Scaling
from handgrad.training.schedule import BatchIndices
from handgrad.training.start import Start
from handgrad.training.update import (
    State,
    batch_of,
    confusion_cells,
    dropout_keys,
    rate_arguments,
    update_of,
)
from handgrad.vram.plan import BLOCKS_A_CALL, GRADIENTS, OPTIMIZER, operand_kind


class BlockTrainer:
    """Its state is a dict of blocks. Between two steps, its accumulated gradients are zero or absent."""

    def __init__(self, start: Start) -> None:
        engine, settings, plan, mesh = start.engine, start.description, start.description.plan, start.mesh
        assert plan.block_columns
        self._engine, self._net, self._plan, self._columns = engine, engine.net, plan, plan.block_columns
        self._seed, self._scaling, self._put = settings.seed, start.scaling, mesh.put
        self._rule = update_of(settings, start.schedule.steps_per_epoch, may_skip=True)
        self._operand, self._operand_kind = DTYPES[engine.precision.operand], operand_kind(engine.precision)
        matrices = {name for name, shape in self._net.matrix_shapes.items() if is_matrix(shape)}
        self._prefetcher = Prefetcher(mesh, lambda key: key.kind in plan.on_host and key.name in matrices)
        self.store = BlockStore(self._net, engine.precision, self._columns, self._prefetcher)
        self._filled, self._multiply = mesh.full, multiplier(engine)
        self._loss = self._zero = mesh.zeros(())  # of the step so far
        self._integers = functools.cache(lambda number: mesh.put(np.int32(number)))
        self._floats = functools.cache(lambda number: mesh.put(np.float32(number)))
        self._piece_rows = plan.micro_batch or settings.batch or 1  # of a whole micro-batch, which weighs 1
        self._program = functools.cache(self._compiled)
        self._batch = jax.jit(self._prepared, compiler_options=SAME_BITS)
        self._update = jax.jit(self._updated, donate_argnums=0, compiler_options=SAME_BITS)
        self._scores = jax.jit(self._summed, compiler_options=SAME_BITS)

    def advance(self, state: Blocks, chunk: Chunk, indices: BatchIndices) -> tuple[Blocks, Any]:
        self._run_passes(state, chunk, indices)
        if not indices.ends_step:
            return state, [self._loss]
        pieces = self._floats(indices.batch / self._piece_rows)
        self._prefetcher.run(state, self._update_tasks(state, pieces, self._put(rate_arguments(indices))))
        loss, self._loss = self._loss, self._zero
        return state, [loss / pieces]

    def score(self, state: Blocks, chunk: Chunk, indices: BatchIndices) -> Any:
        """As `update.score_program`, but in the run's precision, since the fp32 weights may not be on the GPU."""
        values = self._run_passes(state, chunk, indices)
        y = values.get("y", values.get("x"))
        return self._scores(values["losses"], values["out"], y, self._scaling, indices.count)

    def _run_passes(self, state: Blocks, chunk: Chunk, indices: BatchIndices) -> dict[Any, Any]:
        """Returns the batch's arrays and the results by name. After that, the chunk's buffers may be reused."""
        place = np.uint32(indices.first_step % 2**32), np.uint32(indices.first_row)
        inputs, keys = self._batch(self._scaling, chunk, *place)
        values = dict(inputs)
        self._prefetcher.run(state, self._tasks(indices, values, keys if indices.trains else None))
        jax.block_until_ready(inputs)
        return values

    # The small programs

    def _prepared(self, scaling: Scaling, chunk: Chunk, step: Any, first_row: Any) -> tuple[Any, ...]:
        x, y = batch_of(self._net, scaling, chunk, 0)
        targets = {} if y is None else {"y": y.reshape(len(x), -1).astype(jnp.float32)}
        keys = dropout_keys(self._net, self._seed, step, first_row)
        return {"x": x.astype(self._operand), **targets}, keys

    def _updated(self, held: dict[str, Any], loss: Any, pieces: Any, rate: Any) -> tuple[dict[str, Any], Any]:
        precision, total = self._engine.precision, held[GRADIENTS]
        state = State({BLOCK: rejoined(*(held[kind] for kind in needed_kinds(precision)))}, held[OPTIMIZER])
        state, loss = self._rule(state, loss, {BLOCK: total / pieces}, *rate)
        rest = {OPTIMIZER: state.optimizer, GRADIENTS: jnp.zeros_like(total)}
        return parted(state.params[BLOCK], precision) | rest, loss

    def _summed(self, losses: Any, out: Any, y: Any, scaling: Scaling, count: Any) -> Any:
        labels = y[:, 0].astype(jnp.int32)
        measure = out.argmax(1) == labels if self._net.target == "labels" else scaling.squared_errors(out - y)
        rows = jnp.stack([losses[:, 0], measure.astype(jnp.float32)], 1)
        return jnp.where((jnp.arange(len(rows)) < count)[:, None], rows, 0).sum(0), confusion_cells(
            self._net, out, labels
        )

    # The tasks

    def _compiled(self, rows: int, trains: bool) -> tuple[Passes, list[Callable[..., Any]]]:
        if trains:
            program = step_passes(self._net, rows, self._engine.precision, self._columns, self._plan.recomputes)
        else:
            program = scoring_passes(self._net, rows, self._columns)
        weight = rows / self._piece_rows
        return program, [pass_program(self._engine, self._multiply, program, own, weight) for own in program.passes]

    def _tasks(self, indices: BatchIndices, values: dict[Any, Any], keys: Any) -> Iterator[Task]:
        """`values` has the batch by name. It gains the results by name, and for a while the stored values."""
        program, calls = self._program(indices.shape[1], indices.trains)

        def state_keys(value: Value, axis: Axis, index: int) -> list[Key]:
            if value.op not in ("input", "total") or value.detail not in self._net.shapes:
                return []
            kind = GRADIENTS if value.op == "total" else self._operand_kind
            return [Key(kind, value.detail, block) for block in program.needed_blocks(value, axis, index)]

        def name(value: Value) -> Any:
            return value.detail if value.op in ("input", "result") else value

        def run(own: Pass, call: Callable[..., Any], blocks: dict[int, range], held: Blocks) -> Blocks:
            def apart(value: Value, axis: Axis) -> Iterable[int]:
                return blocks if program.is_block(value, axis) else [min(blocks)]

            def homes_of(value: Value, axis: Axis) -> list[tuple[dict[Any, Any], Any, range]]:
                """Where each of a target's arrays is kept, under which key, and for which block."""
                found = [(state_keys(value, axis, index), blocks[index]) for index in apart(value, axis)]
                return [(held, kept[0], block) if kept else (values, name(value), block) for kept, block in found]

            reads = [
                [[held[key] for key in state_keys(*read, index)] or [values[name(read[0])]] for index in apart(*read)]
                for read in own.reads
            ]
            homes = [homes_of(*target) for target in own.targets]
            before = [
                [home.pop(key) if key in home else self._blank(program, *target, len(b)) for home, key, b in places]
                for places, target in zip(homes, own.targets, strict=True)
            ]
            of_state = [key for home, key, _ in itertools.chain(*homes) if home is held]
            widths, start = tuple(map(len, blocks.values())), self._integers(blocks[min(blocks)].start)
            checks = indices.ends_step and bool(of_state)
            after, self._loss = call(widths, checks, start, reads, before, self._loss, keys)
            for (home, key, _), array in zip(itertools.chain(*homes), itertools.chain(*after), strict=True):
                home[key] = array
            if blocks[max(blocks)].stop == (own.width or 1):
                for value in own.frees:
                    del values[value]
            return {key: held[key] for key in of_state}

        def needed(own: Pass, indices: Iterable[int]) -> tuple[Key, ...]:
            windows = (*own.reads, *own.targets)
            return tuple({key: None for index in indices for window in windows for key in state_keys(*window, index)})

        for own, call in zip(program.passes, calls, strict=True):
            every = list(enumerate(program.blocks(own.width)))
            at_once = 1 if any(map(self._prefetcher.lives_on_host, needed(own, [0]))) else BLOCKS_A_CALL
            for first in range(0, len(every), at_once):
                blocks = dict(every[first : first + at_once])
                yield Task(needed(own, blocks), functools.partial(run, own, call, blocks))

    def _blank(self, program: Passes, value: Value, axis: Axis, width: int) -> Any:
        """What a target starts from."""
        if (value.op == "total" and value.detail == "loss") or (value.op != "total" and axis is None):
            return None
        shape = (value.shape[0], width) if program.is_block(value, axis) else value.shape
        start = -math.inf if (value.op, axis) == ("row_max", SUMMED) else 0
        return self._filled(shape, start, self._operand if value in program.narrow else DTYPES["fp32"])

    def _update_tasks(self, state: Blocks, pieces: Any, rate: Any) -> Iterator[Task]:
        """The small matrices come first, so that they are started while the GPU still has the last piece to do."""

        def run(keys: tuple[Key, ...], held: Blocks) -> Blocks:
            by_kind, self._loss = self._update({key.kind: held[key] for key in keys}, self._loss, pieces, rate)
            gradient = keys[-1]
            written = {gradient._replace(kind=kind): block for kind, block in by_kind.items()}
            if self._prefetcher.lives_on_host(gradient):  # zeros are not worth a trip
                del state[gradient], written[gradient]
            return written

        kinds = (*needed_kinds(self._engine.precision), OPTIMIZER, GRADIENTS)
        sizes = {name: math.prod(shape) for name, shape in self._net.shapes.items()}
        for name, index in sorted(self.store.places, key=lambda place: sizes[place[0]]):
            keys = tuple(Key(kind, name, index) for kind in kinds)
            yield Task(keys, functools.partial(run, keys))
