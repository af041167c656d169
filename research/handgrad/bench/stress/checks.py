"""The three checks of a load: against float64, against itself, and of the memory that it leaves free.

A round is a few calls that start from the first weights, on one stretch of the data. The stretches take turns. Every
run of a stretch must end with the same losses, weights and optimizer's state as its first. Only digests are kept.
"""

import itertools
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from handgrad.backends import BACKENDS, open_backend
from handgrad.backends.step import step_on
from handgrad.bench.check.agreement import require_room_for_reference
from handgrad.bench.check.bounds import Verdict, draw_trial
from handgrad.bench.stress.driving import first_calls, loop_of, run_for, whole_batches
from handgrad.errors import WrongResultError
from handgrad.model import Network, mlp
from handgrad.model.dropout import mix
from handgrad.system.words import count
from handgrad.training.feed import Chunk
from handgrad.training.fused import copies_of
from handgrad.training.mesh import DeviceMesh
from handgrad.training.schedule import BatchIndices, Schedule
from handgrad.training.start import Start
from handgrad.training.trainer import Trainer
from handgrad.training.update import State, optimizer_of

# The widths and the rows. On a GPU that is a tile for each multiprocessor, and still two seconds or so in float64.
_MOST = {"gpu": (1024, 4096), "cpu": (256, 256)}
_MOST_LAYERS = 3  # enough for every kind of matmul; rounding errors grow with the depth, and the bounds do not
# A round's end moves about as much memory as one update. So the smaller the batch, the more calls a round has.
_ROWS, _LEAST_CALLS, _MOST_CALLS = 8192, 4, 32
PIECE_BYTES = 2**27
_TURNS = 20  # calls of `MemoryTest.check_some` that go through all of the filled memory


def narrowed(net: Network, width: int) -> Network:
    """The same layers, none much wider than that."""
    if net.family == "mlp":
        *layers, outputs = (min(int(size), width) for size in net.name.split("-"))
        loss = "cross_entropy" if net.target == "labels" else "squared"
        return mlp([*layers[:_MOST_LAYERS], outputs], loss, net.sizes.get("dropout"))
    return net.source.near(width, net) if net.source and width < net.n else net


class ReferenceCheck:
    """Checks a step against float64 on the CPU. Repeats cannot see a fault that always gives the same wrong bits."""

    def __init__(self, start: Start) -> None:
        (width, rows), precision = _MOST[start.mesh.device], start.engine.precision
        net, batch = narrowed(start.problem.net, width), min(start.schedule.batch, rows)
        require_room_for_reference(net, batch)
        self.net, self._device, self._by_hand = net, start.mesh.local[0], BACKENDS[start.description.backend].by_hand
        self._trial = draw_trial(net, batch, precision, [self._by_hand])
        self._step = step_on(open_backend(start.description.backend, net, precision.name, start.mesh.device))

    def verdict(self) -> Verdict:
        """On the tensor with the largest error, which is within its bound."""
        case = self._trial.case
        inputs = jax.device_put((case.params, case.x, case.y), self._device)  # so that the step's memory is XLA's too
        return self._trial.require_agreement(self._by_hand, *self._step(*inputs, case.seed), "wrong numbers: ")


def digest(array: Any) -> Any:
    """Σ mix(word + mix(place)) modulo 2³². `mix` is a permutation, so a change to one word always changes the sum."""
    words = jax.lax.bitcast_convert_type(array, f"uint{8 * array.itemsize}").ravel().astype(jnp.uint32)
    return mix(words + mix(jnp.arange(words.size, dtype=jnp.uint32), jnp.uint32), jnp.uint32).sum(dtype=jnp.uint32)


@dataclass
class _Round:
    number: int
    stretch: int
    calls: int = 0
    steps: int = 0
    finite_steps: int = 0
    losses: int = 0  # their CRC
    digests: Any = field(default=None, repr=False)  # of each array of the last state


