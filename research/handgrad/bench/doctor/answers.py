"""Yes or no for each back end: a launch on the GPU that runs use, and if that fails, one on the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from handgrad.backends import BackendInfo
from handgrad.bench.doctor import remedies
from handgrad.bench.doctor.launch import Launch, launch
from handgrad.bench.doctor.machine import Machine
from handgrad.bench.doctor.prospects import prospect
from handgrad.bench.pool import Pool
from handgrad.system.words import Note

_WORKER_BYTES = 2**30  # a framework and its context, on the host and on the GPU alike


@dataclass(frozen=True)
class Answer:
    """`reason` and `remedy` say why it does not run, or why it runs on the CPU when it could use a GPU."""

    available: bool
    device: str | None  # where it gave the right result
    precisions: list[str]  # that it has on that device; the launch was in the first
    error: float | None
    reason: str
    remedy: str
    wrong_numbers: bool


def answer(info: BackendInfo, machine: Machine, launch_on: Callable[[str], Launch]) -> Answer:
    card, advice, is_wrong = machine.gpu_in_use, ("", ""), False
    if "gpu" in info.devices and card is None:
        advice = remedies.no_card_offered(info, machine)
    elif "gpu" in info.devices and card is not None:
        if (on_card := launch_on("gpu")).outcome == "right":
            precisions = prospect(info, card.capability or 0).precisions or [info.precisions[0]]
            return Answer(True, "gpu", precisions, on_card.error, "", "", wrong_numbers=False)
        advice, is_wrong = remedies.failed_on_card(info, on_card, machine), on_card.outcome == "wrong"
    if "cpu" not in info.devices or info.interpreted_on_cpu:
        return Answer(False, None, [], None, *advice, is_wrong)
    if (on_cpu := launch_on("cpu")).outcome == "right":
        return Answer(True, "cpu", list(info.precisions), on_cpu.error, *advice, is_wrong)
    advice = advice if is_wrong else remedies.failed_on_cpu(info, on_cpu)
    return Answer(False, None, [], None, *advice, is_wrong or on_cpu.outcome == "wrong")


def _at_once(machine: Machine) -> int:
    """So that no launch fails for want of what another holds."""
    room, card = machine.host.free_bytes, machine.gpu_in_use
    if card and card.is_exclusive:
        return 1
    if card:
        room = min(room, card.free_bytes or card.memory_bytes or room)
    return max(1, min(machine.host.cores, room // _WORKER_BYTES))


def answer_all(backends: Sequence[BackendInfo], machine: Machine, timeout: float, on_answer: Note) -> dict[str, Answer]:
    def answer_one(info: BackendInfo) -> Answer:
        found = answer(info, machine, partial(launch, pool, info))
        on_answer(info.name)
        return found

    with Pool(timeout, _at_once(machine)) as pool:  # the last back ends of the table take longest, so they start first
        pending = {info.name: pool.submit(answer_one, info) for info in reversed(backends)}
        return {info.name: pending[info.name].result() for info in backends}
