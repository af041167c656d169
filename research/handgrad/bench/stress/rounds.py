"""Checks training bit for bit, by doing it again.

A round is a few calls that start from the first weights, on one stretch of the data. The stretches take turns. Every
run of a stretch must end with the same losses, weights and optimizer's state as its first. Only digests are kept.
"""

import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from handgrad.bench.stress.driving import first_calls, loop_of, whole_batches
from handgrad.errors import WrongResultError
from handgrad.model.dropout import mix
from handgrad.training.feed import Chunk
from handgrad.training.schedule import BatchIndices, Schedule
from handgrad.training.start import Start
from handgrad.training.trainer import Trainer
from handgrad.training.update import State, optimizer_of

# A round's end moves about as much memory as one update. So the smaller the batch, the more calls a round has.
_ROWS, _LEAST_CALLS, _MOST_CALLS = 8192, 4, 32


def digest(array: Any) -> Any:
    """Σ mix(word + mix(place)) modulo 2³². `mix` is a permutation, so a change to one word always changes the sum."""
    words = jax.lax.bitcast_convert_type(array, jnp.uint32).ravel()
    return mix(words + mix(jnp.arange(words.size, dtype=jnp.uint32), jnp.uint32), jnp.uint32).sum(dtype=jnp.uint32)


@dataclass
class _Round:
    stretch: int
    calls: int = 0
    steps: int = 0
    finite_steps: int = 0
    losses: int = 0  # their CRC
    digests: Any = field(default=None, repr=False)  # of each array of the last state


class Rounds:
    """Give `loop` the deliveries of `orders`, and call `verify` whenever it has stopped."""

    def __init__(self, start: Start, schedule: Schedule, trainer: Trainer) -> None:
        self._schedule, self._advance = schedule, trainer.advance
        self._may_skip = start.description.precision == "fp16"
        self.calls = min(max(_ROWS // (schedule.steps_per_call * schedule.batch), _LEAST_CALLS), _MOST_CALLS)
        self._steps = self.calls * schedule.steps_per_call
        self._stretches = -(-(schedule.split.training // schedule.batch) // self._steps)

        optimizer, whole = optimizer_of(start.description), start.mesh.sharding()
        self._digests = jax.jit(lambda state: jnp.stack([digest(leaf) for leaf in jax.tree.leaves(state)]))
        self._restarted = jax.jit(  # into the memory of the old state
            lambda _, params: State(jax.tree.map(jnp.copy, params), optimizer.init(params)),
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

        self._is_closing = False
        self._ordered: deque[_Round] = deque()  # those whose last call has not been started
        self._running: deque[_Round] = deque()  # one for each call whose losses have not come back
        self._ended: list[_Round] = []
        self._firsts: dict[int, tuple[int, np.ndarray]] = {}
        self.steps = self.repeats = self.verified = 0

    def orders(self) -> Iterator[BatchIndices]:
        rounds = 0
        while not self._is_closing:
            yield from self._orders_of(rounds % self._stretches)
            rounds += 1
        for stretch in range(max(0, rounds - self._stretches), min(rounds, self._stretches)):
            yield from self._orders_of(stretch)

    def close(self) -> None:
        """`orders` ends after this round, and a second run of each stretch that has had only one."""
        self._is_closing = True

    def _orders_of(self, stretch: int) -> Iterator[BatchIndices]:
        self._ordered.append(_Round(stretch))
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
            raise WrongResultError(
                f"a loss or a gradient is NaN or infinite, in round {self.verified + len(self._ended) + 1:,}"
            )
        current.steps, current.finite_steps = current.steps + len(losses), current.finite_steps + finite
        current.losses = zlib.crc32(losses.tobytes(), current.losses)

    def verify(self) -> None:
        ended, self._ended = self._ended, []
        for one in ended:
            self.verified += 1
            self.steps += one.steps
            digests = np.asarray(one.digests)
            if not one.finite_steps:
                raise WrongResultError(f"every loss or gradient of round {self.verified:,} is NaN or infinite")
            if np.array_equal(digests[: len(self._untrained)], self._untrained):
                raise WrongResultError(f"it did no work: the steps of round {self.verified:,} changed no weight")
            self.repeats += one.stretch in self._firsts
            first_losses, first_digests = self._firsts.setdefault(one.stretch, (one.losses, digests))
            changed = [name for name, differs in zip(self._names, digests != first_digests, strict=True) if differs]
            if changed := changed + ["the losses"] * (one.losses != first_losses):
                where = changed[0] + (f" and {len(changed) - 1} more" if changed[1:] else "")
                raise WrongResultError(
                    f"wrong numbers: round {self.verified:,} repeated earlier steps, and got other bits in {where}"
                )
