"""What follows from the records. A sentence claims only what is past the noise."""

from collections.abc import Iterator, Sequence

from handgrad.backends import BACKENDS
from handgrad.bench.check.run import CheckRecord
from handgrad.bench.check.schedule import is_program
from handgrad.bench.timing.noise import ratio
from handgrad.bench.timing.record import TimingRecord
from handgrad.report import check_summary
from handgrad.report.assignment import five
from handgrad.report.language import Text, digits
from handgrad.report.noise_summary import interval
from handgrad.report.paradoxes.finding import ParadoxFinding
from handgrad.report.style import backend_label
from handgrad.report.timing_summary import arithmetic_ratio

_FASTER = Text(
    "{ratio} times as fast as {other} ({ms} ms; 95% interval {interval})",
    "в {ratio:раз/раза/раз} быстрее, чем {other} ({ms} мс; 95%-й доверительный интервал {interval})",
)
_SLOWER = Text(
    "{ratio} times slower than {other} ({ms} ms; 95% interval {interval})",
    "в {ratio:раз/раза/раз} медленнее, чем {other} ({ms} мс; 95%-й доверительный интервал {interval})",
)
_SOMEWHAT_FASTER = Text(
    "faster than {other} ({ms} ms), but the noise hides by how much",
    "быстрее, чем {other} ({ms} мс), но из-за разброса нельзя сказать, во сколько раз",
)
_SOMEWHAT_SLOWER = Text(
    "slower than {other} ({ms} ms), but the noise hides by how much",
    "медленнее, чем {other} ({ms} мс), но из-за разброса нельзя сказать, во сколько раз",
)
_LEVEL = Text(
    "within the noise of {other} ({ms} ms)",
    "из-за разброса нельзя сказать, быстрее это или медленнее, чем {other} ({ms} мс)",
)
_NOT_COMPARED = Text(
    "not compared with {other}, because other programs disturbed the timings",
    "сравнение ({other}) невозможно, так как замерам мешали другие программы",
)
_PRECISIONS_DIFFER = Text("the precisions differ ({ours} against {theirs})", "форматы чисел разные ({ours} и {theirs})")
_ARITHMETIC_DIFFERS = Text("it does {share} times the arithmetic", "при этом операций в {times} раза {more}")
_MORE_OR_LESS = ("меньше", "больше")
_LAUNCHES_DIFFER = Text(
    "its kernels are replayed from a CUDA graph, and the other's are not",
    "ядра запускаются через CUDA Graphs, а у второй реализации — нет",
)
_ROW = Text("{name}, at {ms} ms a step: {comparisons}.", "{name} выполняет итерацию за {ms} мс: {comparisons}.")
_AND = Text(". It is ", ". Кроме того, ")

_RIGHT = Text(
    "The gradients are right: they agree with autodiff at small, awkward and large sizes. {verdict}",
    "Градиенты вычисляются верно: они совпадают с результатом автоматического дифференцирования при малых и больших "
    "размерах, в том числе не кратных размеру тайла. {verdict}",
)
_WRONG = Text(
    "Not every gradient is right. {verdict} “Gradient check” says which.",
    "{verdict} Подробности — в разделе «Проверка градиентов».",
)
_FAILED = Text(
    "{verdict} But not every implementation ran rightly at the timed size, and the first section says why.",
    "{verdict} Однако на измеряемом размере не все реализации отработали верно; причины указаны в первом разделе.",
)
_DISTURBED = Text(
    "No implementation is called the fastest, and none is compared with another, because other programs disturbed the "
    "timings. Run the report again when the machine is free.",
    "Сравнивать реализации по этим замерам нельзя: им мешали другие программы. Повторите замеры на ненагруженной "
    "машине.",
)
_FASTEST_OF_FIVE = Text(
    "Of the assignment's implementations that ran, the fastest is {name}: {forward} ms forward, and {backward} ms "
    "backward.",
    "Из измеренных реализаций задания быстрее всех работает {name}: прямой ход занимает {forward} мс, обратный — "
    "{backward} мс.",
)
_BACKWARD = Text(
    "The backward pass takes from {low} to {high} times as long as the forward pass.",
    "Время обратного хода составляет от {low} до {high} времени прямого.",
)
_PARADOXES = Text(
    "Paradoxes seen: {seen}. A control experiment confirms the cause of {explained} of them.",
    "Обнаружено парадоксов: {seen}; из них объяснено и подтверждено контрольным опытом: {explained}.",
)

_NO_FASTEST = Text(
    "{setting}: no step is called the fastest, because other programs disturbed the timings.",
    "{setting}: выбрать самую быструю реализацию нельзя, так как замерам мешали другие программы.",
)
_FASTEST = Text(
    "{setting}: the fastest hand-derived step is {backend}, at {ms} ms. Against the fastest autodiff, it is "
    "{comparison}.",
    "{setting}: среди реализаций с ручным градиентом быстрее всех {backend}, {ms} мс на итерацию. Сравнение с "
    "лучшей из реализаций с autograd: {comparison}.",
)


