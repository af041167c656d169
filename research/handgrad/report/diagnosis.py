"""A diagnosis in words."""

from collections.abc import Sequence

from handgrad.bench.check.diagnosis import Finding
from handgrad.report.language import Text, digits

_FORWARD_RIGHT = Text(
    "forward agrees with the plain loss, so the mistake is in backward, or in what forward saves for it.",
    "forward совпадает с исходной функцией потерь, значит, ошибка в backward или в том, что для него сохранено.",
)
_FORWARD_WRONG = Text(
    "forward disagrees with the plain loss: its loss {how}. One of the two is not the formula that you mean.",
    "forward не совпадает с исходной функцией потерь: его результат {how}. Одна из двух формул записана неверно.",
)
_UNDEFINED = Text(
    "The plain loss is NaN or infinite on random inputs, so nothing can be checked against it.",
    "Исходная функция потерь на случайных данных равна NaN или бесконечности, поэтому сверять не с чем.",
)
_BACKWARD_RIGHT = Text(
    "backward is the right gradient of forward as it is written.",
    "backward верно дифференцирует forward в том виде, как он записан.",
)
_BACKWARD_TOO = Text(
    "backward is not the gradient of forward as it is written, either:",
    "Кроме того, backward не является градиентом forward в том виде, как он записан:",
)
_GRADIENT = Text("The gradient of {tensor} {how}.", "Градиент {tensor} {how}.")
_RIGHT = Text("Right: {names}.", "Верны: {names}.")
_HOWS = {
    "zero": Text("is zero", "равен нулю"),
    "sign": Text("has the wrong sign", "имеет обратный знак"),
    "multiple": Text("is {times} times the right one", "равен верному, умноженному на {times}"),
    "transpose": Text("is the transpose of the right one{and_times}", "равен транспонированному верному{and_times}"),
    "swap": Text("is the right gradient of {other}{and_times}", "равен верному градиенту {other}{and_times}"),
    "unknown": Text("is wrong", "неверен"),
    "not-finite": Text("holds NaN or infinity", "содержит NaN или бесконечность"),
    "undefined": Text("is not finite by autodiff", "не конечен при автодифференцировании"),
}
_LOSS_HOWS = {
    "multiple": Text("is {times} times the plain one", "равен её значению, умноженному на {times}"),
    "unknown": Text("is off by {error}, and by no constant factor", "отличается на {error}, причём не множителем"),
}
_NO_PATTERN = Text(
    "is off by {error}, and not by a factor, a sign, a transpose or a region",
    "отличается на {error}, причём не множителем, не знаком, не транспонированием и не в отдельной области",
)
_AND_TIMES = Text(", times {times}", ", умноженному на {times}")
_REGION = Text("{how} in {places}, and right elsewhere", "{how} в {places}, а в остальных местах верен")
_ROWS, _COLUMNS = Text("rows {span}", "строках {span}"), Text("columns {span}", "столбцах {span}")
_OF = Text(" of ", ", ")


def _times(finding: Finding, language: str) -> str:
    """The factor as text, such as 0.5, B or 2/B."""
    short = f"{finding.factor:.6g}"
    factor = digits(f"{finding.factor:.11g}" if short == "1" else short, language).replace("-", "−")
    if finding.power == 1:
        return {"1": "B", "−1": "−B"}.get(factor, f"{factor} B")
    return f"{factor}/B" if finding.power else factor


def _how(finding: Finding, language: str) -> str:
    kind, times = finding.kind, _times(finding, language)
    if kind == "multiple" and not finding.power:
        kind = {0.0: "zero", -1.0: "sign"}.get(finding.factor, kind)
    error = "∞" if finding.error is None else digits(f"{finding.error:.1e}", language)
    and_times = "" if times == "1" else _AND_TIMES(language, {"times": times})
    facts = {"times": times, "and_times": and_times, "other": finding.other, "error": error}
    if finding.tensor == "loss":
        return (_HOWS | _LOSS_HOWS)[kind](language, facts)
    spans = [(_COLUMNS, finding.columns), (_ROWS, finding.rows)]
    if places := _OF(language).join(words(language, {"span": span}) for words, span in spans if span):
        return _REGION(language, {"how": _HOWS[kind](language, facts), "places": places})
    return (_NO_PATTERN if kind == "unknown" else _HOWS[kind])(language, facts)


def sentences(findings: Sequence[Finding], language: str = "en") -> list[str]:
    loss, *gradients = findings
    if loss.kind == "undefined":
        return [_UNDEFINED(language)]
    wrong = [finding for finding in gradients if finding.kind != "right"]
    lines = [_GRADIENT(language, {"tensor": finding.tensor, "how": _how(finding, language)}) for finding in wrong]
    if lines and (right := [finding.tensor for finding in gradients if finding.kind == "right"]):
        lines.append(_RIGHT(language, {"names": ", ".join(right)}))
    if loss.kind == "right":
        return [_FORWARD_RIGHT(language), *lines]
    of_backward = [(_BACKWARD_TOO if lines else _BACKWARD_RIGHT)(language), *lines] if gradients else []
    return [_FORWARD_WRONG(language, {"how": _how(loss, language)}), *of_backward]
