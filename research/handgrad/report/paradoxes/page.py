"""Findings in words, tables and plots. Every sentence is chosen by a verdict, and filled in from the samples."""

import collections
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from handgrad.model import is_file_name
from handgrad.model.networks import is_layer
from handgrad.report import render
from handgrad.report.document import Bullets, Figure, Heading, Paragraph, Part, Section, Table, filled
from handgrad.report.language import Text, digits, number
from handgrad.report.paradoxes.causes import CAUSES
from handgrad.report.paradoxes.finding import ParadoxFinding, gap, medians, share_interval
from handgrad.report.paradoxes.kinds import PARADOXES
from handgrad.report.paradoxes.location import KINDS, Location, total
from handgrad.report.paradoxes.picture import KIND_NAMES, LISTED, picture
from handgrad.report.reasons import reason_in
from handgrad.report.style import backend_label
from handgrad.report.timing_summary import PHASE_NAMES
from handgrad.system.storage import as_lines

TITLE = Text("Paradoxes, and their tested causes", "Парадоксы и их объяснение")
_SUMMARY = Text("Summary", "Итоги")
_METHOD = Text(
    "A surprise is a gap between two times that exceeds their noise. Each was timed again on this machine ({machine}), "
    "in turns with its controls. A control changes one cause, and its share is the part of the gap that it removes. "
    "A share's confidence interval is in brackets. "
    "Causes can overlap, so shares need not add up to 100%. A share above 100% has turned the gap round, "
    "and one above 200% has left it larger, so it explains nothing.",
    "Парадоксом считается неожиданная разница во времени, которая превышает разброс замеров. Каждый парадокс измерен "
    "повторно на той же машине ({machine}) вместе с контрольными опытами. В опыте устраняется одна предполагаемая "
    "причина; вклад причины — это доля разницы, которая при этом исчезает (в скобках — доверительный интервал). "
    "Причины могут перекрываться, поэтому сумма вкладов не обязана равняться 100%. Вклад больше 100% означает, что "
    "разница сменила знак; опыт с вкладом больше 200% объяснением не считается.",
)
_HOW = Text("How the paradoxes were tested", "Как проверялись парадоксы")
_NONE = Text(
    "No surprise exceeds the noise.", "Парадоксов не обнаружено: все неожиданные различия лежат в пределах разброса."
)
_LISTED = Text("More surprises of the same kinds", "Другие парадоксы тех же видов")
_NOT_TESTED = Text(
    "These were not tested. handgrad explain --each N tests N of each kind.",
    "Их причины не проверялись. Команда handgrad explain --each N проверяет по N парадоксов каждого вида.",
)
_AGAINST = Text("{on} against {other}", "{on} и {other}")
_ALIKE = Text("Other cells that show the same: {alike}.", "Других случаев с тем же эффектом: {alike}.")
_SPLIT = Text(
    "The profiles divide the gap so: {parts}.", "По данным профилировщика разница распределяется так: {parts}."
)
_ONE_SIDE = Text(
    "Only one side has a profile. In {side}, the time divides so: {parts}.",
    "Профиль есть только для одного из замеров ({side}). Время в нём распределяется так: {parts}.",
)
_GUILTY = Text(
    "The operation that stands out is {operation}, at {ms} ms", "Больше всего выделяется операция {operation}: {ms} мс"
)
_TWIN = Text(
    ", against {ms} ms for {operation} on the faster side", " против {ms} мс у {operation} в более быстром варианте"
)
_TENSOR_CORES = {
    True: Text("Its kernel, {kernel}, uses tensor cores.", "Её ядро {kernel} использует тензорные ядра."),
    False: Text("Its kernel, {kernel}, does not use tensor cores.", "Её ядро {kernel} не использует тензорные ядра."),
}
_OPERATIONS = Text("side|operation|shape|launches|ms", "вариант|операция|размеры|запусков|мс")
_WHERE = Text("Where the time goes", "На что уходит время")
_REST = Text("the rest", "остальные")
_WITH_CORES = {True: Text(", tensor cores", ", тензорные ядра"), False: Text(", no tensor cores", ", обычные ядра")}
_LONGEST_NAME = 48  # characters of a kernel's
_SUSPECTS = Text("Suspects that were not tested: {suspects}.", "Непроверенные возможные причины: {suspects}.")
_FAILED = Text("A control could not run: {reason}.", "Один из опытов не удался: {reason}.")
_USUAL = {
    "gpu": Text(
        "a last wave of tiles that half fills the GPU; the library's choice of kernel; changes of the clock rate",
        "неполная последняя волна тайлов; выбор ядра библиотекой; изменение тактовой частоты",
    ),
    "cpu": Text(
        "values that no longer fit a level of the cache; subnormal numbers; changes of the clock rate",
        "выход данных за пределы одного из уровней кэша; денормализованные числа; изменение тактовой частоты",
    ),
}
_SIZES = {
    "hidden": Text("the hidden layer", "размер скрытого слоя"),
    "outputs": Text("the output layer", "размер выходного слоя"),
    "batch": Text("the batch", "размер батча"),
}
_CONCLUSIONS = {
    "explained": Text(
        "Explained by {cause}: its control removes {share} of the gap ({interval}).",
        "Причина — {cause}. Контрольный опыт устраняет {share} разницы ({interval}).",
    ),
    "partly explained": Text(
        "Partly explained. The largest cause found is {cause}, whose control removes only {share} of the gap "
        "({interval}).",
        "Объяснён частично. Главная из найденных причин — {cause}, но контрольный опыт устраняет лишь {share} разницы "
        "({interval}).",
    ),
    "unexplained": Text(
        "Unexplained: no control accounts for a fifth of the gap, beyond the noise.",
        "Причина не найдена: ни один опыт не устраняет достоверно хотя бы пятую часть разницы.",
    ),
    "not repeated": Text(
        "Not repeated: timed again, the gap does not clearly exceed the noise.",
        "Не воспроизвёлся: при повторных замерах разница не выходит за пределы разброса.",
    ),
    "noisy": Text(
        "Not judged, since other programs took the cores or the GPU during the timings. Run explain without them.",
        "Проверить не удалось: во время замеров процессор или видеокарту занимали другие программы. Повторите команду "
        "explain на ненагруженной машине.",
    ),
    "untested": Text(
        "Untested, since a measurement failed: {reason}.", "Проверить не удалось, замер завершился с ошибкой: {reason}."
    ),
}
_OTHER_GAP = Text(
    " That is a share of the gap as timed again, {again} ms; at first it was {seen} ms.",
    " Доля взята от разницы при повторных замерах ({again} мс); при первых она составляла {seen} мс.",
)
_NETWORKS = (
    Text("Variant {network}, n = {n}", "Вариант {network}, n = {n}"),
    Text("Network {network}", "Сеть {network}"),
    Text("Layer {network}, n = {n}", "Слой {network}, n = {n}"),
)
_BATCH = Text("batch {batch}, threads: {threads}", "батч {batch}, {threads:поток/потока/потоков}")
_UNLIKE = Text("The two precisions differ.", "Форматы чисел при этом разные.")
_TRIALS = {"seen": Text("as first seen", "первые замеры"), "again": Text("timed again", "повторные замеры")}
_CONTROL = Text("control {k}", "опыт {k}")
_TESTS = Text(
    "Control {k}, for {cause}: {control}.", "Опыт {k}. Предполагаемая причина — {cause}. Для проверки {control}."
)
_NOISE = Text("within noise", "в пределах разброса")
_INTERVAL = Text("{low} to {high}", "от {low} до {high}")
_BELOW_ZERO = Text(
    "A time below zero is a difference: what the control takes away was timed apart, and came out longer than the "
    "whole. So that control's share is rough.",
    "Отрицательное время получилось при вычитании: вычитаемая часть измерена отдельно и оказалась больше целого. "
    "Вклад причины в таком опыте оценён грубо.",
)
_PASSES = {
    "2 × forward": Text("2 × forward", "2 × прямой ход"),
    "forward + backward": Text("forward + backward", "прямой + обратный ход"),
    **PHASE_NAMES,
}
_COLUMNS = Text("gap|share", "разница|вклад причины")
_MEDIANS = Text("Medians, in ms", "Медианное время, мс")
_FIGURE_WIDTH = 600
_CAPTION = Text("Bars are medians, and dots are samples.", "Столбцы — медианы, точки — отдельные замеры.")
_ABOVE = Text(
    "Above: the operations, numbered as in the table. Below: the timings. ",
    "Вверху — операции с номерами из таблицы, внизу — замеры. ",
)


