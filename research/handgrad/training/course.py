"""How a run will go through its data, and the words that say so."""

from collections.abc import Generator, Iterable
from dataclasses import replace

from handgrad.system.hardware.host import gibibytes
from handgrad.system.words import count
from handgrad.training import feed
from handgrad.training.display import Display
from handgrad.training.order import BatchIndices, Schedule
from handgrad.training.start import Start
from handgrad.vram.amounts import in_gib
from handgrad.vram.feeding import steps_at_once


def schedule_of(start: Start) -> Schedule:
    problem, plan = start.problem, start.fit.plan
    batch = min(start.description.batch or 0, problem.split.training)
    at_once = 1 if plan.splits else steps_at_once(problem.net, batch)
    test_rows = len(problem.data.test.x) if problem.data.test else 0
    seed, devices = start.description.seed, start.mesh.size
    return Schedule(problem.split, test_rows, batch, seed, at_once, devices, plan.micro_batch, start.fit.most_scored)


def deliveries_of(
    start: Start, schedule: Schedule, orders: Iterable[BatchIndices] | None = None
) -> Generator[feed.Delivery, None, None]:
    """Delivers the rows for the rest of the run, or for `orders`, which must not ask for the test set."""
    data, mesh, history = start.problem.data, start.mesh, start.history
    if orders is None:
        orders = schedule.orders(range(len(history.epochs), start.description.epochs), history.current.steps)
    else:
        data = replace(data, test=None)
    if start.fit.plan.streams:
        return feed.streamed(data, mesh, orders, schedule.rows_per_call + mesh.size - 1, start.fit.plan.slots)
    return feed.resident(data, mesh, orders)


def announce(start: Start, schedule: Schedule, display: Display) -> None:
    problem, settings, history, fit = start.problem, start.description, start.history, start.fit
    device = start.mesh.device.upper()
    place = count(start.mesh.size, f"{device} device") if start.mesh.size > 1 else f"the {device}"
    display.note(
        f"Training {problem.net} on {count(problem.split.training, 'row')}, and scoring it on "
        f"{count(schedule.scored_rows, f'{schedule.scored_set} row')}: {settings.backend} in {settings.precision} on "
        f"{place}, {settings.optimizer} with a learning rate of {settings.lr:g}, batch {schedule.batch:,}."
    )
    if start.mesh.device == "gpu":
        size = gibibytes(feed.stored_bytes(problem.data))
        display.note(f"The data, {size}, {'is streamed to' if fit.plan.streams else 'stays on'} the GPU.")
    if fit.budget and fit.predicted:
        rehearsal = ", as it would be on a GPU" if start.mesh.device == "cpu" else ""
        display.note(f"The plan for {in_gib(fit.budget)}{rehearsal}: {fit.plan}. It needs {in_gib(fit.predicted)}.")
    elif fit.plan.splits:
        display.note(f"The plan: {fit.plan}.")
    if start.checkpoint:
        epochs, steps = count(len(history.epochs), "epoch"), count(history.current.steps, "step")
        display.note(f"Resuming after {epochs} and {steps}.")
