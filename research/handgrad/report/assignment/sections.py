"""What the report says, section by section."""

import itertools
from collections.abc import Iterator, Sequence

from handgrad.backends import BACKENDS
from handgrad.bench.check.run import CheckRecord
from handgrad.bench.timing.record import PHASES, TimingRecord
from handgrad.model import Network
from handgrad.report import check_summary
from handgrad.report import timing_summary as summary
from handgrad.report.assignment import plots
from handgrad.report.derivation.diagram import diagram
from handgrad.report.description import describe, description_parts
from handgrad.report.document import Bullets, Paragraph, Part, Section, Table, sections_of
from handgrad.report.language import Text, digits, title_in
from handgrad.report.noise_summary import interval
from handgrad.report.paradoxes import page
from handgrad.report.paradoxes.finding import ParadoxFinding
from handgrad.report.style import backend_label
from handgrad.system.hardware.host import gibibytes

_PLACE = Text(" on the {device} in {precision}", " на {device} в {precision}")
_FASTER = Text(
    "{ratio} times as fast as {other} ({ms} ms; 95% interval {interval})",
    "быстрее ({ratio}×, 95%-й интервал {interval}), чем {other} ({ms} мс)",
)
_SLOWER = Text(
    "{ratio} times slower than {other} ({ms} ms; 95% interval {interval})",
    "медленнее ({ratio}×, 95%-й интервал {interval}), чем {other} ({ms} мс)",
)
_SOMEWHAT_FASTER = Text(
    "faster than {other} ({ms} ms), but the noise hides by how much",
    "быстрее, чем {other} ({ms} мс), но шум не позволяет сказать, во сколько раз",
)
_SOMEWHAT_SLOWER = Text(
    "slower than {other} ({ms} ms), but the noise hides by how much",
    "медленнее, чем {other} ({ms} мс), но шум не позволяет сказать, во сколько раз",
)
_LEVEL = Text("within the noise of {other} ({ms} ms)", "в пределах шума не отличается от {other} ({ms} мс)")
_NOT_COMPARED = Text(
    "not compared with {other}, because other programs disturbed the timings",
    "не сравнивается с {other}, так как измерениям мешали другие программы",
)
_NO_FASTEST = Text(
    "{setting}: no step is called the fastest, because other programs disturbed the timings.",
    "{setting}: самый быстрый шаг не назван, так как измерениям мешали другие программы.",
)
_PRECISIONS_DIFFER = Text("the precisions differ ({ours} against {theirs})", "точность разная ({ours} против {theirs})")
_ARITHMETIC_DIFFERS = Text("it does {share} times the arithmetic", "отношение объёмов арифметики равно {share}")
_FASTEST = Text(
    "{setting}: the fastest hand-derived step is {backend}, at {ms} ms. Against the fastest autodiff, it is "
    "{comparison}.",
    "{setting}: самый быстрый шаг с выведенным вручную градиентом — у {backend}, {ms} мс. В сравнении с лучшим "
    "автодифференцированием он {comparison}.",
)
_EAGER = Text("torch{place} is {comparison}.", "torch{place} {comparison}.")
_NOT_TIMED = Text(
    "{missing} of the {rows} rows could not be timed; “Missing rows” says why.",
    "Не удалось измерить строк: {missing} из {rows}; причины — в разделе «Пропущенные строки».",
)

_CHECK = Text("Gradient check", "Проверка градиентов")
_SIZE = Text("{size} is {net} at batch {batch}", "«{size}» — {net}, пакет {batch}")
_CHECK_METHOD = Text(
    "Each number is the largest ‖result − reference‖ / ‖reference‖ over the loss and the gradients, against float64 "
    "on the same rounded inputs. The sizes: {sizes}. Under “one tile”, only the first, the last or one random tile "
    "of 128 rows of the large batch carries any error, so a dropped tile cannot hide.",
    "Каждое число — наибольшее ‖результат − эталон‖ / ‖эталон‖ по функции потерь и градиентам; эталон вычислен во "
    "float64 на тех же округлённых входах. Размеры: {sizes}. В столбце «один блок» ошибку несёт только первый, "
    "последний или один случайный блок из 128 строк большого пакета, поэтому пропущенный блок не останется "
    "незамеченным.",
)
_CHECK_BEFORE_TIMING = Text(
    "Every timed row was also compared with jax.grad at the timed size before it was timed: that is the summary's "
    "error column. torch-compile is checked only there, since it compiles anew for every size.",
    "Перед измерением каждая строка сверена ещё и с jax.grad на измеряемом размере: это столбец «ошибка» в итогах. "
    "torch-compile проверяется только там, так как компилируется заново для каждого размера.",
)

