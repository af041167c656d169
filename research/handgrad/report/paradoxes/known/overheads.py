"""Paradoxes of what a call costs besides its arithmetic."""

from dataclasses import replace
from typing import Any

from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.noise import clearly_exceeds
from handgrad.report.language import Text
from handgrad.report.paradoxes import controls, surprise
from handgrad.report.paradoxes.probes import Fixture, Sampler, reading, timed
from handgrad.report.paradoxes.surprise import TWO_STEPS, Cause, Control, Evidence, Surprise, between, paradox


@paradox(
    "gpu-loses",
    Text("The GPU loses to the CPU", "Видеокарта оказывается медленнее процессора"),
    TWO_STEPS,
    (Text("GPU", "GPU"), Text("CPU", "CPU")),
)
def gpu_loses(evidence: Evidence) -> Surprise:
    """The GPU is slower than the CPU at a small size."""
    groups = surprise.alike(evidence.records, "device")
    for case in surprise.alike(evidence.records, "backend", "device", "precision"):  # also the best of each device
        groups.append([min(on_one, key=SweepRecord.median) for on_one in surprise.alike(case, "backend", "precision")])
    gpu, cpu = surprise.strongest(
        surprise.slower_pairs(groups, lambda slow, fast: (slow.device, fast.device) == ("gpu", "cpu"))
    )
    batches = controls.batches_to_merge(gpu)
    control = Control(controls.FIXED_COST, controls.merged(gpu.cell, batches), timed(cpu.cell), {"merged": batches})
    return between(gpu, cpu, [control] if batches > 1 else [])


_INTERCEPT = Cause(
    "intercept",
    controls.FIXED_COST.words,
    Text(
        "draw a line through the times at batch {twice} and {eightfold}, and take away its value at no rows",
        "проводим прямую через замеры на батчах {twice} и {eightfold} и вычитаем её свободный член",
    ),
)


def _stays_flat(small: SweepRecord, large: SweepRecord) -> bool:
    """Four times the rows or more, in less than one and a half times as long."""
    limit = [1.5 * 1.25 * sample for sample in small.samples("step")]
    return large.batch >= 4 * small.batch and clearly_exceeds(limit, large.samples("step"))


def _at_best_rate(record: SweepRecord, best: SweepRecord) -> list[float]:
    return [sample * record.batch / best.batch for sample in best.samples("step")]


def _falls_short(record: SweepRecord, best: SweepRecord) -> bool:
    return best.batch >= 4 * record.batch and clearly_exceeds(record.samples("step"), _at_best_rate(record, best))


@paradox(
    "flat-time",
    Text("Time stays flat as the batch grows", "Батч растёт, а время почти не меняется"),
    Text(
        "In {on}, a step takes {first_ms} ms at batch {first}, and {slow} ms at batch {last}. Throughput is highest at "
        "batch {best}, at whose rate {last} rows would take {fast} ms.",
        "В {on} итерация занимает {first_ms} мс на батче {first} и {slow} мс на батче {last}. Быстрее всего примеры "
        "обрабатываются на батче {best}; при такой скорости на батч {last} ушло бы {fast} мс.",
    ),
    (Text("batch {last}", "батч {last}"), Text("at the rate of batch {best}", "при скорости как на батче {best}")),
)
def flat_time(evidence: Evidence) -> Surprise:
    """A larger batch takes no longer, until the throughput saturates."""
    candidates = []
    for series in surprise.alike(evidence.records, "batch"):
        first = min(series, key=lambda record: record.batch)
        best = min(series, key=lambda record: record.median() / record.batch)
        candidates += [(first, last, best) for last in series if _stays_flat(first, last) and _falls_short(last, best)]
    first, last, best = surprise.strongest(candidates, lambda first, last, _: last.batch / first.batch)
    cell, fast = last.cell, last.batch / best.batch * timed(best.cell)
    twice, eightfold = (replace(cell, batch=factor * cell.batch) for factor in (2, 8))
    at_no_rows = 4 / 3 * timed(twice) - 1 / 3 * timed(eightfold)
    tests = [
        Control(controls.CALL_COST, controls.without_call_cost(cell), fast),
        Control(_INTERCEPT, timed(cell) - at_no_rows, fast, {"twice": twice.batch, "eightfold": eightfold.batch}),
    ]
    facts = {"first": first.batch, "first_ms": first.median(), "last": last.batch, "best": best.batch}
    return Surprise(cell, (last.samples("step"), _at_best_rate(last, best)), timed(cell), fast, tests, facts)


