"""The data loader. Rows come from a copy that stays on the devices, or are prefetched through a ring of buffers."""

import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from handgrad.system.hardware.host import cpu_count, require_memory
from handgrad.training.data import Dataset, Rows
from handgrad.training.mesh import AXIS, DeviceMesh
from handgrad.training.schedule import BatchIndices, EpochOrder, permuted
from handgrad.vram.feeding import UPLOAD_BYTES
from handgrad.vram.plan import SLOTS

_LOADING = 2  # the chunk that is asked for, and the next
_PIECE_BYTES, _MOST_PIECES = 2**22, 20  # of what one thread gathers at a time; each piece needs the GIL once
_XLA_ALIGNMENT = 64  # on a CPU, it copies an array that starts elsewhere


class Chunk(NamedTuple):
    """Rows on the devices, in the data set's own types. Step k's batch is x[picks[k]], within each device's shard."""

    x: Any
    y: Any
    picks: Any


Delivery = tuple[BatchIndices, Future[Chunk]]


def matrices(data: Dataset) -> list[Rows]:
    return [data.x] if data.y is None else [data.x, data.y]


def row_forms(data: Dataset) -> list[tuple[int, np.dtype[Any]]]:
    """The width and the type of x, and of y. The type also holds the values of the validation and test sets."""
    parts = [matrices(part) for part in (data, data.validation, data.test) if part]
    return [(same[0].width, np.result_type(*(rows.dtype for rows in same))) for same in zip(*parts, strict=True)]


def row_bytes(data: Dataset) -> int:
    return sum(width * dtype.itemsize for width, dtype in row_forms(data))


def stored_bytes(data: Dataset) -> int:
    own = sum(len(rows) * rows.width * rows.dtype.itemsize for rows in matrices(data))
    return own + sum(stored_bytes(part) for part in (data.validation, data.test) if part)


def _chunk(arrays: list[Any], picks: Any) -> Chunk:
    return Chunk(arrays[0], arrays[1] if arrays[1:] else None, picks)


def _axes(mesh: DeviceMesh, batch: int) -> tuple[str | None, ...]:
    return (None, AXIS) if mesh.shards(batch) > 1 else ()


def _placed(mesh: DeviceMesh, picks: np.ndarray) -> Any:
    return mesh.put(picks.astype(np.int32), *_axes(mesh, picks.shape[1]))


