"""Findings in words, tables and plots. Every sentence is chosen by a verdict, and filled in from the samples."""

import collections
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

from handgrad.model import is_file_name
from handgrad.model.networks import is_layer
from handgrad.report import render
from handgrad.report.document import Bullets, Figure, Heading, Paragraph, Part, Section, Table, filled
from handgrad.report.language import Text, digits, number
from handgrad.report.paradoxes.causes import CAUSES
from handgrad.report.paradoxes.demonstrations import GENERAL
from handgrad.report.paradoxes.finding import ParadoxFinding, gap, medians, share_interval
from handgrad.report.paradoxes.kinds import PARADOXES
from handgrad.report.paradoxes.operations_table import guilty_words, located, percent
from handgrad.report.paradoxes.picture import picture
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
    "Causes can overlap, so shares need not add up to 100%. A share above 100% has turned the gap round. If several "
    "controls remove most of a gap, the narrowest cause is named.",
    "Парадоксом считается неожиданная разница во времени, которая превышает разброс замеров. Каждый парадокс измерен "
    "повторно на той же машине ({machine}) вместе с контрольными опытами. В опыте устраняется одна предполагаемая "
    "причина; вклад причины — это доля разницы, которая при этом исчезает (в скобках — доверительный интервал). "
    "Причины могут перекрываться, поэтому сумма вкладов не обязана равняться 100%. Вклад больше 100% означает, что "
    "разница сменила знак. Если большую часть разницы устраняют несколько опытов, названа самая конкретная причина.",
)
_HOW = Text("How the paradoxes were tested", "Как проверялись парадоксы")
_NONE = Text(
    "No surprise exceeds the noise.", "Парадоксов не обнаружено: все неожиданные различия лежат в пределах разброса."
)
_GENERAL = Text("These hold for nearly any network:", "Следующие эффекты наблюдаются почти на любой сети:")
_NOISY = Text(
    "These were not judged, since other programs took the cores or the GPU during the timings. Time them again "
    "without those programs.",
    "Следующие парадоксы проверить не удалось: во время замеров процессор или видеокарту занимали другие программы. "
    "Повторите замеры на ненагруженной машине.",
)
_CAUSE = Text("The cause is {cause}.", "Причина — {cause}.")
_LISTED = Text("More surprises of the same kinds", "Другие парадоксы тех же видов")
_NOT_TESTED = Text(
    "These were not tested. handgrad explain --each N tests N of each kind.",
    "Их причины не проверялись. Команда handgrad explain --each N проверяет по N парадоксов каждого вида.",
)
_AGAINST = Text("{on} against {other}", "{on} по сравнению с {other}")
_ALIKE = Text("Other cells that show the same: {alike}.", "Других случаев с тем же эффектом: {alike}.")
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
    "untested": Text(
        "Untested, since a measurement failed: {reason}.", "Проверить не удалось, замер завершился с ошибкой: {reason}."
    ),
}
_OTHER_GAP = Text(
    " That is a share of the gap as timed again, {again} ms; at first it was {seen} ms.",
    " Доля взята от разницы при повторных замерах ({again} мс); при первых она составляла {seen} мс.",
)
_VARIANT, _NETWORK, _LAYER = Text("Variant", "Вариант"), Text("Network", "Сеть"), Text("Layer", "Слой")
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


def _interval(finding: ParadoxFinding, trial: dict[str, Any], language: str) -> str:
    low, high = map(percent, share_interval(finding.trials[1], trial))
    return _INTERVAL(language, {"low": low, "high": high})


def _conclusion(finding: ParadoxFinding, language: str) -> str:
    facts = {"reason": reason_in(language, finding.reason)}
    if finding.cause:
        control = next(trial for trial in finding.trials if trial["name"] == finding.cause)
        facts["cause"] = CAUSES[finding.cause].words(language, finding.facts)
        facts |= {"share": percent(control["share"]), "interval": _interval(finding, control, language)}
    conclusion = _CONCLUSIONS[finding.verdict](language, facts)
    if finding.cause:
        seen, again = map(gap, finding.trials[:2])
        if not 1 / 3 < again / seen < 3:
            conclusion += _OTHER_GAP(language, {"seen": seen, "again": again})
    return conclusion


