"""Findings in words, tables and plots. Every sentence is chosen by a verdict, and filled in from the samples."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure as Canvas

from handgrad.model import is_file_name
from handgrad.report import render
from handgrad.report.document import Bullets, Figure, Heading, Paragraph, Part, Section, Table
from handgrad.report.language import Text, digits, number
from handgrad.report.paradoxes.finding import ParadoxFinding, gap, medians, share_interval
from handgrad.report.paradoxes.known import CAUSES, PARADOXES
from handgrad.report.paradoxes.mechanisms import MECHANISMS
from handgrad.report.reasons import reason_in
from handgrad.report.style import backend_label
from handgrad.system.figures import png_of, tidy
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
_ABSENT = Text(
    "These were not seen. They are absent here, or the records lack the cases that would show them:",
    "Следующие парадоксы не обнаружены: либо их здесь нет, либо для них нужны замеры при других размерах или на "
    "другом устройстве.",
)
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
_PASSES = {"2 × forward": Text("2 × forward", "2 × прямой ход"), "backward": Text("backward", "обратный ход")}
_COLUMNS = Text("gap|share", "разница|вклад причины")
_MEDIANS = Text("Medians, in ms", "Медианное время, мс")
_FIGURE_WIDTH = 600
_AXIS = Text("time (ms)", "время, мс")
_CAPTION = Text("Bars are medians, and dots are samples.", "Столбцы — медианы, точки — отдельные замеры.")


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


def overview(findings: Sequence[ParadoxFinding], language: str) -> list[Part]:
    found = [finding for finding in findings if finding.verdict != "absent"]
    lines = [f"{PARADOXES[each.paradox].title(language)}. {_conclusion(each, language)}" for each in found]
    return [Bullets(lines) if lines else Paragraph(_NONE(language))]


def _observation(finding: ParadoxFinding, language: str) -> str:
    cell, (slow, fast) = finding.cell or {}, medians(finding.trials[0])
    network = _NETWORKS[not cell["network"].isdigit()](language, cell) + (f", m = {cell['m']}" if cell["m"] else "")
    network += f", n = {cell['n']}" * is_file_name(cell["network"])
    network += "".join(f", {name} = {size}" for name, size in cell.get("sizes", {}).items())
    facts = finding.facts | {"slow": slow, "fast": fast}
    sentences = [f"{network}, {_BATCH(language, cell)}."]
    if finding.verdict != "noisy":
        sentences.append(PARADOXES[finding.paradox].observation(language, facts))
    return " ".join(sentences + [_UNLIKE(language)] * bool(facts.get("precisions_differ")))


def _section(finding: ParadoxFinding, language: str) -> Section:
    paradox = PARADOXES[finding.paradox]
    sides = [side(language, finding.facts) for side in paradox.sides]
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
    parts: list[Part] = [Paragraph(_observation(finding, language)), *[Bullets(controls)] * bool(controls)]
    parts.append(Table(["", *sides, *_COLUMNS.split(language)], rows, 1, _MEDIANS(language)))
    if any(ms < 0 for trial in finding.trials for ms in medians(trial)):
        parts.append(Paragraph(_BELOW_ZERO(language)))
    why = f" {MECHANISMS[finding.cause](language)}" if finding.cause else ""
    parts += [Paragraph(_conclusion(finding, language) + why), _plot(finding, names, sides, language)]
    return Section(paradox.title(language), parts)


def _plot(finding: ParadoxFinding, names: Sequence[str], sides: Sequence[str], language: str) -> Figure:
    """The bars are grey, since colours stand for back ends."""
    canvas = Canvas(figsize=(8, 0.9 + 0.5 * len(names)), layout="constrained")
    panel = canvas.subplots()
    for side, (key, grey) in enumerate((("slow_ms", "#777777"), ("fast_ms", "#d4d4d4"))):
        places = [row + 0.38 * (side - 0.5) for row in range(len(names))]
        lengths = [medians(trial)[side] for trial in finding.trials]
        panel.barh(places, lengths, 0.36, color=grey, label=textwrap.fill(sides[side], 50))
        for place, trial in zip(places, finding.trials, strict=True):
            panel.plot(trial[key], [place] * len(trial[key]), ".", color="black", markersize=3)
    tidy(panel, grid=None)
    panel.set(yticks=range(len(names)), yticklabels=names, xlabel=_AXIS(language))
    panel.invert_yaxis()
    panel.xaxis.set_major_formatter(ticker.FuncFormatter(lambda ms, _: digits(f"{round(ms, 9):g}", language)))
    canvas.legend(loc="outside upper center", ncols=2, frameon=False)
    return Figure(f"paradox-{finding.paradox}", png_of(canvas), _CAPTION(language), _FIGURE_WIDTH)


def _labelled(finding: ParadoxFinding, language: str) -> ParadoxFinding:
    """The facts name a back end as in "jax (CPU fp32)", and a page says that jax is hand-derived."""
    start = backend_label("jax", language).replace(")", ", ")
    names = {key: fact.replace("jax (", start) for key, fact in finding.facts.items() if isinstance(fact, str)}
    names |= {key: _PASSES[fact](language) for key, fact in names.items() if fact in _PASSES}
    return replace(finding, facts=finding.facts | names)


def sections(findings: Sequence[ParadoxFinding], language: str) -> list[Section]:
    findings = [_labelled(finding, language) for finding in findings]
    machine = ", ".join(filter(None, map(findings[0].hardware.get, ("gpu", "cpu"))))
    summary = [*overview(findings, language), Paragraph(_METHOD(language, {"machine": machine}))]
    if absent := [PARADOXES[each.paradox].title(language) for each in findings if each.verdict == "absent"]:
        summary += [Paragraph(_ABSENT(language)), Bullets(absent)]
    return [Section(_SUMMARY(language), summary), *(_section(each, language) for each in findings if each.trials)]


def as_one_section(findings: Sequence[ParadoxFinding], language: str) -> list[Part]:
    """The method and what was not seen come last."""
    summary, *each = sections(findings, language)
    seen, *rest = summary.parts
    details = (part for section in each for part in (Heading(section.title), *section.parts))
    return [seen, *details, Heading(_HOW(language)), *rest]


def files(findings: Sequence[ParadoxFinding], language: str) -> dict[str, bytes]:
    pages = render.files("explain", TITLE(language), sections(findings, language), language)
    return {"findings.jsonl": as_lines(findings).encode(), **pages}