_TIMING_METHOD = Text(
    "Forward ends with the loss. Backward turns what forward saved into every gradient. The step is both, and may be "
    "fused into less than their sum; each is timed itself. Inputs start on the device. A sample is the mean of “calls” "
    "calls on one batch (on a GPU, on two copies of it in turn), waited for, and the spread is the samples' standard "
    "deviation over their mean. Each back end had its own process, and those on one device took turns, two samples "
    "at a time. Samples that were unsteady, or that other programs disturbed, were retaken within a time limit. The "
    "first call includes compiling, or loading what an earlier run compiled.",
    "Прямой проход заканчивается функцией потерь. Обратный превращает сохранённое прямым во все градиенты. Шаг — это "
    "оба прохода; после слияния ядер он может быть короче их суммы, и каждое время измерено отдельно. Входы заранее "
    "лежат на устройстве. Замер — среднее по указанному числу вызовов на одном пакете (на GPU — на двух его копиях по "
    "очереди) с ожиданием результата; разброс — стандартное отклонение замеров, делённое на их среднее. Каждая "
    "реализация работала в своём процессе, а на одном устройстве они чередовались, по два замера за раз. Неустойчивые "
    "замеры и те, которым мешали другие программы, повторялись, пока позволяло время. "
    "Первый вызов включает компиляцию или загрузку скомпилированного "
    "ранее.",
)
_REPLAYED = Text(
    " On the GPU, these were timed as replays of a CUDA graph: {backends}.",
    " На GPU как повторы графа CUDA измерены: {backends}.",
)

_RATES_METHOD = Text(
    "Each row is credited with its own arithmetic: the hand derivation's, or that of autodiff following the formula. "
    "So a derivation that saves work can have the shorter step and the lower rate. A term of a matmul counts as two "
    "operations, and an element of anything else as one. The bytes are the least that a step must move, each input "
    "read once and each result written once; the real traffic is higher.",
    "Каждой строке засчитана её собственная арифметика: ручного вывода или автодифференцирования, следующего формуле. "
    "Поэтому у экономного вывода шаг может быть короче, а скорость — ниже. Слагаемое произведения считается за две "
    "операции, элемент любой другой операции — за одну. Байты — наименьший обмен за шаг, когда каждый вход прочитан и "
    "каждый результат записан один раз; настоящий обмен больше.",
)

_MACHINE_WORDS = Text("part|found|system|none", "компонент|найдено|система|нет")
_CPU = Text("{cpu}, {threads} threads, {size}", "{cpu}, потоков: {threads}, {size}")
_GPU = Text("{gpu}, capability {capability}, {size}", "{gpu}, compute capability {capability}, {size}")


def _place(record: TimingRecord, language: str) -> str:
    return _PLACE(language, {"device": record.device.upper(), "precision": record.precision})


def compare(record: TimingRecord, other: TimingRecord, language: str = "en") -> str:
    """One step against another, naming every way in which they are not like for like."""
    speed_up = record.speed_up_over(other)
    place = "" if record.setting == other.setting else _place(other, language)
    name = backend_label(other.backend, language) + place
    is_faster = speed_up.value >= 1
    ratio = speed_up if is_faster else speed_up.inverse
    facts = {"other": name, "ms": other.median()}
    if ratio.is_disturbed:
        return _NOT_COMPARED(language, facts)
    if not ratio.has_winner:
        words = _LEVEL
    elif not ratio.is_known:
        words = _SOMEWHAT_FASTER if is_faster else _SOMEWHAT_SLOWER
    else:
        words = _FASTER if is_faster else _SLOWER
        facts |= {"ratio": ratio.value, "interval": interval(ratio, language)}
    clauses = [words(language, facts)]
    if record.precision != other.precision:
        clauses.append(_PRECISIONS_DIFFER(language, {"ours": record.precision, "theirs": other.precision}))
    if share := summary.arithmetic_ratio(record, other):
        clauses.append(_ARITHMETIC_DIFFERS(language, {"share": digits(f"{share:.2f}", language)}))
    return "; ".join(clauses)


