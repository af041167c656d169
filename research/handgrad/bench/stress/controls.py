"""Short runs of one part of a step alone, for what no sensor tells."""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from handgrad.backends.jax import matmul
from handgrad.bench.stress.driving import first_calls, loop_of, run_for, whole_batches
from handgrad.bench.stress.reference import narrowed
from handgrad.bench.timing.clock import median_seconds
from handgrad.model.precision import DTYPES
from handgrad.training import feed
from handgrad.training.display import Display
from handgrad.training.feed import Delivery
from handgrad.training.loop import TrainingLoop
from handgrad.training.mesh import SAME_BITS
from handgrad.training.problem import options_of
from handgrad.training.schedule import Schedule
from handgrad.training.start import Start, prepare
from handgrad.training.trainer import Trainer, trainer_of

_SECONDS = 0.5
_TILE = 1024
_PAST_CACHES, _SENT = 3 * 2**27, 2**26  # bytes
_EMPTY_WIDTH, _EMPTY_ROWS = 16, {"gpu": 16, "cpu": 1}  # a GPU's least tile; a CPU works on each row
_LANES = 2  # the feed loads two chunks at once


def matmul_rate(start: Start) -> float:
    """Returns FLOP/s. It uses JAX, since XLA holds the GPU's memory and the GPU may be too old for PyTorch."""
    precision, device = start.engine.precision, start.mesh.device
    tiles = 1 if device == "cpu" else 4 if precision.name == "fp32" else 8
    tile = np.random.default_rng(0).standard_normal((_TILE, _TILE), np.float32).astype(DTYPES[precision.operand])
    square = start.mesh.put(np.tile(tile, (tiles, tiles)))
    multiply = jax.jit(lambda a: matmul(a, a, precision, device), compiler_options=SAME_BITS)
    return 2 * len(square) ** 3 / median_seconds(lambda: multiply(square), jax.block_until_ready)


def memory_rate(start: Start) -> float:
    """Returns the bytes that are read and written in a second."""
    held, add = [start.mesh.zeros((_PAST_CACHES // 4,))], jax.jit(lambda a: a + 1, donate_argnums=0)

    def one_pass() -> Any:
        held[0] = add(held[0])
        return held[0]

    return 2 * _PAST_CACHES / median_seconds(one_pass, jax.block_until_ready)


def bus_rate(start: Start) -> float:
    """Returns the bytes a second that reach the GPU, by the same copies that training makes."""
    from handgrad_native.pinned import PinnedRows

    host, twin = PinnedRows((1, _SENT), np.dtype(np.uint8)), start.mesh.zeros((1, _SENT), np.uint8)
    send = functools.partial(host.send, twin.unsafe_buffer_pointer(), 0, 1)
    return _SENT / median_seconds(send, lambda _: host.wait())


def loader_rate(start: Start, schedule: Schedule, first_step: int) -> float:
    """Returns samples a second. It starts at `first_step`, since the rows before that may be cached by now."""
    matrices, steps = feed.matrices(start.problem.data), schedule.split.training // schedule.batch

    def lane(number: int) -> float:
        buffers = [np.ones((schedule.rows_per_call, rows.width), rows.dtype) for rows in matrices]
        place = first_step + number * (steps - first_step if first_step < steps else steps) // _LANES
        samples, began = 0, time.perf_counter()
        for order in whole_batches(schedule, place % steps):
            for rows, buffer in zip(matrices, buffers, strict=True):
                feed.gather(rows, order.rows.ravel(), buffer, pool)
            samples += order.count
            if time.perf_counter() - began >= _SECONDS:
                break
        return samples / (time.perf_counter() - began)

    with feed.gather_pool() as pool, ThreadPoolExecutor(_LANES) as lanes:
        return sum(lanes.map(lane, range(_LANES)))


def _rate(loop: TrainingLoop, deliveries: Iterator[Delivery]) -> float:
    run_for(loop, deliveries, 0)
    began = time.perf_counter()
    return run_for(loop, deliveries, _SECONDS)[0] / (time.perf_counter() - began)


def fed_rate(start: Start, schedule: Schedule, trainer: Trainer, state: Any) -> float:
    """Returns samples a second when one call's rows stay on the device. `state` cannot be used afterwards."""
    held = []
    for order, delivery in start.deliveries(schedule, first_calls(whole_batches(schedule), 1)):
        delivery.result()
        held.append((order, delivery))
    return _rate(loop_of(schedule, trainer, state), itertools.cycle(held))


def empty_step_seconds(start: Start, schedule: Schedule) -> float:
    """Times the same layers and optimizer at a tiny size, so that only the cost of the launches is left."""
    batch, steps = min(schedule.batch, _EMPTY_ROWS[start.mesh.device]), schedule.steps_per_call
    options = {name: getattr(start.description, name) for name in ("backend", "precision", "device", "optimizer", "lr")}
    options |= options_of(narrowed(start.problem.net, _EMPTY_WIDTH))
    options |= {"batch": batch, "samples": 64 * steps * batch, "held_out": 0, "stream": False}
    empty = prepare(options, None, 1, Display(quiet=True))
    trainer, course = trainer_of(empty), replace(empty.schedule, steps_at_once=steps)
    with contextlib.closing(empty.deliveries(course, whole_batches(course))) as deliveries:
        return batch / _rate(loop_of(course, trainer, trainer.first_state()), deliveries)
