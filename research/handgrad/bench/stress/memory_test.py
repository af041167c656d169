"""Fills memory with a pattern, and keeps reading it back. A piece is inverted after each check, so every bit is tried
as 0 and as 1."""

import jax
import jax.numpy as jnp
import numpy as np

from handgrad.errors import WrongResultError
from handgrad.model.dropout import mix
from handgrad.system.words import count
from handgrad.training.mesh import DeviceMesh

PIECE_BYTES = 2**27
_TURNS = 20  # calls of `check_some` that go through all of it


def _pattern(words: int, number: jax.Array) -> jax.Array:
    """It differs from piece to piece, so that two addresses which reach the same cell show."""
    return mix(jnp.arange(words, dtype=jnp.uint32) + mix(number + 1, jnp.uint32), jnp.uint32)


@jax.jit
def _wrong_words(piece: jax.Array, number: jax.Array, mask: jax.Array) -> jax.Array:
    return (piece != _pattern(piece.size, number) ^ mask).sum()


_inverted = jax.jit(jnp.invert, donate_argnums=0)


class MemoryTest:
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
