"""Timing records as tables, for the terminal and the report alike."""

import statistics
from collections.abc import Callable, Sequence

from handgrad.backends import BACKENDS
from handgrad.bench.timing.record import PHASES, TimingRecord
from handgrad.report.document import Bullets, Paragraph, Part, Table
from handgrad.report.language import Text, scientific, with_local_digits
from handgrad.report.noise_summary import NOISY, RATIO_KEY, contention_clause, ratio_cell
from handgrad.report.reasons import reason_in, without_subject
from handgrad.report.style import backend_label
from handgrad.system.hardware.contention import overall
from handgrad.system.words import figure

_SAME_ARITHMETIC = 1.1  # counts within this ratio differ only in how the elementwise work is spelled
PHASE_NAMES = {
    "forward": Text("forward", "прямой ход"),
    "backward": Text("backward", "обратный ход"),
    "step": Text("step", "итерация"),
}
_LABEL = Text("back end|on", "реализация|устройство")
_MISSING = {
    "skipped": Text("{names}, skipped: {reason}.", "{names} не измерено: {reason}."),
    "failed": Text("{names}, failed: {reason}.", "{names} не измерено из-за ошибки: {reason}."),
    "oom": Text("{names}, oom: {reason}.", "{names} не измерено, так как не хватило памяти: {reason}."),
    "timeout": Text("{names}, timeout: {reason}.", "{names} не измерено, так как истёк срок ожидания: {reason}."),
}
_SOME, _ALL_ON_GPU = Text("{names}", "{names} — время"), Text("All the GPU rows", "Время на GPU")
_COSTS_KEY = Text(
    "Kernels are those of one step; on a CPU they are its operations or fused loops. Peak memory leaves out the inputs "
    "and the weights. Compile is what the first step took beyond a later one, to compile its code or to load it from a "
    "cache.",
    "Запуски ядер посчитаны за одну итерацию; для CPU это число операций или объединённых циклов. Пиковая память "
    "указана без входных данных и весов. Компиляция — это время, которое первая итерация дополнительно тратит на "
    "сборку кода или его загрузку из кэша.",
)
_DISTURBED = Text(
    "Noisy timings: {count} of {total}, because {cause}. Time them again when the machine is free.",
    "Замеры зашумлены ({count} из {total}): {cause}. Повторите их на ненагруженной машине.",
)
_UNSTEADY = Text(
    "Noisy timings: {count} of {total}, because their samples did not settle.",
    "Замеры зашумлены ({count} из {total}): разброс слишком велик.",
)


def timed(records: Sequence[TimingRecord]) -> list[TimingRecord]:
    return [record for record in records if record.status == "ok"]


def marked(name: str, noisy: bool | None, language: str = "en") -> str:
    return f"{name}, {NOISY(language)}" if noisy else name


def noise_notes(records: Sequence[TimingRecord], language: str = "en") -> list[str]:
    """Why timings are noisy, with a sentence for each of the two causes."""
    notes, total = [], len(timed(records))
    if laps := [record.contention for record in records if record.disturbed_samples and record.contention]:
        cause = contention_clause(overall(laps), language)
        notes.append(_DISTURBED(language, {"count": len(laps), "total": total, "cause": cause}))
    if unsteady := sum(bool(record.noisy) for record in records) - len(laps):
        notes.append(_UNSTEADY(language, {"count": unsteady, "total": total}))
    return notes


def _label(record: TimingRecord, language: str) -> list[str]:
    return [backend_label(record.backend, language), marked(record.setting, record.noisy, language)]


def arithmetic_ratio(record: TimingRecord, other: TimingRecord) -> float | None:
    """`record`'s arithmetic as a share of `other`'s, or None if they do much the same."""
    ratio = (record.step_flops or 1) / (other.step_flops or 1)
    return None if 1 / _SAME_ARITHMETIC <= ratio <= _SAME_ARITHMETIC else ratio


def _against_eager(record: TimingRecord, records: Sequence[TimingRecord], language: str) -> list[str]:
    baseline = next((r for r in timed(records) if r.backend == "torch" and r.setting == record.setting), None)
    if baseline is None:
        return ["–", "–"]
    ratio = arithmetic_ratio(record, baseline)
    arithmetic = f"{ratio:.2f}×" if ratio else "1×"
    if record is baseline:
        return ["1×", arithmetic]
    speed_up = record.speed_up_over(baseline)
    return [ratio_cell(speed_up) if speed_up.is_known else NOISY(language), arithmetic]  # the table changes the digits


