"""A diagnosis in words."""

from collections.abc import Sequence

from handgrad.bench.check.gradcheck.finding import FLAWS, Finding
from handgrad.report.language import Text, digits

_FORWARD_RIGHT = Text(
    "forward agrees with the plain loss, so the mistake is in backward, or in what forward saves for it.",
    "forward совпадает с исходной функцией потерь, значит, ошибка в backward или в том, что для него сохранено.",
)
_FORWARD_WRONG = Text(
    "forward disagrees with the plain loss: its loss {how}. One of the two is not the formula that you mean.",
    "forward не совпадает с исходной функцией потерь: его результат {how}. Одна из двух формул записана неверно.",
)
_OUT_RIGHT = Text(
    "forward agrees with predict, so the mistake is in backward, or in what forward saves for it.",
    "forward совпадает с predict, значит, ошибка в backward или в том, что для него сохранено.",
)
_OUT_WRONG = Text(
    "forward disagrees with predict: its result {how}. One of the two is not the formula that you mean.",
    "forward не совпадает с predict: его результат {how}. Одна из двух формул записана неверно.",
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
_ON_LINE = Text(
    "The mistake in {names} is on line {lines}{when}.", "Ошибка в {names} находится в строке {lines}{when}."
)
_WHEN = Text(", and shows only where {variable} is {ranges}", " и проявляется, только когда {variable} {ranges}")
_RANGES = {  # by whether it has a lower and an upper limit
    (True, False): Text("above {low}", "больше {low}"),
    (False, True): Text("below {high}", "меньше {high}"),
    (True, True): Text("between {low} and {high}", "лежит между {low} и {high}"),
}
_OR = Text(" or ", " или ")
_UNREACHED = Text(
    " That side is not checked. If no input can reach it, remove the branch.",
    " Эта ветвь не проверена. Если её нельзя достичь, уберите ветвление.",
)
_FLAWS = {
    "overflow": Text(
        "On line {line}, {op} overflows in fp32 when it is given {at}, so the result is NaN or infinite, although it "
        "is finite in fp64. Write the formula in a form that stays in range.",
        "В строке {line} операция {op} переполняется в fp32, получив {at}, и результат равен NaN или бесконечности, "
        "хотя в fp64 он конечен. Запишите формулу так, чтобы переполнения не было.",
    ),
    "never-positive": Text(
        "On line {line}, no input was found at which {op} is used and its first argument is positive.",
        "В строке {line} не найдено входа, при котором {op} используется, а его первый аргумент положителен.",
    ),
    "always-positive": Text(
        "On line {line}, no input was found at which {op} is used and its first argument is zero or negative.",
        "В строке {line} не найдено входа, при котором {op} используется, а его первый аргумент не положителен.",
    ),
}


def _times(finding: Finding, language: str) -> str:
    """The factor as text, such as 0.5, B or 2/B."""
    short = f"{finding.factor:.6g}"
    factor = digits(f"{finding.factor:.11g}" if short == "1" else short, language).replace("-", "−")
    if finding.power == 1:
        return {"1": "B", "−1": "−B"}.get(factor, f"{factor} B")
    return f"{factor}/B" if finding.power else factor


def _how(finding: Finding, language: str, of_forward: bool = False) -> str:
    kind, times = finding.kind, _times(finding, language)
    if kind == "multiple" and not finding.power:
        kind = {0.0: "zero", -1.0: "sign"}.get(finding.factor, kind)
    error = "∞" if finding.error is None else digits(f"{finding.error:.1e}", language)
    and_times = "" if times == "1" else _AND_TIMES(language, {"times": times})
    facts = {"times": times, "and_times": and_times, "other": finding.other, "error": error}
    if of_forward:
        return (_HOWS | _LOSS_HOWS)[kind](language, facts)
    spans = [(_COLUMNS, finding.columns), (_ROWS, finding.rows)]
    if places := _OF(language).join(words(language, {"span": span}) for words, span in spans if span):
        return _REGION(language, {"how": _HOWS[kind](language, facts), "places": places})
    return (_NO_PATTERN if kind == "unknown" and not finding.ranges else _HOWS[kind])(language, facts)


def _number(value: float | None, language: str) -> str:
    return "" if value is None else digits(f"{value:.7g}", language).replace("-", "−", value < 0)


def _flaw(finding: Finding, language: str) -> str:
    facts = {"op": finding.op, "line": finding.lines[0], "at": _number(finding.at, language)}
    return _FLAWS[finding.kind](language, facts) + _UNREACHED(language) * (finding.kind != "overflow")


def _places(findings: Sequence[Finding], language: str) -> list[str]:
    """One sentence for each mistake, which may have spoilt several tensors. The first finding is of forward."""
    spoilt: dict[tuple[str, str], list[str]] = {}
    for finding in (finding for finding in findings if finding.lines):
        ranges = _OR(language).join(
            _RANGES[low is not None, high is not None](
                language, {"low": _number(low, language), "high": _number(high, language)}
            )
            for low, high in finding.ranges
        )
        when = _WHEN(language, {"variable": finding.variable, "ranges": ranges}) * bool(ranges)
        name = "forward" if finding is findings[0] else finding.tensor
        spoilt.setdefault((_OR(language).join(map(str, finding.lines)), when), []).append(name)
    return [
        _ON_LINE(language, {"names": ", ".join(names), "lines": lines, "when": when})
        for (lines, when), names in spoilt.items()
    ]


def _mistakes(loss: Finding, gradients: Sequence[Finding], language: str) -> list[str]:
    if loss.kind == "undefined":
        return [_UNDEFINED(language)]
    wrong = [finding for finding in gradients if finding.kind != "right"]
    lines = [_GRADIENT(language, {"tensor": finding.tensor, "how": _how(finding, language)}) for finding in wrong]
    if lines and (right := [finding.tensor for finding in gradients if finding.kind == "right"]):
        lines.append(_RIGHT(language, {"names": ", ".join(right)}))
    places = _places([loss, *wrong], language)
    agrees, disagrees = (_OUT_RIGHT, _OUT_WRONG) if loss.tensor == "out" else (_FORWARD_RIGHT, _FORWARD_WRONG)
    if loss.kind == "right":
        return [agrees(language), *lines, *places]
    of_backward = [(_BACKWARD_TOO if lines else _BACKWARD_RIGHT)(language), *lines] if gradients else []
    return [disagrees(language, {"how": _how(loss, language, of_forward=True)}), *of_backward, *places]


def sentences(findings: Sequence[Finding], language: str = "en") -> list[str]:
    if findings and findings[0].kind not in FLAWS:
        return _mistakes(findings[0], findings[1:], language)
    return [_flaw(finding, language) for finding in findings]