_SET_UP = Cause(
    "set-up",
    Text(
        "work that a process does once, such as compiling or loading code",
        "разовая подготовка: компиляция и загрузка кода",
    ),
    Text(
        "step on other arrays of the same shapes first, and then time the first call on these",
        "делаем прогрев на других массивах того же размера и только потом замеряем первый вызов",
    ),
)


def first_on_new_inputs(fixture: Fixture, is_warm: bool) -> Sampler:
    backend = fixture.backend if is_warm else fixture.unchecked

    def first_call() -> float:
        inputs = fixture.new_inputs()
        fixture.phases.wait(inputs.x)
        return fixture.one_call(lambda: backend.step(inputs, 0))

    if is_warm:
        first_call()
    return lambda count: [first_call() for _ in range(count)]


@paradox(
    "first-call",
    Text("The first call is far slower", "Первый вызов намного дольше остальных"),
    Text(
        "In {on}, the first step took {slow} ms, and a later one takes {fast} ms.",
        "В {on} первая итерация заняла {slow} мс, а последующие занимают по {fast} мс.",
    ),
    (Text("first call", "первый вызов"), Text("later calls", "последующие вызовы")),
)
def first_call(evidence: Evidence) -> Surprise:
    """The first call is far slower than the rest."""
    record = evidence.strongest(
        lambda r: (r.first_call_ms or 0) >= max(10, 10 * max(r.samples("step"))),
        lambda r: (r.first_call_ms or 0) / r.median(),
    )
    cell = record.cell
    control = Control(_SET_UP, reading(first_on_new_inputs, cell, True), timed(cell))
    cold = reading(first_on_new_inputs, cell, False, in_new_process=True)
    return Surprise(cell, ([record.first_call_ms or 0.0], record.samples("step")), cold, timed(cell), [control])


_QUEUED = Cause(
    "queued",
    Text("work that is still queued when the call returns", "асинхронное выполнение"),
    Text("wait for the result before the clock stops", "дожидаемся результата, прежде чем остановить таймер"),
)


def single_calls(fixture: Fixture, waits: bool) -> Sampler:
    step = fixture.backend.phases(fixture.new_inputs(), None).step
    fixture.one_call(step)
    return lambda count: [fixture.one_call(step, waits) for _ in range(count)]


@paradox(
    "no-synchronise",
    Text("Timing without a synchronise shows too little", "Замер без синхронизации занижает время"),
    Text(
        "In {on}, a step takes {slow} ms, and a clock around one call shows {fast} ms.",
        "В {on} итерация занимает {slow} мс, а таймер, остановленный сразу после вызова, показывает {fast} мс.",
    ),
    (Text("step", "итерация"), Text("a clock around one call", "замер без синхронизации")),
)
def no_synchronise(evidence: Evidence) -> Surprise:
    """A clock around the call alone shows far too little."""
    cell = evidence.strongest(lambda r: r.backend.startswith("jax") or r.device == "gpu", SweepRecord.median).cell
    control = Control(_QUEUED, timed(cell), reading(single_calls, cell, True))
    return evidence.probe(cell, timed(cell), reading(single_calls, cell, False), [control], times=2)


_COPY = Cause(
    "copy",
    Text("copying x from the host's memory", "копирование x из оперативной памяти в видеопамять"),
    Text("take away the time of that copy alone", "вычитаем время самого копирования"),
)


def feeding(fixture: Fixture, copies: bool, steps: bool) -> Sampler:
    backend, inputs = fixture.backend, fixture.new_inputs()

    def call() -> Any:
        x = backend.convert(fixture.case.x, backend.precision.operand, fixture.case.x) if copies else inputs.x
        return backend.step(replace(inputs, x=x), 0) if steps else x

    return fixture.repeating(call)


@paradox(
    "copy-to-card",
    Text(
        "Feeding the GPU outweighs the step", "Копирование данных на видеокарту занимает больше времени, чем вычисления"
    ),
    Text(
        "In {on}, a step takes {fast} ms when x is on the GPU, and {slow} ms when it starts in the host's memory.",
        "В {on} итерация занимает {fast} мс, если x уже лежит в видеопамяти, и {slow} мс, если его нужно туда "
        "скопировать.",
    ),
    (Text("x from the host", "с копированием x"), Text("x on the GPU", "x в видеопамяти")),
)
def copy_to_gpu(evidence: Evidence) -> Surprise:
    """Bringing the batch to the GPU takes longer than the step."""
    cell = evidence.strongest(lambda r: r.device == "gpu", lambda r: r.batch * r.n / r.median()).cell
    fed, resident = (reading(feeding, cell, copies, True) for copies in (True, False))
    control = Control(_COPY, fed - reading(feeding, cell, True, False), resident)
    return evidence.probe(cell, fed, resident, [control], times=2)
