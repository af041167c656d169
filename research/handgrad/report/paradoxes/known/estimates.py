"""Paradoxes of a time that differs from what the counts of arithmetic and of bytes predict."""

import math
import statistics
from collections.abc import Callable
from dataclasses import replace

from handgrad.backends import BACKENDS
from handgrad.bench.config import Cell
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.noise import clearly_exceeds, ratio
from handgrad.bench.timing.sampling import in_turn
from handgrad.compiler.cost import step_cost
from handgrad.model import PRECISIONS
from handgrad.report.language import Text
from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.probes import Fixture, Reading, Sampler, reading, timed
from handgrad.report.paradoxes.surprise import Cause, Control, Evidence, NotSeenError, Surprise, between, paradox

_PAST_ANY_CACHE = 2**29  # bytes


def _has_tf32(record: SweepRecord) -> bool:
    return record.device == "gpu" and float(record.hardware.get("capability") or 0) >= 8


def large_sum(fixture: Fixture) -> Sampler:
    piece = fixture.random(2**20)
    return fixture.repeating(piece.repeat(_PAST_ANY_CACHE // piece.nbytes).sum)


def _memory_time(cell: Cell, nbytes: int) -> Reading:
    """The time to read that many bytes from the device's main memory."""
    return nbytes / _PAST_ANY_CACHE * reading(large_sum, replace(controls.library(cell, "torch"), precision="fp32"))


_ROUND = 64
_ALIGNMENT = Cause(
    "alignment",
    Text("a width that is not round", "невыровненный размер слоя"),
    Text(
        "interpolate between the round widths n = {below} and n = {above}",
        "интерполируем время между выровненными размерами n = {below} и n = {above}",
    ),
)


def _is_odd_and_smaller(slow: SweepRecord, fast: SweepRecord) -> bool:
    return _ROUND < slow.n < fast.n and slow.n % _ROUND != 0 and fast.n % _ROUND == 0


@paradox(
    "odd-width",
    Text(
        "A smaller width is slower than a larger round one",
        "Меньший слой работает медленнее, чем больший, но выровненный",
    ),
    Text(
        "In {on}, a step takes {slow} ms at n = {odd}, and {fast} ms at n = {larger}.",
        "В {on} итерация занимает {slow} мс при n = {odd} и {fast} мс при n = {larger}.",
    ),
    (Text("n = {odd}", "n = {odd}"), Text("n = {larger}", "n = {larger}")),
)
def odd_width(evidence: Evidence) -> Surprise:
    """A smaller width that is not round is slower than a larger one that is.

    The control uses neither of the two widths, or it would only repeat the observation.
    """
    odd, larger = evidence.slower_pair("n", _is_odd_and_smaller)
    unit = math.lcm(2 * _ROUND if odd.n > 2 * _ROUND else _ROUND, odd.m or 1)  # then a layer of n/16 is aligned too
    below, tests = odd.n // unit * unit, []
    if below:
        above = below + unit * (2 if below + unit == larger.n else 1)
        low, high = (timed(replace(odd.cell, n=n)) for n in (below, above))
        in_between = low - (odd.n - below) / (above - below) * (low - high)
        tests.append(Control(_ALIGNMENT, in_between, timed(larger.cell), {"below": below, "above": above}))
    return between(odd, larger, tests, odd=odd.n, larger=larger.n)


_THIN_UNITS = 8
_MEMORY = Cause(
    "memory",
    Text("reading the inputs from memory", "чтение входных данных из памяти"),
    Text("take away the time of one such read", "вычитаем время однократного чтения этих данных"),
)


def _is_thin(record: SweepRecord) -> bool:
    """Its matmuls come to less than those of a layer of so many units, forward and backward."""
    cost = step_cost(record.cell.net, record.batch, PRECISIONS["fp32"])
    return cost.matmul_flops < 4 * record.batch * record.n * _THIN_UNITS


@paradox(
    "idle-tensor-cores",
    Text("Tensor cores do not speed up the step", "Тензорные ядра не дают ускорения"),
    Text(
        "TF32 makes a large matmul {gain} times as fast as fp32, which would take this step from {plain} ms to "
        "{fast} ms. In {on} it takes {slow} ms.",
        "В формате TF32 большие матрицы перемножаются в {gain:раз/раза/раз} быстрее, чем в fp32, так что итерация "
        "должна была бы сократиться с {plain} до {fast} мс. На деле в {on} она занимает {slow} мс.",
    ),
    (Text("step in TF32", "итерация в TF32"), Text("at the matmul's gain", "ожидаемое время")),
)
def idle_tensor_cores(evidence: Evidence) -> Surprise:
    """Tensor cores do nothing for the networks that have no large matmul. TF32 against fp32 changes only them."""
    record = evidence.strongest(
        lambda r: _has_tf32(r) and "tf32" in BACKENDS[r.backend].precisions and _is_thin(r),
        lambda r: r.batch * r.n / r.median(),
    )
    plain, cell = (replace(record.cell, precision=name) for name in ("fp32", "tf32"))
    rates = [controls.matmul_time(each, 1, "torch") for each in (plain, cell)]
    matmul, on_tensor_cores, step, step_in_tf32 = evidence.measure([*rates, timed(plain), timed(cell)])
    found = ratio(matmul, on_tensor_cores)
    if found.is_swallowed or not clearly_exceeds(matmul, on_tensor_cores) or clearly_exceeds(step, step_in_tf32):
        raise NotSeenError
    gain = found.value
    hoped = 1 / gain * timed(plain)
    tests = [
        Control(_MEMORY, timed(cell) - _memory_time(cell, 4 * cell.batch * cell.n), hoped),
        Control(controls.CALL_COST, controls.without_call_cost(cell), hoped),
    ]
    facts = {"gain": gain, "plain": statistics.median(step)}
    return Surprise(cell, (step_in_tf32, [ms / gain for ms in step]), timed(cell), hoped, tests, facts)


_NO_DX = Cause(
    "no-gradient-of-x",
    Text(
        "the gradient of x, which training does not compute", "то, что градиент по входу x при обучении не вычисляется"
    ),
    Text("ask autograd for the gradient of x too", "запрашиваем у autograd ещё и градиент по x"),
)


def backward_to_x(fixture: Fixture) -> Sampler:
    import torch

    from handgrad.backends.baselines.torch import TorchBackend

    backend = fixture.backend
    assert isinstance(backend, TorchBackend)
    with backend.settings():
        params, x, *rest = backend.arguments(fixture.new_inputs(), None)
        loss = backend.loss_function(len(x))(params, x.requires_grad_(), *rest)
    return fixture.repeating(lambda: torch.autograd.grad(loss, [x, *params.values()], retain_graph=True))


def _sides(record: SweepRecord) -> list[list[float]]:
    return [[2 * sample for sample in record.samples("forward")], record.samples("backward")]


def _is_short(record: SweepRecord) -> bool:
    return clearly_exceeds(*_sides(record))


def _is_not_twice(record: SweepRecord) -> bool:
    return _is_short(record) or clearly_exceeds(*_sides(record)[::-1])


@paradox(
    "backward-ratio",
    Text("Backward is not twice forward", "Обратный ход не вдвое дольше прямого"),
    Text(
        "In {on}, forward takes {forward} ms, and backward takes {backward} ms.",
        "По числу матричных умножений обратный ход должен быть вдвое дольше прямого. Однако в {on} прямой ход "
        "занимает {forward} мс, а обратный — {backward} мс.",
    ),
    (Text("{longer}", "{longer}"), Text("{shorter}", "{shorter}")),
)
def backward_ratio(evidence: Evidence) -> Surprise:
    """Backward does not take twice as long as forward, as the usual count of matmuls says.

    `torch` is preferred, since only there can the gradient of x be switched on; and the longest step.
    """
    has_torch = any(r.backend == "torch" and _is_not_twice(r) for r in evidence.records)
    record = evidence.strongest(lambda r: _is_not_twice(r) and (r.backend == "torch") == has_torch, SweepRecord.median)
    cell, is_short = record.cell, _is_short(record)

    def both(time: Callable[[Cell, str], Reading]) -> tuple[Reading, Reading]:
        forwards, backward = 2 * time(cell, "forward"), time(cell, "backward")
        return (forwards, backward) if is_short else (backward, forwards)

    slow, fast = both(timed)
    tests = [Control(controls.CALL_COST, *both(controls.without_call_cost))]
    if is_short and record.backend == "torch" and "x" not in cell.net.differentiable:
        tests.insert(0, Control(_NO_DX, slow, reading(backward_to_x, cell)))
    if cell.net.dropout_sites:
        tests.append(Control(controls.DROPOUT, *both(controls.without_dropout)))
    longer, shorter = ("2 × forward", "backward") if is_short else ("backward", "2 × forward")
    facts = {phase: record.median(phase) for phase in ("forward", "backward")} | {"longer": longer, "shorter": shorter}
    return Surprise(cell, _sides(record) if is_short else _sides(record)[::-1], slow, fast, tests, facts)


_DEFAULT = Cause(
    "default-accuracy",
    Text("JAX's default accuracy, which allows TF32", "то, что JAX по умолчанию умножает матрицы в TF32"),
    Text(
        "ask JAX for the highest accuracy, as handgrad does in fp32",
        "включаем в JAX полную точность, как это делает handgrad в режиме fp32",
    ),
)


@paradox(
    "hidden-tf32",
    Text("“fp32” is faster in JAX than in PyTorch", "В «fp32» JAX быстрее, чем PyTorch"),
    Text(
        "At the rate of a plain a @ b on large fp32 arrays, this step's arithmetic takes {slow} ms in PyTorch, and "
        "{fast} ms in JAX.",
        "Если судить по скорости обычного a @ b на больших матрицах fp32, вычисления одной итерации занимают {slow} "
        "мс в PyTorch и {fast} мс в JAX.",
    ),
    (Text("PyTorch", "PyTorch"), Text("JAX", "JAX")),
)
def hidden_tf32(evidence: Evidence) -> Surprise:
    """A matmul of fp32 arrays is faster in JAX than in PyTorch, since JAX does not keep to fp32 unless asked."""
    record = evidence.strongest(_has_tf32, lambda r: r.step_flops or 0)
    cell, flops = replace(record.cell, precision="fp32"), record.step_flops or 1
    true = controls.matmul_time(cell, flops, "torch")
    control = Control(_DEFAULT, true, controls.matmul_time(cell, flops, "jax"))
    return evidence.probe(cell, true, controls.matmul_time(cell, flops, "jax", as_asked=False), [control])


_MOST_COPIES = 256
_CACHE = Cause(
    "cache",
    Text(
        "inputs and buffers that stay in cache from one call to the next",
        "то, что данные и буферы остаются в кэше между вызовами",
    ),
    Text(
        "take turns on {copies} copies of them",
        "перебираем по кругу {copies:набор/набора/наборов} данных, чтобы они не помещались в кэш",
    ),
)


def on_many_copies(fixture: Fixture, copies: int) -> Sampler:
    steps = [fixture.backend.phases(fixture.new_inputs(), None).step for _ in range(copies)]
    for step in steps:
        fixture.one_call(step)
    return fixture.repeating(in_turn(steps))


@paradox(
    "cached-input",
    Text("A step outruns the memory", "Итерация идёт быстрее, чем позволяет пропускная способность памяти"),
    Text(
        "In {on}, a step takes {fast} ms. It must move {megabytes} MB, which takes {slow} ms at the rate of a sum over "
        "a large array.",
        "В {on} итерация занимает {fast} мс. При этом она читает и пишет не меньше {megabytes} МБ, а на такой объём "
        "при измеренной пропускной способности памяти нужно {slow} мс.",
    ),
    (Text("its bytes from memory", "чтение из памяти"), Text("step", "итерация")),
)
def cached_input(evidence: Evidence) -> Surprise:
    """A step ends sooner than its inputs could be read from memory."""
    record = evidence.strongest(
        lambda r: _PAST_ANY_CACHE / _MOST_COPIES <= (r.step_bytes or 0) < _PAST_ANY_CACHE,
        lambda r: (r.step_bytes or 0) / r.median(),
    )
    cell, nbytes = record.cell, record.step_bytes or 1
    read, copies = _memory_time(cell, nbytes), math.ceil(_PAST_ANY_CACHE / nbytes)
    control = Control(_CACHE, read, reading(on_many_copies, cell, copies), {"copies": copies})
    return evidence.probe(cell, read, timed(cell), [control], megabytes=nbytes / 1e6)