def _headlines(timed: Sequence[TimingRecord], language: str) -> Iterator[str]:
    for setting in dict.fromkeys(record.setting for record in timed):
        rivals = sorted((record for record in timed if record.setting == setting), key=TimingRecord.median)
        ours = next((record for record in rivals if BACKENDS[record.backend].by_hand), None)
        baseline = next((record for record in rivals if not BACKENDS[record.backend].by_hand), None)
        if ours and baseline and any(record.is_disturbed for record in rivals):  # any of them might have been fastest
            yield _NO_FASTEST(language, {"setting": setting})
        elif ours and baseline:
            facts = {"setting": setting, "backend": backend_label(ours.backend, language), "ms": ours.median()}
            yield _FASTEST(language, facts | {"comparison": compare(ours, baseline, language)})
    eager = [record for record in timed if record.backend == "torch"]
    for before, after in itertools.pairwise(eager):
        yield _EAGER(language, {"place": _place(after, language), "comparison": compare(after, before, language)})


def _summary(checks: Sequence[CheckRecord], timings: Sequence[TimingRecord], language: str) -> list[Part]:
    timed = summary.timed(timings)
    lines = [f"{_CHECK(language)}: {check_summary.verdict(checks, language)}", *_headlines(timed, language)]
    if missing := len(timings) - len(timed):
        lines.append(_NOT_TIMED(language, {"missing": missing, "rows": len(timings)}))
    overview: list[Part] = [plots.medians(timed, language), *summary.overview(timed, language)] if timed else []
    return [Bullets(lines), *check_summary.diagnoses(checks, language), *overview]


def _check(checks: Sequence[CheckRecord], language: str) -> list[Part]:
    def size(record: CheckRecord) -> str:
        names = {"size": check_summary.name_in(language, record.size), "net": title_in(language, record.title)}
        return _SIZE(language, {**names, "batch": record.batch})

    return [
        Paragraph(_CHECK_METHOD(language, {"sizes": "; ".join(dict.fromkeys(map(size, checks)))})),
        *check_summary.error_tables(checks, language),
        Paragraph(_CHECK_BEFORE_TIMING(language)),
        Bullets(check_summary.failures(checks, language)),
    ]


def _timings(timed: Sequence[TimingRecord], language: str) -> list[Part]:
    method = _TIMING_METHOD(language)
    if replayed := [backend_label(record.backend, language) for record in timed if record.graph_replay]:
        method += _REPLAYED(language, {"backends": ", ".join(replayed)})
    tables = [summary.samples_table(timed, phase, language) for phase in PHASES]
    return [Paragraph(method), *tables, plots.samples(timed, language)]


def _rates(timed: Sequence[TimingRecord], language: str) -> list[Part]:
    return [Paragraph(_RATES_METHOD(language)), summary.rates_table(timed, language), plots.rates(timed, language)]


def _machine(record: TimingRecord, language: str) -> Table:
    machine = record.hardware
    part, found, system, none = _MACHINE_WORDS.split(language)
    facts = {
        system: machine["system"],
        "CPU": _CPU(language, machine | {"threads": record.threads, "size": gibibytes(machine["memory_bytes"])}),
        "GPU": machine["gpu"] and _GPU(language, machine | {"size": gibibytes(machine["gpu_memory_bytes"])}),
        "handgrad": record.handgrad_version,
        **record.versions,
    }
    return Table([part, found], [[name, value or none] for name, value in facts.items()], 2)


def sections(
    net: Network,
    checks: Sequence[CheckRecord],
    timings: Sequence[TimingRecord],
    seen: Sequence[ParadoxFinding],
    language: str,
) -> list[Section]:
    timed = summary.timed(timings)
    parts: dict[str, Sequence[Part]] = {
        Text("Summary", "Итоги")(language): _summary(checks, timings, language),
        Text("The network", "Сеть")(language): [
            *filter(None, [diagram(net, language)]),
            *description_parts(describe(net, language), language),
        ],
        _CHECK(language): _check(checks, language),
        Text("Ten timings", "Десять замеров")(language): _timings(timed, language) if timed else [],
        Text("Achieved rates", "Достигнутые скорости")(language): _rates(timed, language) if timed else [],
        **{section.title: section.parts for section in (page.sections(seen, language) if seen else [])},
        Text("Missing rows", "Пропущенные строки")(language): [Bullets(summary.missing_rows(timings, language))],
        Text("Hardware and versions", "Оборудование и версии")(language): [_machine(timings[0], language)],
    }
    return sections_of(parts)