def _in_full(finding: ParadoxFinding, language: str) -> str:
    location = finding.location if finding.cause != "call-cost" else None  # that cost lies in every operation
    sentences = [guilty_words(location, language) if location else "", _conclusion(finding, language)]
    sentences += [CAUSES[finding.cause].advice(language, finding.facts)] if finding.cause else []
    return " ".join(filter(None, sentences))


def _in_brief(finding: ParadoxFinding, language: str) -> str:
    if finding.verdict != "explained":
        return _conclusion(finding, language)
    return _CAUSE(language, {"cause": CAUSES[finding.cause or ""].words(language, finding.facts)})


def _with_verdict(findings: Sequence[ParadoxFinding], verdicts: Container[str], language: str) -> list[ParadoxFinding]:
    return [_labelled(each, language) for each in findings if each.verdict in verdicts]


def overview(
    findings: Sequence[ParadoxFinding], language: str, words: Callable[[ParadoxFinding, str], str] = _in_full
) -> list[Part]:
    """What is peculiar to the timed cells comes first."""
    own, general = list[str](), list[str]()
    for each in _with_verdict(findings, _CONCLUSIONS, language):
        (general if each.paradox in GENERAL else own).append(f"{_title(each, language)}. {words(each, language)}")
    noisy = [f"{_title(each, language)}." for each in _with_verdict(findings, ["noisy"], language)]
    parts: list[Part] = [Bullets(own)] if own else [Paragraph(_NONE(language))] * (not general and not noisy)
    for heading, lines in ((_GENERAL, general), (_NOISY, noisy)):
        parts += [Paragraph(heading(language)), Bullets(lines)] * bool(lines)
    return parts


def _sides(finding: ParadoxFinding, language: str) -> list[str]:
    return [side(language, finding.facts) for side in PARADOXES[finding.paradox][2:]]


def _title(finding: ParadoxFinding, language: str) -> str:
    """There may be several of a kind that the search found, so those say which they are."""
    title, facts = PARADOXES[finding.paradox].title(language), finding.facts
    if "alike" not in facts:
        return title
    size = f", {facts['slow_size']}" if "odd" in facts else ""
    is_rival = "library" in facts or finding.paradox == "gpu-loses"
    is_plain = finding.verdict != "noisy" and finding.paradox != "backward-ratio"  # whose ratio is to twice forward
    times = f", {number(finding.size, language)}×" * is_plain
    if finding.paradox in ("hand-wins", "numpy-wins"):  # its title names the faster side first
        facts = facts | {"on": facts["other"], "other": facts["on"]}
    return f"{title}: {_AGAINST(language, facts) if is_rival else facts['on']}{size}{times}"


def _observation(finding: ParadoxFinding, language: str) -> str:
    cell, (slow, fast) = finding.cell or {}, medians(finding.trials[0])
    name, facts = cell["network"], finding.facts | {"slow": slow, "fast": fast}
    noun = _LAYER if is_layer(name) else _VARIANT if name.isdigit() else _NETWORK
    has_n = noun is not _NETWORK or is_file_name(name)  # a perceptron's is in its name
    sizes = {"n": cell["n"] if has_n else None, "m": cell["m"], **cell.get("sizes", {})}
    given = "".join(f", {key} = {size}" for key, size in sizes.items() if size is not None)
    network = f"{noun(language)} {name}{given}, {_BATCH(language, cell)}."
    sentences = [network, PARADOXES[finding.paradox].observation(language, facts)]
    notes = [
        text(language, facts) for key, text in (("precisions_differ", _UNLIKE), ("alike", _ALIKE)) if facts.get(key)
    ]
    return " ".join(sentences + notes)


