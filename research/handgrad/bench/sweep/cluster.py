"""Spreads cells over a Ray cluster: an actor for each GPU, or for each node if no cell needs a GPU.

Records come back to this process, so the nodes need handgrad and no shared folder.
"""

import collections
import logging
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from handgrad.bench.sweep.record import Machine
from handgrad.bench.sweep.tasks import AnyCell, Record, task_of
from handgrad.bench.timing.locks import LOCK_SECONDS
from handgrad.bench.timing.record import machine_fields
from handgrad.bench.timing.timer import Timer
from handgrad.errors import BackendUnavailableError, HandgradError
from handgrad.system.hardware.host import allowed_cores
from handgrad.system.words import Note

try:
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise BackendUnavailableError("--ray needs Ray; run pip install '.[ray]' in handgrad's folder") from None

_START_SECONDS, _CLOSE_SECONDS = 120, 2
_MOST_LOSSES = 3  # of actors under one case, before the case itself is blamed


class SweepActor:
    """It runs on a node, on the `share`-th run of `cores` among the cores that it may use."""

    def __init__(self, timeout: float, cores: int, share: int) -> None:
        allowed = allowed_cores()
        self._timer = Timer(timeout, cores=allowed[share * cores :][:cores] or allowed[:cores], at_once=cores)

    def describe(self) -> tuple[Machine, int]:
        return machine_fields(), len(self._timer.cores)

    def run(self, case: Sequence[AnyCell]) -> list[Record]:
        return task_of(case[0]).run_case(self._timer, case)

    def close(self) -> None:
        self._timer.__exit__()


@dataclass
class NodeShare:
    """A share of a node: one GPU or none, and some cores. `actor` and `machine` are set once it has started."""

    node: str
    host: str
    index: int  # among the node's shares
    cores: int
    gpus: int
    actor: Any = None
    machine: Machine = field(default_factory=dict)


class Cluster:
    def __init__(self, address: str, timeout: float, note: Note) -> None:
        _require_listener(address)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise HandgradError(f"cannot join a Ray cluster at {address}: {_last_line(error)}") from None
        self._timeout, self._note, self._shares = timeout, note, list[NodeShare]()
        self.has_gpu = any(node["Resources"].get("GPU", 0) >= 1 for node in _nodes())

    def open(self, on_gpus: bool) -> list[NodeShare]:
        """Starts an actor in each share, and returns those that answer. A node's cores are divided among its GPUs."""
        shares = []
        for node in _nodes():
            cores = int(node["Resources"].get("CPU", 0))
            count = min(cores, int(node["Resources"].get("GPU", 0)) if on_gpus else 1)
            for k in range(count):
                shares.append(NodeShare(node["NodeID"], node["NodeManagerHostname"], k, cores // count, int(on_gpus)))
        self._shares = self._start(shares)
        if not self._shares:
            raise BackendUnavailableError("no node of the cluster can run a cell")
        return self._shares

    def _start(self, shares: Sequence[NodeShare]) -> list[NodeShare]:
        for share in shares:
            on_node = NodeAffinitySchedulingStrategy(share.node, soft=False)
            actors = ray.remote(num_cpus=share.cores, num_gpus=share.gpus, scheduling_strategy=on_node)(SweepActor)
            share.actor = actors.remote(self._timeout, share.cores, share.index)
        answers = [share.actor.describe.remote() for share in shares]
        ray.wait(answers, num_returns=len(answers), timeout=_START_SECONDS)
        started = []
        for share, answer in zip(shares, answers, strict=True):
            try:
                share.machine, share.cores = ray.get(answer, timeout=1)
                started.append(share)
            except RayError as error:
                busy = isinstance(error, TimeoutError)
                cause = f"its cores or GPU were not free within {_START_SECONDS} s" if busy else _last_line(error)
                self._note(f"A worker on {share.host} could not start: {cause}")
                ray.kill(share.actor)
        return started

    def run_all(self, cells: Sequence[AnyCell]) -> Iterator[Record]:
        """A case whose actor is lost goes back in the queue, and the actor is started again if its node lives."""
        if not cells:
            return
        task = task_of(cells[0])
        queue, idle = collections.deque(map(tuple, task.cases_of(cells))), list(self._shares)
        running: dict[Any, tuple[NodeShare, tuple[AnyCell, ...]]] = {}
        losses: collections.Counter[tuple[AnyCell, ...]] = collections.Counter()
        while queue or running:
            while queue and idle:
                share, case = idle.pop(), queue.popleft()
                running[share.actor.run.remote(case)] = share, case
            if not running:
                raise BackendUnavailableError("every node of the cluster has been lost; the same command resumes")
            patience = LOCK_SECONDS + task.most_seconds(self._timeout) * max(len(case) for _, case in running.values())
            if not (answers := ray.wait(list(running), timeout=patience)[0]):
                raise BackendUnavailableError(f"no node has answered in {patience:,.0f} s; the same command resumes")
            share, case = running.pop(answer := answers[0])
            try:
                yield from (replace(record, node=share.node) for record in ray.get(answer))
                idle.append(share)
            except RayError as error:
                losses[case] += 1
                if losses[case] < _MOST_LOSSES:
                    queue.appendleft(case)
                else:
                    reason = f"{_MOST_LOSSES} of Ray's workers were lost while running it: {_last_line(error)}"
                    place = {"host": share.host, "node": share.node, **share.machine}
                    yield from (task.record.of(cell, place | {"status": "failed", "reason": reason}) for cell in case)
                ray.kill(share.actor)
                idle += self._start([share])

    def close(self) -> None:
        """Idle actors first remove their temporary files."""
        if closing := [share.actor.close.remote() for share in self._shares]:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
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
    try:
        socket.create_connection((host.strip("[]"), int(port)), 10).close()
    except (OSError, OverflowError, UnicodeError):
        raise HandgradError(f"nothing answers at {address}; give the address that `ray start --head` printed") from None
