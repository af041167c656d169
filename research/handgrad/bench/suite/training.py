"""Times whole training steps: `train` itself, in turns with the loops that a JAX or a PyTorch user would write."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from handgrad.bench.check.schedule import Runner, Subject
from handgrad.bench.config import cell_of
from handgrad.bench.pool import Fields, ProgressBar, no_progress, outcome
from handgrad.bench.suite import loops
from handgrad.bench.suite.entries import Contender, steps_within
from handgrad.bench.suite.record import SuiteRecord
from handgrad.bench.suite.run import worker_environment
from handgrad.bench.suite.task import Task
from handgrad.bench.timing.timer import Entrant, Timer, is_crowded_out
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.hardware.host import cpu_count, free_memory, require_memory
from handgrad.system.words import Note

# An epoch is shorter than _MOST_STEPS if it would pass one of these.
_EPOCH_SECONDS, _EPOCH_BYTES = {"gpu": 0.1, "cpu": 0.3}, 2**29
_FEWEST_STEPS, _MOST_STEPS = 8, 256
_PROCESS_BYTES = 2**30
_PARAMETER_BYTES = 48  # a weight, its moments and its gradient take 18, in a pool that grows by doubling
_CURVE_BOUND = 0.2  # of the first epoch's loss. The loops shuffle differently, so their losses are not equal


def task_of(subject: Subject, runner: Runner, folder: Path) -> Task:
    net, batch, seconds = subject.net, subject.batch, _EPOCH_SECONDS[runner.device]
    steps = min(steps_within(seconds, net, batch, runner), _EPOCH_BYTES // (4 * batch * net.n), _MOST_STEPS)
    return Task(net, batch, max(steps, _FEWEST_STEPS), folder)


def _waves(tasks: Sequence[Task], workers_each: int, device: str) -> Iterator[list[int]]:
    """A loop keeps its process from its start to its last turn. The cases of a wave are started together."""
    gpu = find_gpu() if device == "gpu" else None
    room = min(free_memory(), gpu.memory_bytes) if gpu else free_memory()
    wave, used = list[int](), 0
    for case, task in enumerate(tasks):
        needed = workers_each * (_PROCESS_BYTES + task.data_bytes + _PARAMETER_BYTES * task.net.parameter_count)
        if wave and (used + needed > room or len(wave) * workers_each >= cpu_count()):
            yield wave
            wave, used = [], 0
        wave, used = [*wave, case], used + needed
    yield wave


def against_curve(fields: Fields, reference: Fields) -> Fields:
    """All start from the same weights, so each epoch's loss must be near that of the plain JAX loop."""
    if fields["status"] != "ok" or reference["status"] != "ok" or fields is reference:
        return fields
    losses, wanted = fields["losses"], reference["losses"]
    error = max(abs(loss - other) for loss, other in zip(losses, wanted, strict=True)) / abs(wanted[0])
    if error > _CURVE_BOUND:
        reason = f"its epochs' losses are {loops.listed(losses)}, and the JAX loop's are {loops.listed(wanted)}"
        return {"status": "failed", "reason": reason}
    return fields | {"max_error": error, "error_bound": _CURVE_BOUND}


def run_training(
    subjects: Sequence[Subject],
    contenders: Sequence[Contender],
    timeout: float,
    note: Note = lambda _: None,
    progress: ProgressBar = no_progress,
) -> Iterator[SuiteRecord]:
    """Yields one record for each contender in each case. The last contender must be the JAX loop."""
    runner = contenders[0].runner
    environment = worker_environment(runner.device)

    def entrant_of(case: int, contender: Contender) -> Entrant:
        cell = cell_of(tasks[case].net, tasks[case].batch, contender.runner)
        worker = pool.worker(environment, name=(case, contender))
        return Entrant(cell, worker, loops.prepare, lambda: (tasks[case],), has_its_memory=True)

    def start(case: int, entrant: Entrant) -> Fields:
        entrant.worker.call(loops.import_libraries, entrant.cell)  # while the data is being drawn
        saved[case].result()
        return entrant.worker.call(loops.check, entrant.cell, tasks[case])

    def check(case: int, entrant: Entrant) -> Fields:
        if (fields := outcome(start, case, entrant))["status"] != "ok":
            entrant.worker.close()
        advance(f"{entrant.cell.net}, {entrant.cell.backend}: check {fields['status']}")
        return fields

    with (
        tempfile.TemporaryDirectory(prefix="handgrad-") as folder,
        progress("Checking, then timing the training", 2 * len(subjects) * len(contenders)) as advance,
        Timer(timeout, note, at_once=cpu_count()) as pool,
        pool.alone(runner.device),
    ):
        tasks = [task_of(subject, runner, Path(folder, str(case))) for case, subject in enumerate(subjects)]
        for task in tasks:
            require_memory(task.data_bytes + 16 * task.net.parameter_count, f"training {task.net}")
        for wave in _waves(tasks, len(contenders), runner.device):
            saved = {case: pool.submit(tasks[case].save) for case in wave}
            rows = {case: [entrant_of(case, contender) for contender in contenders] for case in wave}
            checking = {each: pool.submit(check, case, each) for case, row in rows.items() for each in row}
            checks = {each: future.result() for each, future in checking.items()}
            for case, row in rows.items():
                passed = [each for each in row if checks[each]["status"] == "ok" or is_crowded_out(checks[each])]
                results = checks | pool.time_in_turns(passed)
                shared = {"shape": subjects[case].size, "way": "train", "steps_per_call": tasks[case].steps}
                for each in row:
                    each.worker.close()
                    fields = against_curve(results[each], results[row[-1]])
                    advance(f"{each.cell.net}, {each.cell.backend}: timing {fields['status']}")
                    yield SuiteRecord.of(each.cell, fields | shared)
                tasks[case].remove()
