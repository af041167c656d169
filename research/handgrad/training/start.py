"""Where a run starts from: its options, its data and its back end, and the checkpoint if it resumes one."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from handgrad.backends import BACKENDS, Backend, open_backend
from handgrad.errors import HandgradError
from handgrad.system.hardware.claims import claim_gpus
from handgrad.training import feed
from handgrad.training.budget import Fit, fitted, pool_sized, unusable_options
from handgrad.training.data import Dataset, Schema
from handgrad.training.data.hashes import require_no_copies
from handgrad.training.display import Display
from handgrad.training.folder import DESCRIPTION, RunDescription, RunFolder
from handgrad.training.history import History, Plateau
from handgrad.training.mesh import DeviceMesh, ask_for_cpu_devices
from handgrad.training.migration import is_sampled, never_read, sampled_fingerprint
from handgrad.training.problem import Problem, as_input, pose, require_text_files
from handgrad.training.scaling import Scaling, fit_scaling
from handgrad.training.schedule import BatchIndices, Schedule
from handgrad.training.settings import FILES, FITTING, FIXED, OPTIONS, ROUNDING, flag, settled
from handgrad.training.stopping import require_one_end
from handgrad.vram.feeding import steps_per_call
from handgrad.vram.plan import MemoryPlan


@dataclass(frozen=True)
class Start:
    problem: Problem
    description: RunDescription
    engine: Backend
    mesh: DeviceMesh
    scaling: Scaling
    history: History
    checkpoint: RunFolder | None
    fit: Fit

    @property
    def schedule(self) -> Schedule:
        split, data, plan = self.problem.split, self.problem.data, self.fit.plan
        batch, seed = min(self.description.batch or 0, split.training), self.description.seed
        job = self.problem.net, batch, split.training
        streamed = steps_per_call(*job, replace(plan, streams=True))  # scores then round alike wherever the data is
        steps = steps_per_call(*job, plan) if self.mesh.device == "gpu" else streamed
        scored = self.fit.most_scored or plan.micro_batch or streamed * batch
        calls = steps, self.mesh.size, plan.micro_batch, scored, bool(data.test)
        return Schedule(split, len(data.validation.x) if data.validation else 0, batch, seed, *calls)

    def deliveries(
        self, schedule: Schedule, batches: Iterable[BatchIndices] | None = None, data: Dataset | None = None
    ) -> Generator[feed.Delivery, None, None]:
        """Delivers the rows for the rest of the run, or for `batches` of `data`, which defaults to the run's."""
        data, mesh, history = data or self.problem.data, self.mesh, self.history
        if batches is None:
            batches = schedule.batches(range(len(history.epochs), self.description.last_epoch), history.current.steps)
        if self.fit.plan.streams:
            return feed.streamed(data, mesh, batches, schedule.rows_per_call + mesh.size - 1, self.fit.plan.slots)
        return feed.resident(data, mesh, batches)


