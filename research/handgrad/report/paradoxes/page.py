"""Findings in words, tables and plots. Every sentence is chosen by a verdict, and filled in from the samples."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure as Canvas

from handgrad.model import is_file_name
from handgrad.report import render
from handgrad.report.document import Bullets, Figure, Paragraph, Part, Section, Table
from handgrad.report.language import Text, digits, number
from handgrad.report.paradoxes.finding import ParadoxFinding, gap, medians, share_interval
from handgrad.report.paradoxes.known import CAUSES, PARADOXES
from handgrad.report.style import backend_label
from handgrad.system.figures import png_of, tidy
from handgrad.system.storage import as_lines

_TITLE = Text("Paradoxes, and their tested causes", "Парадоксы и проверка их причин")
_SUMMARY = Text("Summary", "Итоги")
_METHOD = Text(
    "A surprise is a gap between two times that exceeds their noise. Each was timed again on this machine ({machine}), "
    "in turns with its controls. A control changes one cause, and its share is the part of the gap that it removes. "
    "A share's confidence interval is in brackets. "
    "Causes can overlap, so shares need not add up to 100%. A share above 100% has turned the gap round, "
    "and one above 200% has left it larger, so it explains nothing.",
    "Парадокс — это разница двух времён, превышающая шум. Каждый измерен заново на этой машине ({machine}) вперемежку "
    "с контрольными опытами. Опыт меняет одну причину, а её доля — это устранённая им часть разницы. "
    "В скобках дан доверительный интервал доли. Причины могут "
    "пересекаться, поэтому доли не обязаны давать в сумме 100%. Доля выше 100% означает, что разница сменила знак, "
    "а выше 200% — что она ещё и выросла, и такой опыт ничего не объясняет.",
)
_NONE = Text("No surprise exceeds the noise.", "Парадоксов, превышающих шум, нет.")
_ABSENT = Text(
    "These were not seen. They are absent here, or the records lack the cases that would show them:",
    "Не обнаружены (их здесь нет или не хватает измерений, на которых они видны):",
)
_CONCLUSIONS = {
    "explained": Text(
        "Explained by {cause}: its control removes {share} of the gap ({interval}).",
        "Объяснение — {cause}: контрольный опыт устраняет {share} разницы ({interval}).",
    ),
    "partly explained": Text(
        "Partly explained. The largest cause found is {cause}, whose control removes only {share} of the gap "
        "({interval}).",
        "Объяснено частично. Главная из найденных причин — {cause}: её опыт устраняет лишь {share} разницы "
        "({interval}).",
    ),
    "unexplained": Text(
        "Unexplained: no control accounts for a fifth of the gap, beyond the noise.",
        "Не объяснено: ни один опыт не объясняет пятой части разницы сверх шума.",
    ),
    "not repeated": Text(
        "Not repeated: timed again, the gap does not clearly exceed the noise.",
        "Не повторилось: при новом измерении разница не выделяется на фоне шума.",
    ),
    "noisy": Text(
        "Not judged, since other programs took the cores or the GPU during the timings. Run explain without them.",
        "Вывода нет: во время измерения процессор или GPU занимали другие программы. Повторите explain без них.",
    ),
    "untested": Text(
        "Untested, since a measurement failed: {reason}.", "Не проверено, измерение не удалось: {reason}."
    ),
}
_OTHER_GAP = Text(
    " That is a share of the gap as timed again, {again} ms; at first it was {seen} ms.",
    " Это доля от повторно измеренной разницы, {again} мс; исходная составляла {seen} мс.",
)
_NETWORKS = (
    Text("Variant {network}, n = {n}", "Вариант {network}, n = {n}"),
    Text("Network {network}", "Сеть {network}"),
)
_BATCH = Text("batch {batch}, threads: {threads}", "пакет {batch}, потоков: {threads}")
_UNLIKE = Text("The two precisions differ.", "Точность у них разная.")
_TRIALS = {"seen": Text("as first seen", "исходное наблюдение"), "again": Text("timed again", "повторное измерение")}
_CONTROL = Text("control {k}", "опыт {k}")
_TESTS = Text("Control {k}, for {cause}: {control}.", "Опыт {k} ({cause}): {control}.")
_NOISE = Text("within noise", "в пределах шума")
_INTERVAL = Text("{low} to {high}", "от {low} до {high}")
_BELOW_ZERO = Text(
    "A time below zero is a difference: what the control takes away was timed apart, and came out longer than the "
    "whole. So that control's share is rough.",
    "Отрицательное время — это разность: вычитаемое в опыте измерено отдельно и оказалось больше целого. "
    "Поэтому доля такого опыта приблизительна.",
)
_COLUMNS = Text("gap|share", "разница|доля")
_MEDIANS = Text("Medians, in ms", "Медианы, мс")
_AXIS = Text("time (ms)", "время (мс)")
_CAPTION = Text("Bars are medians, and dots are samples.", "Столбцы — медианы, точки — отдельные замеры.")


def _percent(share: float) -> str:
    return f"{round(100 * share)}%".replace("-", "−")


def _interval(finding: ParadoxFinding, trial: dict[str, Any], language: str) -> str:
    low, high = map(_percent, share_interval(finding.trials[1], trial))
    return _INTERVAL(language, {"low": low, "high": high})


def _conclusion(finding: ParadoxFinding, language: str) -> str:
    facts = {"reason": finding.reason}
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
    parts += [Paragraph(_conclusion(finding, language)), _plot(finding, names, sides, language)]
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
    return Figure(f"paradox-{finding.paradox}", png_of(canvas), _CAPTION(language))


def _labelled(finding: ParadoxFinding, language: str) -> ParadoxFinding:
    """The facts name a back end as in "jax (CPU fp32)", and a page says that jax is hand-derived."""
    start = backend_label("jax", language).replace(")", ", ")
    names = {key: fact.replace("jax (", start) for key, fact in finding.facts.items() if isinstance(fact, str)}
    return replace(finding, facts=finding.facts | names)


def sections(findings: Sequence[ParadoxFinding], language: str, heading: Text = _TITLE) -> list[Section]:
    findings = [_labelled(finding, language) for finding in findings]
    machine = ", ".join(filter(None, map(findings[0].hardware.get, ("gpu", "cpu"))))
    summary = [*overview(findings, language), Paragraph(_METHOD(language, {"machine": machine}))]
    if absent := [PARADOXES[each.paradox].title(language) for each in findings if each.verdict == "absent"]:
        summary += [Paragraph(_ABSENT(language)), Bullets(absent)]
    return [Section(heading(language), summary), *(_section(each, language) for each in findings if each.trials)]


def files(findings: Sequence[ParadoxFinding], language: str) -> dict[str, bytes]:
    pages = render.files("explain", _TITLE(language), sections(findings, language, _SUMMARY), language)
    return {"findings.jsonl": as_lines(findings).encode(), **pages}