def compare(
    record: TimingRecord, other: TimingRecord, language: str = "en", name: str = "", of_work: bool = True
) -> str:
    """One step against another, naming every way in which they are not like for like.

    A second comparison in a sentence has no `of_work`, and does not repeat how their work differs.
    """
    speed_up = record.speed_up_over(other)
    is_faster = speed_up.value >= 1
    found = speed_up if is_faster else speed_up.inverse
    facts = {"other": name or backend_label(other.backend, language), "ms": other.median()}
    if found.is_disturbed:
        return _NOT_COMPARED(language, facts)
    if not found.has_winner:
        words = _LEVEL
    elif not found.is_known:
        words = _SOMEWHAT_FASTER if is_faster else _SOMEWHAT_SLOWER
    else:
        words = _FASTER if is_faster else _SLOWER
        facts |= {"ratio": found.value, "interval": interval(found, language)}
    clauses = [words(language, facts)]
    if record.precision != other.precision:
        clauses.append(_PRECISIONS_DIFFER(language, {"ours": record.precision, "theirs": other.precision}))
    if of_work and record.step_flops and (share := arithmetic_ratio(record, other)):
        times, more = digits(f"{max(share, 1 / share):.1f}", language), _MORE_OR_LESS[share > 1]
        clauses.append(_ARITHMETIC_DIFFERS(language, {"share": f"{share:.2f}", "times": times, "more": more}))
    if of_work and record.graph_replay and other.device == "gpu" and not other.graph_replay:
        clauses.append(_LAUNCHES_DIFFER(language))
    return "; ".join(clauses)


def _rivals(timed: Sequence[TimingRecord]) -> Iterator[tuple[TimingRecord, list[TimingRecord]]]:
    """The assignment compares each implementation with PyTorch. A program also meets ours of its own kind."""
    on_cpu, on_gpu = five.TORCH_CPU.rows(timed), five.TORCH_GPU.rows(timed)
    yield from ((record, on_cpu) for each in (five.PYTHON, five.CPP) for record in each.rows(timed))
    yield from ((record, on_cpu) for record in on_gpu[:1])
    yield from ((record, on_gpu[::-1]) for record in five.CUDA.rows(timed))
    for record in (record for record in timed if is_program(record.backend)):
        is_on_gpu = record.device == "gpu"
        yield record, (on_gpu[-1:] + five.CUDA.rows(timed) if is_on_gpu else on_cpu + five.CPP.rows(timed))


def _of_timings(timed: Sequence[TimingRecord], language: str) -> Iterator[str]:
    required = five.back_ends(five.first_rows(timed))
    if len(required) > 1 and all(record.is_disturbed for record in required):
        yield _DISTURBED(language)
        return
    ranked = sorted(required, key=TimingRecord.median)
    if len(ranked) > 1 and all(ranked[0].speed_up_over(other).has_winner for other in ranked[1:]):
        best = ranked[0]
        medians = {phase: best.median(phase) for phase in ("forward", "backward")}
        yield _FASTEST_OF_FIVE(language, {"name": five.name_in_sentence(best, language), **medians})
    for record, others in _rivals(timed):
        names = (five.name_in_sentence(other, language) for other in others)
        if comparisons := [compare(record, other, language, next(names), other is others[0]) for other in others]:
            name = five.name_in_sentence(record, language)
            facts = {"name": name[0].upper() + name[1:], "ms": record.median()}
            yield _ROW(language, facts | {"comparisons": _AND(language).join(comparisons)})
    ratios = [ratio(r.samples("backward"), r.samples("forward"), r.is_disturbed) for r in required]
    if len(ratios) > 1 and all(each.is_known for each in ratios):
        yield _BACKWARD(language, {"low": min(r.value for r in ratios), "high": max(r.value for r in ratios)})


def conclusions(
    checks: Sequence[CheckRecord], timings: Sequence[TimingRecord], findings: Sequence[ParadoxFinding], language: str
) -> list[str]:
    failed = sum(record.status not in ("ok", "skipped") for record in timings)
    words = _WRONG if check_summary.has_failed(checks) else _FAILED if failed else _RIGHT
    lines = [words(language, {"verdict": check_summary.verdict(checks, language)})] if checks else []
    lines += _of_timings([record for record in timings if record.status == "ok"], language)
    verdicts = [finding.verdict for finding in findings if finding.verdict.endswith("explained")]
    return lines + [_PARADOXES(language, {"seen": len(verdicts), "explained": verdicts.count("explained")})] * bool(
        verdicts
    )


def headlines(timed: Sequence[TimingRecord], language: str) -> Iterator[str]:
    """For each device and precision, the best of all our back ends against the best autodiff."""
    for setting in dict.fromkeys(record.setting for record in timed):
        rivals = sorted((record for record in timed if record.setting == setting), key=TimingRecord.median)
        ours = next((record for record in rivals if BACKENDS[record.backend].by_hand), None)
        baseline = next((record for record in rivals if not BACKENDS[record.backend].by_hand), None)
        if ours and baseline and any(record.is_disturbed for record in rivals):  # any of them might have been fastest
            yield _NO_FASTEST(language, {"setting": setting})
        elif ours and baseline:
            facts = {"setting": setting, "backend": backend_label(ours.backend, language), "ms": ours.median()}
            yield _FASTEST(language, facts | {"comparison": compare(ours, baseline, language)})