def prepare(
    given: Mapping[str, Any],
    resumed: RunFolder | None,
    processes: int,
    display: Display,
    plan: MemoryPlan | None = None,
) -> Start:
    """Options that are not given are those of the run in `resumed`. `plan` is taken if it fits."""
    saved = resumed.description()[0] if resumed and DESCRIPTION in resumed.files() else None
    checkpoint = resumed if resumed and resumed.has_checkpoint else None
    if resumed and not saved and resumed.files():
        raise HandgradError(f"{resumed.path} has {resumed.files()[0]} but no {DESCRIPTION}, so it cannot be resumed")
    options = {name: getattr(saved, name) for name in OPTIONS} if saved else {}
    options |= {name: value for name, value in given.items() if value is not None}
    if saved and saved.size:
        options["size"] = {**saved.size, **options["size"]}
    inputs = {name: as_input(name, options[name]) for name in FILES if options.get(name) is not None}
    if saved and saved.samples is None and "data" not in inputs:
        raise HandgradError("the saved run learnt from arrays; pass them again")
    if saved and is_sampled(saved.fingerprint):
        options["exclude"] = options["exclude"] or never_read(*inputs.values())
    settings = settled(options | {name: value if isinstance(value, Path) else None for name, value in inputs.items()})
    require_one_end(given, settings)
    settings = replace(settings, devices=settings.devices or processes)
    ask_for_cpu_devices((settings.devices or 1) // processes)
    if processes > 1 and settings.device != "cpu" and "gpu" in BACKENDS[settings.backend].devices:
        claim_gpus(max(1, (settings.devices or 1) // processes))
    # Format 1 chose the columns' roles by other rules, so its data is read by the schema that it stored.
    schema = Schema.from_json(saved.schema) if saved and "keys" not in saved.schema else None
    problem = pose(settings, inputs, display.note, schema)
    if not saved:
        require_text_files(given, problem.data)
        require_no_copies(problem.data)
    elif len(saved.fingerprint.split()) > len(problem.data.parts) and not problem.data.test:
        raise HandgradError("the saved run had a test set or a validation set, which is missing; pass it again")
    elif is_sampled(saved.fingerprint):
        sampled = " ".join(sampled_fingerprint(part, saved.schema) for part in problem.data.parts)
        saved = replace(saved, fingerprint=problem.fingerprint) if sampled == saved.fingerprint else saved
    with pool_sized(problem, problem.settings, processes):
        engine = open_backend(settings.backend, problem.net, settings.precision, settings.device)
        mesh = DeviceMesh(settings.backend, engine.device, settings.devices or 1, processes)
    settings = replace(problem.settings, precision=engine.precision.name, device=engine.device)
    if (batch := settings.batch or 0) % mesh.size:
        raise HandgradError(f"{mesh.size} devices cannot share a batch of {batch}; use {batch + -batch % mesh.size}")
    for name, fault in unusable_options(settings, mesh).items():
        if given.get(name) is not None:
            raise HandgradError(fault)
        display.note(f"The saved run's {flag(name)} does not go with these options, so it is dropped.")
        settings = replace(settings, **dict[str, Any]({name: None}))
    description = RunDescription(
        **vars(settings),
        schema=saved.schema if saved and schema else problem.data.schema.as_json(),
        fingerprint=problem.fingerprint,
        network_digest=problem.net.digest,
        formula=problem.net.stored_formula() if problem.net.family == "own" else None,
    )
    if saved:
        _require_same_run(saved, description, display)
    is_alike = saved and all(getattr(saved, name) == getattr(settings, name) for name in (*ROUNDING, *FITTING))
    fit = fitted(problem, settings, mesh, saved.plan if saved and is_alike else plan, display)
    description = replace(description, plan=fit.plan)
    if saved and replace(saved.plan, streams=fit.plan.streams) != fit.plan:
        display.note(f"The saved run's plan was: {saved.plan}. The new plan will round differently.")
    if checkpoint:
        history, scaling = checkpoint.history(), checkpoint.scaling(problem.net)
        if settings.last_epoch < len(history.epochs) + bool(history.current.steps):
            end = flag("epochs" if settings.epochs else "max_epochs")
            raise HandgradError(f"the saved run is already past {end} {settings.last_epoch}")
    else:
        history = History(plateau=Plateau(settings.patience) if settings.patience else None)
        scaling = fit_scaling(problem, engine.precision, display)
    return Start(problem, description, engine, mesh, scaling, history, checkpoint, fit)


def _change_of_network(saved: RunDescription, wanted: RunDescription) -> str:
    had, has = ({"n": d.n, "m": d.m, "dropout": d.dropout, **(d.size or {})} for d in (saved, wanted))
    for name, size in had.items():
        if size is not None and size != has.get(name, size):
            return f"the saved run has {name} = {size}, not {has[name]}"
    return f"{wanted.network} does not compute what the saved run's network did"


def _require_same_run(saved: RunDescription, wanted: RunDescription, display: Display) -> None:
    remedy = "to start anew, choose another --out"
    if (saved.fingerprint, saved.schema) != (wanted.fingerprint, wanted.schema):
        raise HandgradError(f"the data is not what the saved run learnt from, or is read another way; {remedy}")
    if saved.network_digest and wanted.network_digest:
        if saved.network_digest != wanted.network_digest:
            raise HandgradError(f"{_change_of_network(saved, wanted)}; {remedy}")
        saved = replace(saved, network=wanted.network, m=wanted.m, dropout=wanted.dropout)  # the digest covers these
    if saved.schedule == "cosine" and saved.epochs != wanted.epochs:
        raise HandgradError(f"the saved run's cosine schedule ends at --epochs {saved.epochs}; {remedy}")
    for name in (*FIXED, *ROUNDING):
        if (before := getattr(saved, name)) != (now := getattr(wanted, name)):
            change = f"{name if name == 'network' else flag(name)} {'unset' if before is None else before}, not {now}"
            if name in FIXED:
                raise HandgradError(f"the saved run has {change}; {remedy}")
            display.note(f"The saved run had {change}, so it will now round differently.")
