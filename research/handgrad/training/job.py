"""`train`: one run, from its options to its folder."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from handgrad.backends import out_of_memory_as_error
from handgrad.errors import HandgradError, finite_number
from handgrad.model import Network
from handgrad.system.folders import alone_in, replace_file, set_aside
from handgrad.system.hardware.host import gibibytes
from handgrad.system.watchdog import watchdog
from handgrad.system.words import count
from handgrad.training.display import Display
from handgrad.training.feed import Delivery, stored_bytes
from handgrad.training.folder import PICTURE, RunFolder
from handgrad.training.history import History
from handgrad.training.loop import TrainingLoop
from handgrad.training.mesh import agree, join_processes
from handgrad.training.problem import options_of
from handgrad.training.scores import Scores, ScoreSums, baseline_of, confused_classes
from handgrad.training.settings import FIXED, ROUNDING
from handgrad.training.start import Start, prepare
from handgrad.training.trainer import Trainer, trainer_of
from handgrad.training.update import State, Weights
from handgrad.vram.amounts import in_gib

OnEpoch = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class TrainingResult:
    """The scores are those of the weights of `kept_epoch`, on the rows that `scored_on` names.

    The baseline always answers `baseline_class`, which is the commonest among the training rows, or else their mean.
    """

    network: str
    loss: float
    accuracy: float | None  # from 0 to 1
    rmse: float | None
    r2: float | None
    baseline_accuracy: float | None
    baseline_class: str | None
    baseline_rmse: float | None
    scored_on: str
    epochs_scored_on: str  # the rows of the scores in `history`: "validation" or "training"
    epochs: int
    kept_epoch: int
    stopped_by: str  # the option that ended the run: "epochs", "patience" or "max_epochs"
    rows: int
    training_rows: int
    scored_rows: int
    features: int
    classes: list[str] | None
    batch: int
    streamed: bool
    plan: dict[str, Any]
    folder: str
    confusion: list[list[int]] | None = field(repr=False)  # [true class][predicted class], for up to 100 classes
    history: list[dict[str, Any]] = field(repr=False)  # the rows of curve.csv
    params: dict[str, np.ndarray] = field(repr=False)


def train(
    net: Network | str | int | os.PathLike[str],
    data: Any = None,
    labels: Any = None,
    *,
    out: str | os.PathLike[str] = "run",
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    coordinator: str | None = None,
    processes: int | None = None,
    rank: int | None = None,
    timeout: float | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Any,
) -> TrainingResult:
    """Trains `net` on `data`, or on synthetic data, and saves the run in the folder `out`.

    `net` is a network, or its name on the command line, whose open sizes then come from the data. `data`, `labels`,
    `test` and `test_labels` are paths, DataFrames, Series or arrays.

    The options are the flags of `handgrad train`, with `_` for `-`, such as `epochs`, `batch`, `lr`, `backend` and
    `target`. `quiet` hides the progress, and what was done to the data.
    With `timeout`, the whole process is ended if the steps make no progress for that many seconds.
    `on_epoch` is called after each epoch, with that epoch's row of the history. An exception from it ends the run.
    """
    if not isinstance(out, str | os.PathLike):
        raise HandgradError(f"out must be a path, not {out!r}")
    if resume and overwrite:
        raise HandgradError("--resume continues a run and --overwrite starts anew, so give only one")
    if timeout is not None and finite_number("timeout", timeout) <= 0:
        raise HandgradError(f"timeout must be above 0, not {timeout}")
    if on_epoch is not None and not callable(on_epoch):
        raise HandgradError(f"on_epoch must be a function of an epoch's row of the history, not {on_epoch!r}")
    given = {name: value for name, value in options_of(net).items() if value is not None}
    if twice := [name for name, value in given.items() if options.get(name) not in (None, value)]:
        raise HandgradError(f"{twice[0]} = {options[twice[0]]!r} contradicts {net}")
    processes, rank = join_processes(coordinator, processes, rank)
    folder, display = RunFolder(Path(out)), Display(quiet or rank > 0)
    with contextlib.ExitStack() as stack:
        try:
            if resume and not folder.files():
                raise HandgradError(f"{folder.path} has no run to resume; correct --out, or leave out --resume")
            if rank == 0:
                stack.enter_context(alone_in(folder.path, "run"))
                if (files := folder.files()) and not (resume or overwrite):
                    raise HandgradError(
                        f"{folder.path} already has {files[0]}; continue it with --resume, move that run aside with "
                        "--overwrite, or choose another --out"
                    )
            options |= given | {"data": data, "labels": labels}
            start = prepare(options, folder if resume else None, processes, display)
        except HandgradError:
            agree(processes, None)
            raise
        alike = (*FIXED, *ROUNDING, "epochs", "max_epochs", "fingerprint", "network_digest", "plan")
        shared = [getattr(start.description, name) for name in alike]
        agree(processes, repr([shared, start.history.steps, len(start.history.epochs)]))
        if rank == 0 and overwrite and (earlier := set_aside(folder.files(), folder.path)):
            display.note(f"The run that was there has moved to {earlier}")
        hung = f"handgrad: training hung for {timeout} s, at the places above; --resume continues from a checkpoint"
        progress = stack.enter_context(watchdog(timeout, hung))
        with out_of_memory_as_error(start.problem.net, start.description.batch or 0):
            result = _run(start, folder, rank == 0, display, progress, on_epoch)
        agree(processes, "the end")
    return result


def _run(
    start: Start,
    folder: RunFolder,
    writes: bool,
    display: Display,
    progress: Callable[[], None],
    on_epoch: OnEpoch | None,
) -> TrainingResult:
    problem, settings, mesh, history = start.problem, start.description, start.mesh, start.history
    schedule = start.schedule
    _announce(start, display)
    describe = functools.cache(lambda: folder.describe(settings, start.scaling))

    def save(state: Any, best: Weights | None) -> State:
        whole = trainer.whole(state)
        history.require_finite(whole.params.values())
        try:
            if writes:
                describe()
                folder.save(whole.params, whole.optimizer, history, best)
        except OSError as error:
            kept = "--resume will use its last checkpoint" if folder.has_checkpoint else "it has no checkpoint"
            raise OSError(f"cannot save the run in {folder.path}: {error.strerror or error}; {kept}") from None
        return whole

    def watched() -> Iterator[Delivery]:
        for delivery in deliveries:
            progress()
            yield delivery

    if writes:
        folder.tidy()
    trainer, deliveries = trainer_of(start), start.deliveries(schedule)
    net, data = problem.net, problem.data
    sums = ScoreSums(net.target == "labels", confused_classes(net), float(start.scaling.error_unit))
    with display.training(mesh, settings.epochs, schedule) as show, contextlib.closing(deliveries):
        loop = TrainingLoop(
            schedule,
            trainer,
            trainer.first_state(),
            history,
            settings.precision == "fp16",
            sums,
            save,
            _also_calling(on_epoch, show, len(history.epochs)) if on_epoch else show,
            settings.save_every,
            stops_early=not settings.epochs,
            is_resident=not start.fit.plan.streams,
            best=start.checkpoint.best_weights(net) if start.checkpoint else None,
        )
        latest = loop.run(watched()).params
    params = {name: loop.best[name] if loop.best else np.array(latest[name]) for name in net.shapes}
    del loop, latest  # the kept weights take their place on the devices
    if writes:
        from handgrad.training.curve import curve_picture

        title = f"{problem.net}: {settings.optimizer}, learning rate {settings.lr:g}, batch {schedule.batch:,}"
        replace_file(folder.path / PICTURE, curve_picture(history, title, schedule.scored_set))
    x_mean, kept = np.asarray(start.scaling.x_fill), history.epochs[history.kept_epoch - 1]
    assert kept.loss is not None
    if data.test:
        scores, scored_on, rows = _tested(start, trainer, params, sums, progress), "test", len(data.test.x)
        baseline = baseline_of(net, data, problem.split, x_mean, data.test, rows, lambda places: places)
    else:
        scores, rows = Scores(kept.loss, kept.accuracy, kept.rmse, history.confusion), schedule.scored_rows
        scored_on = schedule.scored_set.replace("validation", "held-out")
        baseline = baseline_of(net, data, problem.split, x_mean, data.validation or data, rows, schedule.scored_at)
    classes = data.schema.classes
    return TrainingResult(
        network=str(net.name),
        **vars(scores),
        r2=baseline.r2(scores.rmse),
        baseline_accuracy=baseline.accuracy,
        baseline_class=classes[baseline.commonest] if classes and baseline.commonest is not None else None,
        baseline_rmse=baseline.rmse,
        scored_on=scored_on,
        epochs_scored_on=schedule.scored_set,
        epochs=len(history.epochs),
        kept_epoch=history.kept_epoch,
        stopped_by="epochs" if settings.epochs else "patience" if history.has_stalled else "max_epochs",
        rows=len(problem.data.x),
        training_rows=problem.split.training,
        scored_rows=rows,
        features=problem.net.n,
        classes=classes,
        batch=schedule.batch,
        streamed=settings.plan.streams,
        plan=vars(settings.plan),
        folder=str(folder.path),
        history=history.table(),
        params=params,
    )


def _also_calling(on_epoch: OnEpoch, show: Callable[[History], None], ended: int) -> Callable[[History], None]:
    def show_and_call(history: History) -> None:
        nonlocal ended
        show(history)
        if len(history.epochs) > ended:
            ended = len(history.epochs)
            on_epoch(history.epochs[-1].summary(ended))

    return show_and_call


def _tested(start: Start, trainer: Trainer, params: Weights, sums: ScoreSums, progress: Callable[[], None]) -> Scores:
    test, schedule, state = start.problem.data.test, start.schedule, trainer.holding(params)
    assert test
    with contextlib.closing(start.deliveries(schedule, schedule.testing(len(test.x)), test)) as deliveries:
        for indices, delivery in deliveries:
            progress()
            sums.add(jax.block_until_ready(trainer.score(state, delivery.result(), indices)), indices.count)
    if not math.isfinite((scores := sums.taken()).loss + (scores.rmse or 0)):
        raise HandgradError(
            f"the run is saved, but its loss on {test.origin} is not finite; look for a huge value there"
        )
    return scores


def _announce(start: Start, display: Display) -> None:
    problem, settings, history, fit = start.problem, start.description, start.history, start.fit
    schedule, device = start.schedule, start.mesh.device.upper()
    place = count(start.mesh.size, f"{device} device") if start.mesh.size > 1 else f"the {device}"
    display.note(
        f"Training {problem.net} on {count(problem.split.training, 'row')}, and scoring it on "
        f"{count(schedule.scored_rows, f'{schedule.scored_set} row')}: {settings.backend} in {settings.precision} on "
        f"{place}, {settings.optimizer} with a learning rate of {settings.lr:g}, batch {schedule.batch:,}."
    )
    if not settings.epochs:
        patience, cap = count(settings.patience or 0, "epoch"), count(settings.last_epoch, "epoch")
        display.note(
            f"It stops when the {schedule.scored_set} loss has not improved for {patience}, or after {cap}, and keeps "
            "the best weights." + " On a plateau, the learning rate is halved." * (settings.schedule == "plateau")
        )
    if settings.schedule == "cosine":
        display.note(f"The rate rises for {count(settings.warmup or 0, 'step')}, and then falls to 0 along a cosine.")
    if problem.data.test:
        display.note(f"The test set, {problem.data.test.origin}, is scored once, at the end.")
    if start.mesh.device == "gpu":
        size = gibibytes(stored_bytes(problem.data))
        display.note(f"The data, {size}, {'is streamed to' if fit.plan.streams else 'stays on'} the GPU.")
    if fit.budget and fit.predicted:
        rehearsal = ", as it would be on a GPU" if start.mesh.device == "cpu" else ""
        display.note(f"The plan for {in_gib(fit.budget)}{rehearsal}: {fit.plan}. It needs {in_gib(fit.predicted)}.")
    elif fit.plan.splits:
        display.note(f"The plan: {fit.plan}.")
    if start.checkpoint:
        epochs, steps = count(len(history.epochs), "epoch"), count(history.current.steps, "step")
        display.note(f"Resuming after {epochs} and {steps}.")