def _percent(share: float) -> str:
    return f"{round(100 * share)}%".replace("-", "−")


def _interval(finding: ParadoxFinding, trial: dict[str, Any], language: str) -> str:
    low, high = map(_percent, share_interval(finding.trials[1], trial))
    return _INTERVAL(language, {"low": low, "high": high})


def _conclusion(finding: ParadoxFinding, language: str) -> str:
    facts = {"reason": reason_in(language, finding.reason)}
    if finding.cause:
        control = next(trial for trial in finding.trials if trial["name"] == finding.cause)
        facts["cause"] = CAUSES[finding.cause].words(language, finding.facts)
        facts |= {"share": _percent(control["share"]), "interval": _interval(finding, control, language)}
    conclusion = _CONCLUSIONS[finding.verdict](language, facts)
    if finding.cause:
        seen, again = map(gap, finding.trials[:2])
        if not 1 / 3 < again / seen < 3:
            conclusion += _OTHER_GAP(language, {"seen": seen, "again": again})
    return conclusion


def _advice(finding: ParadoxFinding, language: str) -> str:
    return f" {CAUSES[finding.cause].advice(language, finding.facts)}" if finding.cause else ""


def _shown(findings: Sequence[ParadoxFinding], language: str) -> list[ParadoxFinding]:
    return [_labelled(each, language) for each in findings if each.verdict not in ("absent", "listed")]


