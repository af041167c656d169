"""A diagnosis in words."""

import math
from collections.abc import Sequence

from handgrad.bench.check.gradcheck.finding import FLAWS, Finding
from handgrad.bench.check.run import CheckRecord
from handgrad.report.language import Text, digits

_FORWARD_RIGHT = Text(
    "forward agrees with the plain loss, so the mistake is in backward, or in what forward saves for it.",
    "Метод forward совпадает с исходной функцией ошибок. Значит, ошибка в backward или в том, что forward для него "
    "сохраняет.",
)
_FORWARD_WRONG = Text(
    "forward disagrees with the plain loss: its loss {how}. One of the two is not the formula that you mean.",
    "Метод forward не совпадает с исходной функцией ошибок: его результат {how}. Одна из двух формул записана неверно.",
)
_OUT_RIGHT = Text(
    "forward agrees with predict, so the mistake is in backward, or in what forward saves for it.",
    "Метод forward совпадает с predict. Значит, ошибка в backward или в том, что forward для него сохраняет.",
)
_OUT_WRONG = Text(
    "forward disagrees with predict: its result {how}. One of the two is not the formula that you mean.",
    "Метод forward не совпадает с predict: его результат {how}. Одна из двух формул записана неверно.",
)
_UNDEFINED = Text(
    "The plain loss is NaN or infinite on random inputs, so nothing can be checked against it.",
    "Исходная функция ошибок на случайных данных даёт NaN или бесконечность, поэтому сравнивать не с чем.",
)
_BACKWARD_RIGHT = Text(
    "backward is the right gradient of forward as it is written.",
    "При этом backward верно дифференцирует тот forward, который написан.",
)
_BACKWARD_TOO = Text(
    "backward is not the gradient of forward as it is written, either:",
    "Кроме того, backward неверно дифференцирует и тот forward, который написан:",
)
_GRADIENT = Text("The gradient of {tensor} {how}.", "Градиент по {tensor} {how}.")
_RIGHT = Text("Right: {names}.", "Без ошибок: {names}.")
_FILE = Text("The gradient d{tensor} {how}.", "Градиент d{tensor} {how}.")
_EVERY_FILE = Text("Every gradient {how}.", "Каждый градиент {how}.")
_OTHER_LOSS = Text(
    "The loss and every gradient are {times} times the right ones. So the program's backward pass fits its own loss, "
    "which is defined differently: see handgrad show. The right loss is a mean over the B rows of the batch.",
    "Функция ошибок и все градиенты отличаются от верных одним множителем {times}. Значит, обратный ход согласован с "
    "прямым, но функция ошибок определена иначе (см. handgrad show). Она должна усредняться по B строкам батча.",
)
_LOSS_RIGHT = Text(
    "The loss is right, so the mistake is in the backward pass.",
    "Значение функции ошибок верно, значит, ошибка в обратном ходе.",
)
_LOSS_WRONG = Text(
    "The loss {how}, so look at the forward pass first.",
    "Результат прямого хода (функция ошибок) {how}, поэтому начните проверку с него.",
)
_SLIGHT = 3e-2  # an error that rounding to 16 bits may cause
_MAY_BE_FP16 = Text(
    "The errors are small. If the program computes in fp16, it must say so: write the line 'precision fp16' into "
    "times.txt, or pass --precision fp16 to check.",
    "Погрешности невелики. Если программа считает в fp16, это нужно указать: запишите в times.txt строку «precision "
    "fp16» или передайте команде check ключ --precision fp16.",
)
_LONG_SUMS = Text(
    "The errors are small, and it is right at other sizes. Look at the last rows and columns of a tile, and at long "
    "sums in float, which lose digits.",
    "Погрешности невелики, а при других размерах результат верен. Проверьте последние строки и столбцы тайлов, а "
    "также длинные суммы во float: в них теряется точность.",
)
_RIGHT_ELSEWHERE = Text(
    "It is right at other sizes, so look for what depends on the size, such as a tile that is not full.",
    "При других размерах результат верен, поэтому ищите то, что зависит от размера, например обработку неполного "
    "тайла.",
)
_RARE_SIDE = Text(
    "It is right on usual inputs of this size. These ones take the other side of the branch on line {lines} of the "
    "network's file, so look at the program's code for that side.",
    "На обычных данных того же размера результат верен. Эти данные попадают в другую ветвь условия из строки {lines} "
    "файла сети, поэтому проверьте эту ветвь в программе.",
)
_RIGHT_FOR_ONE_ROW = Text(
    "It is right for a batch of one row, so look at how it sums over the rows, and how it divides by their number.",
    "На батче из одной строки результат верен, поэтому проверьте суммирование по строкам и деление на их число.",
)
_HOWS = {
    "zero": Text("is zero", "равен нулю"),
    "sign": Text("has the wrong sign", "имеет противоположный знак"),
    "multiple": Text("is {times} times the right one", "отличается от верного множителем {times}"),
    "transpose": Text("is the transpose of the right one{and_times}", "транспонирован{and_times}"),
    "swap": Text("is the right gradient of {other}{and_times}", "перепутан с градиентом по {other}{and_times}"),
    "unknown": Text("is wrong", "неверен"),
    "not-finite": Text("holds NaN or infinity", "содержит NaN или бесконечность"),
    "undefined": Text("is not finite by autodiff", "по autograd равен NaN или бесконечности"),
}
_LOSS_HOWS = {
    "multiple": Text("is {times} times the plain one", "отличается от исходного множителем {times}"),
    "unknown": Text(
        "is off by {error}, and by no constant factor",
        "имеет относительную погрешность {error}, которая не сводится к постоянному множителю",
    ),
}
_NO_PATTERN = Text(
    "is off by {error}, and not by a factor, a sign, a transpose or a region",
    "имеет относительную погрешность {error}; дело не в множителе, знаке или транспонировании и не в отдельных "
    "строках или столбцах",
)
_AND_TIMES = Text(", times {times}", " и умножен на {times}")
_REGION = Text("{how} in {places}, and right elsewhere", "{how} в {places}, остальные элементы верны")
_ROWS, _COLUMNS = Text("rows {span}", "строках {span}"), Text("columns {span}", "столбцах {span}")
_OF = Text(" of ", ", ")
_ON_LINE = Text(
    "The mistake in {names} is on line {lines}{when}.",
    "Ошибка, которая портит {names}, находится в строке {lines}{when}.",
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
    " Эта ветвь осталась непроверенной; если она недостижима, уберите ветвление.",
)
_FLAWS = {
    "overflow": Text(
        "On line {line}, {op} overflows in fp32 when it is given {at}, so the result is NaN or infinite, although it "
        "is finite in fp64. Write the formula in a form that stays in range.",
        "В строке {line} операция {op} при аргументе {at} переполняет fp32: получается NaN или бесконечность, хотя в "
        "fp64 результат конечен. Перепишите формулу так, чтобы переполнения не было.",
    ),
    "tie": Text(
        "On line {line}, the first argument of {op} is zero on paper over a range of inputs, so rounding chooses the "
        "side, and the gradient is often wrong. Test the value that went into the branch, and not its result.",
        "Строка {line}: первый аргумент {op} в точной арифметике равен нулю на целом интервале, поэтому ветвь выбирает "
        "погрешность округления и градиент часто неверен. Проверяйте аргумент функции, а не её результат.",
    ),
    "never-positive": Text(
        "On line {line}, no input was found at which {op} is used and its first argument is positive.",
        "Строка {line}: не удалось подобрать данные, при которых первый аргумент {op} положителен и влияет на "
        "результат.",
    ),
    "always-positive": Text(
        "On line {line}, no input was found at which {op} is used and its first argument is zero or negative.",
        "Строка {line}: не удалось подобрать данные, при которых первый аргумент {op} не больше нуля и влияет на "
        "результат.",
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
    return _FLAWS[finding.kind](language, facts) + _UNREACHED(language) * finding.kind.endswith("positive")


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


def program_sentences(failed: CheckRecord, passed: Sequence[CheckRecord], language: str = "en") -> list[str]:
    """For a user's program. `passed` has the sizes at which it is right."""
    loss, *gradients = failed.diagnosis
    wrong = [finding for finding in gradients if finding.kind != "right"]
    errors = [finding.error or math.inf for finding in failed.diagnosis if finding.kind != "right"]
    is_slight = failed.precision == "fp32" and max(errors) < _SLIGHT and not loss.lines
    by_size = _RIGHT_FOR_ONE_ROW if all(record.batch == 1 for record in passed) else _RIGHT_ELSEWHERE
    hints = [_LONG_SUMS if passed else _MAY_BE_FP16] if is_slight else [by_size] * bool(passed)
    hints = [_RARE_SIDE] if loss.lines else hints
    patterns = {(each.kind, _times(each, language), each.rows, each.columns) for each in failed.diagnosis}
    if len(patterns) == 1 and loss.kind == "multiple" and loss.factor:
        return [_OTHER_LOSS(language, {"times": _times(loss, language)})]
    if loss.kind == "right":
        lines = [_LOSS_RIGHT(language)] * (not is_slight)
    else:  # a wrong forward pass spoils the gradients too, so only a pattern in them says anything more
        lines = [_LOSS_WRONG(language, {"how": _how(loss, language, of_forward=loss.kind == "unknown")})]
        wrong = [finding for finding in wrong if finding.kind != "unknown" or finding.rows or finding.columns]
    hows = [_how(finding, language) for finding in wrong]
    if len(hows) == len(gradients) > 1 and len(set(hows)) == 1:
        lines.append(_EVERY_FILE(language, {"how": hows[0]}))
    else:
        lines += [_FILE(language, {"tensor": each.tensor, "how": how}) for each, how in zip(wrong, hows, strict=True)]
    if wrong and (right := [f"d{finding.tensor}" for finding in gradients if finding.kind == "right"]):
        lines.append(_RIGHT(language, {"names": ", ".join(right)}))
    return [*lines, *(hint(language, {"lines": _OR(language).join(map(str, loss.lines))}) for hint in hints)]
