"""Spreads cells over a Ray cluster: a station for each GPU, or for each node if no cell needs a GPU.

Records come back to this process, so the nodes need handgrad and no shared folder.
"""

import collections
import contextlib
import logging
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from handgrad.bench.sweep.grid import Cell
from handgrad.bench.sweep.record import Machine, SweepRecord
from handgrad.bench.sweep.station import Station
from handgrad.errors import BackendUnavailableError, HandgradError

try:
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise BackendUnavailableError("--ray needs Ray; run pip install '.[ray]' in handgrad's folder") from None

_START_SECONDS = 120
_MOST_LOSSES = 3  # of stations under one cell, before the cell itself is blamed


@dataclass(frozen=True)
class _Post:
    """Where a station stands."""

    node: str
    host: str
    share: int
    cores: int
    cards: int


@dataclass(frozen=True)
class _Manned:
    post: _Post
    actor: Any
    machine: Machine
    cores: int


class Cluster:
    def __init__(self, address: str, timeout: float) -> None:
        _require_listener(address)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise HandgradError(f"cannot join a Ray cluster at {address}: {_last_line(error)}") from None
        self._timeout = timeout
        self._stations: list[_Manned] = []
        self.absent: list[str] = []  # why a post has no station

    @property
    def has_gpu(self) -> bool:
        return any(node["Resources"].get("GPU", 0) >= 1 for node in _nodes())

    def open(self, on_cards: bool) -> list[tuple[Machine, int]]:
        """Starts the stations, and describes each. A node's cores are divided among its GPUs."""
        posts = []
        for node in _nodes():
            count, cores = int(node["Resources"].get("GPU", 0)) if on_cards else 1, int(node["Resources"].get("CPU", 0))
            for share in range(min(count, cores)):
                place = node["NodeID"], node["NodeManagerHostname"], share
                posts.append(_Post(*place, cores // min(count, cores), int(on_cards)))
        self._stations = self._man(posts)
        if not self._stations:
            raise BackendUnavailableError(" ".join(["no node of the cluster can run a cell.", *self.absent[:1]]))
        return [(station.machine, station.cores) for station in self._stations]

    def _man(self, posts: Sequence[_Post]) -> list[_Manned]:
        actors = [
            ray.remote(Station)
            .options(
                num_cpus=post.cores,
                num_gpus=post.cards,
                scheduling_strategy=NodeAffinitySchedulingStrategy(post.node, soft=False),
            )
            .remote(self._timeout, post.cores, post.share, post.node)
            for post in posts
        ]
        answers = [actor.describe.remote() for actor in actors]
        ray.wait(answers, num_returns=len(answers), timeout=_START_SECONDS)
        stations = []
        for post, actor, answer in zip(posts, actors, answers, strict=True):
            try:
                stations.append(_Manned(post, actor, *ray.get(answer, timeout=1)))
            except RayError as error:
                busy = isinstance(error, TimeoutError)
                cause = f"its cores or GPU were not free within {_START_SECONDS} s" if busy else _last_line(error)
                self.absent.append(f"A worker on {post.host} could not start: {cause}")
                ray.kill(actor)
        return stations

    def run_all(self, cells: Sequence[Cell]) -> Iterator[SweepRecord]:
        """A cell whose station is lost goes back in the queue, and the station is started again if its node lives."""
        queue, idle = collections.deque(cells), list(self._stations)
        running: dict[Any, tuple[_Manned, Cell]] = {}
        losses: collections.Counter[Cell] = collections.Counter()
        while queue or running:
            while queue and idle:
                station, cell = idle.pop(), queue.popleft()
                running[station.actor.run.remote(cell)] = station, cell
            if not running:
                raise BackendUnavailableError("every node of the cluster has been lost; the same command resumes")
            (answer,), _ = ray.wait(list(running))
            station, cell = running.pop(answer)
            try:
                record = ray.get(answer)
            except RayError as error:
                losses[cell] += 1
                if losses[cell] < _MOST_LOSSES:
                    queue.appendleft(cell)
                else:
                    reason = f"{_MOST_LOSSES} of Ray's workers were lost while running it: {_last_line(error)}"
                    place: dict[str, Any] = {"host": station.post.host, "node": station.post.node}
                    yield SweepRecord(**vars(cell), **station.machine, **place, status="failed", reason=reason)
                ray.kill(station.actor)
                idle += self._man([station.post])
            else:
                idle.append(station)
                yield record

    def close(self) -> None:
        ray.shutdown()


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2].strip()


def _require_listener(address: str) -> None:
    """Ray would try a dead address for many minutes. Other forms, such as `auto`, are left to it."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdigit()):
        return
    with (
        contextlib.suppress(OSError, OverflowError, UnicodeError),
        socket.create_connection((host.strip("[]"), int(port)), 10),
    ):
        return
    raise HandgradError(f"nothing answers at {address}; give the address that `ray start --head` printed")