class Rounds:
    """Checks training bit for bit, by doing it again."""

    def __init__(self, start: Start, schedule: Schedule, trainer: Trainer) -> None:
        self._schedule, self._advance = schedule, trainer.advance
        self._may_skip = start.description.precision == "fp16"
        self.calls = min(max(_ROWS // (schedule.steps_per_call * schedule.batch), _LEAST_CALLS), _MOST_CALLS)
        self._steps = self.calls * schedule.steps_per_call
        self._stretches = -(-(schedule.split.training // schedule.batch) // self._steps)

        optimizer, whole = optimizer_of(start.description), start.mesh.sharding()
        operand = start.engine.precision.operand
        self._digests = jax.jit(lambda state: jnp.stack([digest(leaf) for leaf in jax.tree.leaves(state)]))
        self._restarted = jax.jit(  # into the memory of the old state
            lambda old, params: State(
                jax.tree.map(jnp.copy, params), optimizer.init(params), old.copies and copies_of(params, operand)
            ),
            donate_argnums=0,
            keep_unused=True,
            out_shardings=whole,
        )
        state = trainer.first_state()
        self._first_params = jax.tree.map(jnp.copy, state.params)
        self._untrained = np.asarray(self._digests(state))[: len(state.params)]  # the weights come first
        self._names = [
            f"the optimizer's {jax.tree_util.keystr(path[-1:], simple=True)}"
            if path[0].name == "optimizer"
            else path[-1].key
            for path, _ in jax.tree.leaves_with_path(state)
        ]
        self.loop = loop_of(schedule, replace(trainer, advance=self._advanced), state, self._add_losses)

        self.is_closing = False  # then the batches end with a second run of each stretch that has had only one
        self._numbers = itertools.count(1)
        self._ordered: deque[_Round] = deque()  # those whose last call has not been started
        self._running: deque[_Round] = deque()  # one for each call whose losses have not come back
        self._ended: list[_Round] = []
        self._firsts: dict[int, tuple[int, np.ndarray]] = {}
        self.steps = self.repeats = self.verified = 0
        self._deliveries = start.deliveries(schedule, self._orders())

    def train(self, seconds: float, least_calls: int = 1) -> tuple[int, float]:
        """Returns what `run_for` does, once the rounds that have ended are verified."""
        done = run_for(self.loop, self._deliveries, seconds, least_calls)
        self._verify()
        return done

    def _orders(self) -> Iterator[BatchIndices]:
        rounds = 0
        while not self.is_closing:
            yield from self._orders_of(rounds % self._stretches)
            rounds += 1
        for stretch in range(max(0, rounds - self._stretches), min(rounds, self._stretches)):
            yield from self._orders_of(stretch)

    def _orders_of(self, stretch: int) -> Iterator[BatchIndices]:
        self._ordered.append(_Round(next(self._numbers), stretch))
        return first_calls(whole_batches(self._schedule, stretch * self._steps), self.calls)

    def _advanced(self, state: State, chunk: Chunk, order: BatchIndices) -> tuple[State, Any]:
        state, losses = self._advance(state, chunk, order)
        self._running.append(current := self._ordered[0])
        current.calls += order.ends_step
        if current.calls == self.calls:
            current.digests = self._digests(state)
            self._ended.append(self._ordered.popleft())
            state = self._restarted(state, self._first_params)
        return state, losses

    def _add_losses(self, losses: np.ndarray) -> None:
        """`train` gives NaN for a step whose loss or gradient is not finite, which only fp16 may have now and then."""
        current, finite = self._running.popleft(), int(np.isfinite(losses).sum())
        if finite < len(losses) and not self._may_skip:
            raise WrongResultError(f"a loss or a gradient is NaN or infinite, in round {current.number:,}")
        current.steps, current.finite_steps = current.steps + len(losses), current.finite_steps + finite
        current.losses = zlib.crc32(losses.tobytes(), current.losses)

    def _verify(self) -> None:
        ended, self._ended = self._ended, []
        for one in ended:
            self.verified += 1
            self.steps += one.steps
            digests = np.asarray(one.digests)
            if not one.finite_steps:
                raise WrongResultError(f"every loss or gradient of round {one.number:,} is NaN or infinite")
            if np.array_equal(digests[: len(self._untrained)], self._untrained):
                raise WrongResultError(f"it did no work: the steps of round {one.number:,} changed no weight")
            self.repeats += one.stretch in self._firsts
            first_losses, first_digests = self._firsts.setdefault(one.stretch, (one.losses, digests))
            changed = [name for name, differs in zip(self._names, digests != first_digests, strict=True) if differs]
            if changed := changed + ["the losses"] * (one.losses != first_losses):
                where = changed[0] + (f" and {len(changed) - 1} more" if changed[1:] else "")
                raise WrongResultError(
                    f"wrong numbers: round {one.number:,} repeated earlier steps, and got other bits in {where}"
                )


def _pattern(words: int, number: jax.Array) -> jax.Array:
    """It differs from piece to piece, so that two addresses which reach the same cell show."""
    return mix(jnp.arange(words, dtype=jnp.uint32) + mix(number + 1, jnp.uint32), jnp.uint32)


@jax.jit
def _wrong_words(piece: jax.Array, number: jax.Array, mask: jax.Array) -> jax.Array:
    return (piece != _pattern(piece.size, number) ^ mask).sum()


_inverted = jax.jit(jnp.invert, donate_argnums=0)


class MemoryTest:
    """Keeps reading a pattern back. A piece is inverted after each check, so every bit is tried as 0 and as 1."""

    def __init__(self, mesh: DeviceMesh, nbytes: int) -> None:
        words = min(nbytes, PIECE_BYTES) // 4
        write = jax.jit(_pattern, static_argnums=0, out_shardings=mesh.sharding())
        self.pieces = [write(words, np.uint32(number)) for number in range(nbytes // (4 * words) if words > 0 else 0)]
        self.nbytes, self.checked_bytes = 4 * words * len(self.pieces), 0
        self._checks = 0
        self._check(len(self.pieces))

    def check_some(self) -> None:
        self._check(-(-len(self.pieces) // _TURNS))

    def release(self) -> None:
        """Checks all of the memory a last time, and frees it."""
        self._check(len(self.pieces))
        self.pieces = []

    def _check(self, pieces: int) -> None:
        counts = {}
        for _ in range(pieces):
            passes, number = divmod(self._checks, len(self.pieces))
            counts[number] = _wrong_words(self.pieces[number], np.uint32(number), np.uint32(passes % 2 * 0xFFFFFFFF))
            self.pieces[number] = _inverted(self.pieces[number])
            self.checked_bytes, self._checks = self.checked_bytes + self.pieces[number].nbytes, self._checks + 1
        for number, wrong in jax.device_get(counts).items():
            if wrong:
                place = f"piece {number + 1} of {len(self.pieces)}"
                raise WrongResultError(
                    f"wrong numbers: {count(int(wrong), 'word')} changed in the filled memory, in {place}"
                )