def overview(findings: Sequence[ParadoxFinding], language: str) -> list[Part]:
    lines = [
        f"{_title(each, language)}. {_conclusion(each, language)}{_advice(each, language)}"
        for each in _shown(findings, language)
    ]
    return [Bullets(lines) if lines else Paragraph(_NONE(language))]


def _sides(finding: ParadoxFinding, language: str) -> list[str]:
    return [side(language, finding.facts) for side in PARADOXES[finding.paradox][2:]]


def _title(finding: ParadoxFinding, language: str) -> str:
    """There may be several of a kind that the search found, so those say which they are."""
    title, facts = PARADOXES[finding.paradox].title(language), finding.facts
    if "alike" not in facts:
        return title
    size = f", {facts['axis']} = {facts['odd']}" if "odd" in facts else ""
    is_rival = "library" in facts or finding.paradox == "gpu-loses"
    times = f", {number(finding.size, language)}×" * (finding.verdict != "noisy")
    return f"{title}: {_AGAINST(language, facts) if is_rival else facts['on']}{size}{times}"


def _observation(finding: ParadoxFinding, language: str) -> str:
    cell, (slow, fast) = finding.cell or {}, medians(finding.trials[0])
    network = _NETWORKS[2 if is_layer(cell["network"]) else not cell["network"].isdigit()](language, cell)
    network += f", m = {cell['m']}" * bool(cell["m"]) + f", n = {cell['n']}" * is_file_name(cell["network"])
    network += "".join(f", {name} = {size}" for name, size in cell.get("sizes", {}).items())
    facts = finding.facts | {"slow": slow, "fast": fast}
    sentences = [f"{network}, {_BATCH(language, cell)}."]
    if finding.verdict != "noisy" or "alike" in facts:
        sentences.append(PARADOXES[finding.paradox].observation(language, facts))
    notes = [
        text(language, facts) for key, text in (("precisions_differ", _UNLIKE), ("alike", _ALIKE)) if facts.get(key)
    ]
    return " ".join(sentences + notes)


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}…"


def _located(location: Location, sides: Sequence[str], language: str) -> list[Part]:
    """A sentence on where the gap is, and a table of each side's longest operations."""
    profiled = [pair for pair in zip(sides, (location.slow, location.fast), strict=True) if not total(pair[1], "whole")]
    if not profiled:
        return []
    name, side = profiled[0]
    shares = {kind: location.share(kind) if location.is_known else total(side, kind) / total(side) for kind in KINDS}
    ranked = sorted((kind for kind in KINDS if abs(shares[kind]) >= 0.01), key=lambda kind: -shares[kind])
    parts = ", ".join(f"{KIND_NAMES[kind](language)} {_percent(shares[kind])}" for kind in ranked)
    text = (_SPLIT if location.is_known else _ONE_SIDE)(language, {"parts": parts, "side": name})
    if guilty := location.guilty:
        named = zip((_GUILTY, _TWIN), filter(None, (guilty, location.twin(guilty))), strict=False)
        clauses = (
            words(language, {"operation": f"{_short(op.name)} {op.shape}".strip(), "ms": op.ms}) for words, op in named
        )
        text += f" {''.join(clauses)}."
        if guilty.tensor_cores is not None:
            text += f" {_TENSOR_CORES[guilty.tensor_cores](language, {'kernel': _short(guilty.kernel)})}"
    rows = []
    for name, (*operations, idle) in profiled:
        lines = []
        for k, op in enumerate(operations[:LISTED], start=1):
            cores = "" if op.tensor_cores is None else _WITH_CORES[op.tensor_cores](language)
            lines.append((f"{k}. {_short(op.name)}{cores}", op.shape, op.launches, op.ms))
        if rest := operations[LISTED:]:
            lines.append((_REST(language), "", sum(op.launches for op in rest), total(rest)))
        for k, (what, shape, launches, ms) in enumerate([*lines, (KIND_NAMES["idle"](language), "", 0, idle.ms)]):
            rows.append(["" if k else name, what, shape, str(round(launches) or ""), number(ms, language)])
    return [Paragraph(text), Table(_OPERATIONS.split(language), rows, 3, _WHERE(language))]