def _section(finding: ParadoxFinding, name: str, language: str) -> Section:
    sides = _sides(finding, language)
    names, rows, controls = [], [], []
    for k, trial in enumerate(finding.trials, start=-1):
        names.append(label := _TRIALS.get(trial["name"], _CONTROL)(language, {"k": k}))
        share = ""
        if "share" in trial:
            cause = CAUSES[trial["name"]]
            words = {"cause": cause.words(language, finding.facts), "control": cause.control(language, finding.facts)}
            controls.append(_TESTS(language, {"k": k, **words}))
            names[-1] += f": {words['cause']}"
            low, high = share_interval(finding.trials[1], trial)
            share = _NOISE(language) if low <= 0 <= high else percent(trial["share"])
            share += f" ({_interval(finding, trial, language)})"
        rows.append([label, *(number(ms, language) for ms in (*medians(trial), gap(trial))), share])
    parts: list[Part] = [Paragraph(_observation(finding, language))]
    parts += [*(located(finding.location, sides, language) if finding.location else ()), Bullets(controls)]
    header = ["", *sides, *_COLUMNS.split(language)][: None if controls else -1]
    parts.append(Table(header, [row[: len(header)] for row in rows], 1, _MEDIANS(language)))
    if any(ms < 0 for trial in finding.trials for ms in medians(trial)):
        parts.append(Paragraph(_BELOW_ZERO(language)))
    text = _conclusion(finding, language)
    if finding.cause:
        text += f" {(cause := CAUSES[finding.cause]).mechanism(language)} {cause.advice(language, finding.facts)}"
    if finding.verdict in ("unexplained", "partly explained"):
        left = [CAUSES[cause].words(language, finding.facts) for cause in finding.suspects]
        usual = _USUAL[(finding.cell or {})["device"]](language)
        text += f" {_SUSPECTS(language, {'suspects': '; '.join([*left, usual])})}"
        text += f" {_FAILED(language, {'reason': reason_in(language, finding.reason)})}" * bool(finding.reason)
    caption = _ABOVE(language) * bool(finding.location) + _CAPTION(language)
    figure = Figure(name, picture(finding, names, sides, language), caption, _FIGURE_WIDTH)
    return Section(_title(finding, language), filled([*parts, Paragraph(text), figure]))


def _labelled(finding: ParadoxFinding, language: str) -> ParadoxFinding:
    """The finding as a page shows it. The facts say "jax (CPU fp32)", and a page adds that jax is hand-derived."""
    start, axis = backend_label("jax", language).replace(")", ", "), finding.facts.get("axis", "n")
    larger = finding.facts.get("larger", 0)  # older findings are along n, and have no sizes to advise
    facts = {"axis": axis, "padded": larger, "cut": finding.facts.get("below", 0)} | finding.facts
    for key, size in (("slow_size", facts.get("odd")), ("fast_size", larger)):
        facts[key] = size if axis == "net" else f"{axis} = {size}"
    facts |= {key: fact.replace("jax (", start) for key, fact in facts.items() if isinstance(fact, str)}
    facts |= {key: _PASSES[facts[key]](language) for key in ("longer", "shorter", "phase") if key in facts}
    facts |= {key: digits(f"{facts[key]:,}", language) for key in ("padded", "cut") if isinstance(facts[key], int)}
    if finding.verdict == "not repeated" or (finding.location and not finding.location.has_a_profile):
        finding = replace(finding, location=None)
    return replace(finding, facts=facts | {"what": _SIZES[axis](language) if axis in _SIZES else axis})


def _method(findings: Sequence[ParadoxFinding], language: str) -> list[Part]:
    machines = (", ".join(filter(None, map(each.hardware.get, ("gpu", "cpu")))) for each in findings[:1])
    return [Paragraph(_METHOD(language, {"machine": machine})) for machine in machines]


def _sections(findings: Sequence[ParadoxFinding], language: str) -> list[Section]:
    found, counts = [], collections.Counter[str]()
    for each in (each for each in _with_verdict(findings, _CONCLUSIONS, language) if each.trials):
        counts[each.paradox] += 1
        suffix = f"-{counts[each.paradox]}" * (counts[each.paradox] > 1)
        found.append(_section(each, f"paradox-{each.paradox}{suffix}", language))
    if others := _with_verdict(findings, ["listed"], language):
        lines = [f"{PARADOXES[each.paradox].title(language)}. {_observation(each, language)}" for each in others]
        found.append(Section(_LISTED(language), [Paragraph(_NOT_TESTED(language)), Bullets(lines)]))
    return found


def as_one_section(findings: Sequence[ParadoxFinding], language: str) -> list[Part]:
    details = [part for each in _sections(findings, language) for part in (Heading(each.title), *each.parts)]
    method = [Heading(_HOW(language)), *_method(findings, language)] * bool(details)
    return [*overview(findings, language, _in_brief), *details, *method]


def files(findings: Sequence[ParadoxFinding], language: str) -> dict[str, bytes]:
    summary = Section(_SUMMARY(language), [*overview(findings, language), *_method(findings, language)])
    pages = render.files("explain", TITLE(language), [summary, *_sections(findings, language)], language)
    return {"findings.jsonl": as_lines(findings).encode(), **pages}