def overview(records: Sequence[TimingRecord], language: str = "en") -> list[Part]:
    """The table of medians, with what a reader needs in order to trust it."""
    if not timed(records):
        return []
    times, costs = overview_table(records, language), costs_table(records, language)
    notes = Bullets(noise_notes(records, language))
    return [times, Paragraph(RATIO_KEY(language)), notes, costs, Paragraph(_COSTS_KEY(language))]


def costs_table(records: Sequence[TimingRecord], language: str) -> Table:
    rows = [
        [
            *_label(record, language),
            figure(record.median()),
            "–" if record.kernels is None else str(record.kernels),
            "–" if record.peak_bytes is None else figure(record.peak_bytes / 2**20),
            figure(record.compile_ms),
        ]
        for record in timed(records)
    ]
    rest = Text("step, ms|kernels|peak MiB|compile, ms", "итерация, мс|запусков ядер|память, МиБ|компиляция, мс")
    caption = Text("What each back end needs", "Затраты каждой реализации")(language)
    return with_local_digits(Table([*_LABEL.split(language), *rest.split(language)], rows, 2, caption), language)


def overview_table(records: Sequence[TimingRecord], language: str = "en") -> Table:
    rows = [
        [
            *_label(record, language),
            *(figure(record.median(phase)) for phase in PHASES),
            *_against_eager(record, records, language),
            scientific(record.max_error or 0),
            scientific(record.error_bound or 0),
        ]
        for record in timed(records)
    ]
    rest = Text("speed-up|arithmetic|error|bound", "ускорение|объём вычислений|погрешность|допуск")
    header = [*_LABEL.split(language), *(PHASE_NAMES[phase](language) for phase in PHASES), *rest.split(language)]
    caption = Text(
        "Median times in ms. Speed-up and arithmetic are against torch on the same device and precision",
        "Медианное время, мс. Ускорение и объём вычислений — относительно torch на том же устройстве и в том же "
        "формате чисел",
    )
    return with_local_digits(Table(header, rows, 2, caption(language)), language)


def samples_table(
    records: Sequence[TimingRecord], phase: str, language: str, name_of: Callable[[TimingRecord], str]
) -> Table:
    rows = []
    for record in timed(records):
        samples = record.samples(phase)
        mean, spread = statistics.mean(samples), statistics.stdev(samples)
        statistic = [figure(mean), figure(record.median(phase)), f"{spread / mean:.1%}"]
        rows.append([marked(name_of(record), record.noisy, language), *map(figure, samples), *statistic])
    count = max((len(record.samples(phase)) for record in timed(records)), default=0)
    name, *statistic = Text("implementation|mean|median|spread", "реализация|среднее|медиана|разброс").split(language)
    caption = Text("{phase}, in ms", "{phase}, мс")(language, {"phase": PHASE_NAMES[phase](language).capitalize()})
    return with_local_digits(Table([name, *(str(k + 1) for k in range(count)), *statistic], rows, 1, caption), language)


def rates_table(records: Sequence[TimingRecord], language: str) -> Table:
    rows = []
    for record in timed(records):
        flops, nbytes, seconds = record.step_flops or 0, record.step_bytes or 0, record.median() / 1000
        gradient = Text("autodiff|by hand", "autograd|вручную").split(language)[BACKENDS[record.backend].by_hand]
        rates = (flops / 1e9, flops / 1e9 / seconds, nbytes / 1e6, nbytes / 1e9 / seconds)
        rows.append([*_label(record, language), gradient, *map(figure, rates)])
    rest = Text("gradient|GFLOP|GFLOP/s|MB|GB/s", "градиент|объём, GFLOP|скорость, GFLOPS|данные, МБ|обмен, ГБ/с")
    caption = Text("One step", "Одна итерация")(language)
    return with_local_digits(Table([*_LABEL.split(language), *rest.split(language)], rows, 3, caption), language)


def missing_rows(records: Sequence[TimingRecord], language: str = "en") -> list[str]:
    """Rows that have one cause share a sentence."""
    causes: dict[tuple[str, str], list[TimingRecord]] = {}
    for record in (record for record in records if record.status != "ok"):
        causes.setdefault((record.status, without_subject(record.reason)), []).append(record)
    on_gpu, lines = [record for record in records if record.device == "gpu"], []
    for (status, reason), rows in causes.items():
        names = ", ".join(f"{backend_label(r.backend, language)} ({r.setting})" for r in rows)
        subject = (_ALL_ON_GPU if len(rows) > 1 and rows == on_gpu else _SOME)(language, {"names": names})
        why = reason_in(language, reason).replace("no GPU: ", "no GPU, since ")
        lines.append(_MISSING[status](language, {"names": subject, "reason": why}))
    return lines
