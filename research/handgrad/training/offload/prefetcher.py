"""Runs tasks on blocks of state. While one computes, the next one's blocks arrive and the last one's leave."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from handgrad.training.mesh import DeviceMesh


class Key(NamedTuple):
    kind: str  # one of `vram.plan.KINDS`
    name: str
    block: int = 0


Blocks = dict[Key, Any]


class Task(NamedTuple):
    """`run` gets the blocks of `keys` that exist, on the GPU, and returns those to keep in their place."""

    keys: tuple[Key, ...]
    run: Callable[[Blocks], Mapping[Key, Any]]


class Prefetcher:
    def __init__(self, mesh: DeviceMesh, lives_on_host: Callable[[Key], bool]) -> None:
        self._gpu, self._host = mesh.sharding(), mesh.sharding().with_memory_kind("pinned_host")
        self.lives_on_host = lives_on_host
        self._leaving: Blocks = {}

    def put(self, key: Key, block: Any) -> Any:
        """Places a block where it lives: in pinned host memory if it is offloaded, and otherwise on the GPU."""
        away = self._moved({key: block}, self._host).get(key, block)
        return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a, self._gpu), away)

    def run(self, state: Blocks, tasks: Iterable[Task]) -> None:
        """The GPU holds the offloaded blocks of three tasks at most."""
        arriving: Blocks = {}
        has_room = False  # whether the task before the last is known to have ended
        for task, following in itertools.pairwise(itertools.chain(tasks, [None])):
            assert task is not None
            held = arriving | self._fetched(state, (key for key in task.keys if key not in arriving))
            # A copy to the GPU waits for all the work before it. So once this task's blocks are there, those of the
            # task before the last are free; and the next one's must be asked for before this task is started.
            if not has_room:
                jax.block_until_ready([held[key] for key in held if self.lives_on_host(key)])
            ahead = (key for key in (following.keys if following else ()) if key not in task.keys)
            arriving = self._fetched(state, ahead)
            has_room = self._keep(state, task.run(held))
            del held

    def _fetched(self, state: Blocks, keys: Iterable[Key]) -> Blocks:
        found = {key: state[key] for key in keys if key in state}
        return found | self._moved(found, self._gpu)

    def _keep(self, state: Blocks, written: Mapping[Key, Any]) -> bool:
        """Waits for the last task's blocks to have left, and says whether it had any."""
        left, self._leaving = self._leaving, self._moved(written, self._host)
        state.update({**written, **self._leaving})
        return bool(jax.tree.leaves(jax.block_until_ready(left)))

    def _moved(self, blocks: Mapping[Key, Any], place: Any) -> Blocks:
        """Copies the offloaded ones of `blocks` to `place`. The optimizer's step count always stays on the GPU.

        XLA deals its copies to four streams in turn. With Adam's two moments each way, two streams then only fetch
        and two only send, and no copy waits behind one that goes the other way.
        """
        leaves, form = jax.tree.flatten({key: blocks[key] for key in blocks if self.lives_on_host(key)})
        moved = iter(jax.device_put([leaf for leaf in leaves if leaf.ndim], place))
        return jax.tree.unflatten(form, [next(moved) if leaf.ndim else leaf for leaf in leaves])