def gather(rows: Rows, indices: np.ndarray, out: np.ndarray, pool: ThreadPoolExecutor, then: Any = None) -> None:
    """out[i] = row indices[i]. `then(start, stop)` is called after each piece, on the caller's thread."""
    size = max(1, _PIECE_BYTES // out[0].nbytes, -(-len(indices) // _MOST_PIECES))

    def piece(start: int) -> tuple[int, int]:
        stop = min(start + size, len(indices))
        rows.take(indices[start:stop], out[start:stop])
        return start, stop

    starts = range(0, len(indices), size)
    for start, stop in (pool.map if len(starts) > 1 else map)(piece, starts):
        if then:
            then(start, stop)


def gather_pool() -> ThreadPoolExecutor:
    """Two cores are left for the threads that launch and copy."""
    return ThreadPoolExecutor(min(max(2, cpu_count() - 2), 16), "handgrad-gather")


def resident(data: Dataset, mesh: DeviceMesh, batches: Iterable[BatchIndices]) -> Generator[Delivery, None, None]:
    """Each device has the whole data set, and shuffles it itself: the host takes longer for that than a step does."""
    if mesh.device == "cpu":
        require_memory(stored_bytes(data) * len(mesh.local), "a copy of the data, which --stream avoids,")
    with gather_pool() as pool:
        held = [[_upload(rows, mesh, pool) for rows in matrices(part)] for part in (data, data.validation) if part]
    split_table = functools.cache(lambda split: mesh.put(split.permutation.table()))
    scored: dict[int, Any] = {}  # every epoch scores the same rows

    @functools.lru_cache(1)
    def shuffled(order: EpochOrder) -> Any:
        split = order.split
        return _shuffled(mesh.put(order.shuffle.table()), split_table(split), split.training, split.validation)

    @functools.cache
    def window(shape: tuple[int, int]) -> Any:
        def cut(rows: Any, start: Any) -> Any:
            return jax.lax.dynamic_slice_in_dim(rows, start, shape[0] * shape[1]).reshape(shape)

        return jax.jit(cut, out_shardings=mesh.sharding(*_axes(mesh, shape[1])))

    def delivered(indices: BatchIndices) -> Delivery:
        if isinstance(indices.order, EpochOrder):
            start = mesh.number(indices.start, np.int32)
            picks = window(indices.shape)(shuffled(indices.order), start)
        elif (picks := scored.get(indices.start)) is None:
            picks = scored[indices.start] = _placed(mesh, indices.rows)
        ready: Future[Chunk] = Future()
        ready.set_result(_chunk(held[indices.of_validation_set], picks))
        return indices, ready

    yield from _prefetched(map(delivered, batches))


def _prefetched(deliveries: Iterable[Delivery]) -> Iterator[Delivery]:
    ahead: deque[Delivery] = deque()
    for delivery in deliveries:
        ahead.append(delivery)
        if len(ahead) == _LOADING:
            yield ahead.popleft()
    yield from ahead


@functools.partial(jax.jit, static_argnums=(2, 3))
def _shuffled(shuffle_table: Any, split_table: Any, training: int, validation: int) -> Any:
    """An `EpochOrder`, of all its places."""
    places = permuted(shuffle_table, training, jnp.arange(training, dtype=jnp.uint32))
    rows = permuted(split_table, training + validation, places + validation) if validation else places
    return rows.astype(jnp.int32)


@functools.partial(jax.jit, donate_argnums=0)
def _with_piece(whole: Any, piece: Any, start: Any) -> Any:
    return jax.lax.dynamic_update_slice_in_dim(whole, piece, start, 0)


def _upload(rows: Rows, mesh: DeviceMesh, pool: ThreadPoolExecutor) -> Any:
    """Copies in pieces, so that the host never holds all the rows. The pieces are equal, so the last may overlap."""
    size = min(len(rows), max(1, UPLOAD_BYTES // (rows.width * rows.dtype.itemsize)))
    whole, piece = mesh.zeros((len(rows), rows.width), rows.dtype), np.empty((size, rows.width), rows.dtype)
    for start in (*range(0, len(rows) - size, size), len(rows) - size):
        gather(rows, np.arange(start, start + size), piece, pool)
        whole = _with_piece(whole, mesh.put(piece), start).block_until_ready()
    return whole


class _HostBuffer:
    """Host memory that JAX copies from, or on a CPU reads in place."""

    def __init__(self, mesh: DeviceMesh, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        nbytes = shape[0] * shape[1] * dtype.itemsize
        raw = np.empty(nbytes + _XLA_ALIGNMENT, np.uint8)
        self._mesh, self._host = mesh, raw[-raw.ctypes.data % _XLA_ALIGNMENT :][:nbytes].view(dtype).reshape(shape)

    def load(self, rows: Rows, indices: np.ndarray, is_sharded: bool, pool: ThreadPoolExecutor) -> Any:
        filled = self._host[: len(indices)]
        gather(rows, indices, filled, pool)
        sharding = self._mesh.sharding(AXIS) if is_sharded else self._mesh.sharding()
        return jax.make_array_from_process_local_data(sharding, filled).block_until_ready()


class _PinnedBuffer:
    """Pinned host memory, and a buffer of the same shape on the GPU. Each piece is sent as soon as it is gathered.

    XLA owns the GPU's buffer, and we write to it directly, because JAX's own copies reach a third of PCIe's rate.
    """

    def __init__(self, mesh: DeviceMesh, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        from handgrad_native.pinned import PinnedRows

        self._host, self._on_gpu = PinnedRows(shape, dtype), mesh.zeros(shape, dtype)

    def load(self, rows: Rows, indices: np.ndarray, is_sharded: bool, pool: ThreadPoolExecutor) -> Any:
        send = functools.partial(self._host.send, self._on_gpu.unsafe_buffer_pointer())
        try:
            gather(rows, indices, self._host.array, pool, send)
        finally:
            self._host.wait()
        return self._on_gpu


def streamed(
    data: Dataset, mesh: DeviceMesh, batches: Iterable[BatchIndices], most_rows: int, count: int = SLOTS
) -> Generator[Delivery, None, None]:
    """Prefetches into `count` slots. Asking for chunk k overwrites chunk k + 1 − count, which must be finished."""
    parts = [matrices(part) for part in (data, data.validation) if part]
    kind = _PinnedBuffer if mesh.device == "gpu" and mesh.size == 1 else _HostBuffer
    forms = [((most_rows, width), dtype) for width, dtype in row_forms(data)]
    require_memory(count * most_rows * row_bytes(data), "streaming the data")
    slots = [[kind(mesh, *form) for form in forms] for _ in range(count)]

    @functools.cache
    def in_order(steps: int, shard: int, shards: int) -> Any:
        return _placed(mesh, np.tile(np.arange(steps * shard).reshape(steps, shard), (1, shards)))

    def load(indices: BatchIndices, slot: list[Any]) -> Chunk:
        shards, total = mesh.own_shards(indices.rows), mesh.shards(indices.shape[1])
        pairs = zip(slot, parts[indices.of_validation_set], strict=True)
        arrays = [buffer.load(rows, shards.ravel(), total > 1, pool) for buffer, rows in pairs]
        return _chunk(arrays, in_order(*shards[0].shape, total))

    with gather_pool() as pool, ThreadPoolExecutor(_LOADING, "handgrad-feed") as loaders:
        turns = zip(batches, itertools.cycle(slots))
        yield from _prefetched((indices, loaders.submit(load, indices, slot)) for indices, slot in turns)