def _section(finding: ParadoxFinding, name: str, language: str) -> Section:
    sides = _sides(finding, language)
    names, rows, controls = [], [], []
    for k, trial in enumerate(finding.trials, start=-1):
        names.append(_TRIALS.get(trial["name"], _CONTROL)(language, {"k": k}))
        share = ""
        if "share" in trial:
            cause = CAUSES[trial["name"]]
            words = {"cause": cause.words(language, finding.facts), "control": cause.control(language, finding.facts)}
            controls.append(_TESTS(language, {"k": k, **words}))
            low, high = share_interval(finding.trials[1], trial)
            share = _NOISE(language) if low <= 0 <= high else _percent(trial["share"])
            share += f" ({_interval(finding, trial, language)})"
        rows.append([names[-1], *(number(ms, language) for ms in (*medians(trial), gap(trial))), share])
    parts: list[Part] = [Paragraph(_observation(finding, language))]
    parts += [*(_located(finding.location, sides, language) if finding.location else ()), Bullets(controls)]
    parts.append(Table(["", *sides, *_COLUMNS.split(language)], rows, 1, _MEDIANS(language)))
    if any(ms < 0 for trial in finding.trials for ms in medians(trial)):
        parts.append(Paragraph(_BELOW_ZERO(language)))
    text = _conclusion(finding, language)
    if finding.cause:
        text += f" {CAUSES[finding.cause].mechanism(language)}{_advice(finding, language)}"
    if finding.verdict in ("unexplained", "partly explained"):
        left = [CAUSES[cause].words(language, finding.facts) for cause in finding.suspects]
        usual = _USUAL[(finding.cell or {})["device"]](language)
        text += f" {_SUSPECTS(language, {'suspects': '; '.join([*left, usual])})}"
        text += f" {_FAILED(language, {'reason': reason_in(language, finding.reason)})}" * bool(finding.reason)
    caption = _ABOVE(language) * bool(finding.location) + _CAPTION(language)
    figure = Figure(name, picture(finding, names, sides, language), caption, _FIGURE_WIDTH)
    return Section(_title(finding, language), filled([*parts, Paragraph(text), figure]))


def _labelled(finding: ParadoxFinding, language: str) -> ParadoxFinding:
    """The facts name a back end as in "jax (CPU fp32)", and a page says that jax is hand-derived."""
    start, axis = backend_label("jax", language).replace(")", ", "), finding.facts.get("axis", "n")
    larger = finding.facts.get("larger", 0)  # older findings are along n, and have no sizes to advise
    facts = {"axis": axis, "padded": larger, "cut": finding.facts.get("below", 0)} | finding.facts
    facts |= {key: fact.replace("jax (", start) for key, fact in facts.items() if isinstance(fact, str)}
    facts |= {key: _PASSES[facts[key]](language) for key in ("longer", "shorter", "phase") if key in facts}
    facts |= {key: digits(f"{facts[key]:,}", language) for key in ("padded", "cut") if isinstance(facts[key], int)}
    return replace(finding, facts=facts | {"what": _SIZES[axis](language) if axis in _SIZES else axis})


def sections(findings: Sequence[ParadoxFinding], language: str) -> list[Section]:
    machine = ", ".join(filter(None, map(findings[0].hardware.get, ("gpu", "cpu")))) if findings else ""
    method = [Paragraph(_METHOD(language, {"machine": machine}))] * bool(findings)
    found, counts = [Section(_SUMMARY(language), [*overview(findings, language), *method])], collections.Counter[str]()
    for each in (each for each in _shown(findings, language) if each.trials):
        counts[each.paradox] += 1
        suffix = f"-{counts[each.paradox]}" * (counts[each.paradox] > 1)
        found.append(_section(each, f"paradox-{each.paradox}{suffix}", language))
    if others := [_labelled(each, language) for each in findings if each.verdict == "listed"]:
        lines = [f"{PARADOXES[each.paradox].title(language)}. {_observation(each, language)}" for each in others]
        found.append(Section(_LISTED(language), [Paragraph(_NOT_TESTED(language)), Bullets(lines)]))
    return found


def as_one_section(findings: Sequence[ParadoxFinding], language: str) -> list[Part]:
    """The method comes last."""
    summary, *each = sections(findings, language)
    seen, *rest = summary.parts
    details = (part for section in each for part in (Heading(section.title), *section.parts))
    return [seen, *details, Heading(_HOW(language)), *rest]


def files(findings: Sequence[ParadoxFinding], language: str) -> dict[str, bytes]:
    pages = render.files("explain", TITLE(language), sections(findings, language), language)
    return {"findings.jsonl": as_lines(findings).encode(), **pages}
