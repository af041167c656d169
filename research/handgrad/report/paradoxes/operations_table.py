"""Where a gap is, in words and as a table of each side's longest operations."""

from collections.abc import Sequence

from handgrad.bench.timing.profiles.operations import Operation
from handgrad.report.document import Paragraph, Part, Table
from handgrad.report.language import Text, number
from handgrad.report.paradoxes.location import KINDS, Location, total
from handgrad.report.paradoxes.picture import KIND_NAMES, LISTED

_SPLIT = Text(
    "The profiles divide the gap so: {parts}.", "По данным профилировщика разница распределяется так: {parts}."
)
_NEGATIVE = Text(
    " A part is negative where the slower side takes less time.",
    " Отрицательная доля означает, что здесь более медленный вариант тратит меньше времени.",
)
_ONE_SIDE = Text(
    "Only one side has a profile. In {side}, the time divides so: {parts}.",
    "Профиль снят только для {side}. Время в нём распределяется так: {parts}.",
)
_GUILTY = Text(
    "The operation that stands out is {operation}, at {ms} ms", "Наибольший вклад даёт операция {operation}: {ms} мс"
)
_TWIN = Text(
    ", against {ms} ms for {operation} on the faster side", " против {ms} мс у {operation} в более быстром замере"
)
_TENSOR_CORES = {
    True: Text("Its kernel, {kernel}, uses tensor cores.", "Её ядро {kernel} использует тензорные ядра."),
    False: Text("Its kernel, {kernel}, does not use tensor cores.", "Её ядро {kernel} не использует тензорные ядра."),
}
_OPERATIONS = Text("side|operation|shape|launches|ms", "замер|операция|размеры|запусков|мс")
_WHERE = Text("Where the time goes", "На что уходит время")
_REST = Text("the rest", "остальные")
_WITH_CORES = {True: Text(", tensor cores", ", тензорные ядра"), False: Text(", no tensor cores", ", обычные ядра")}
_LONGEST_NAME = 48  # characters of a kernel's


def percent(share: float) -> str:
    return f"{round(100 * share)}%".replace("-", "−")


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}…"


def guilty_words(location: Location, language: str) -> str:
    """Names the operation that holds most of the gap. Idle time has none."""

    def facts(operation: Operation) -> dict[str, str | float]:
        return {"operation": f"{_short(operation.name)} {operation.shape}".strip(), "ms": operation.ms}

    if not (guilty := location.guilty):
        return ""
    twin = location.twin(guilty)  # a longer one is a fused kernel, which does the work of other operations too
    against = _TWIN(language, facts(twin)) if twin and twin.ms < guilty.ms else ""
    text = f"{_GUILTY(language, facts(guilty))}{against}."
    if guilty.tensor_cores is not None:
        text += f" {_TENSOR_CORES[guilty.tensor_cores](language, {'kernel': _short(guilty.kernel)})}"
    return text


def _rows(name: str, side: Sequence[Operation], language: str) -> list[list[str]]:
    *operations, idle = side
    lines = []
    for k, each in enumerate(operations[:LISTED], start=1):
        cores = "" if each.tensor_cores is None else _WITH_CORES[each.tensor_cores](language)
        lines.append((f"{k}. {_short(each.name)}{cores}", each.shape, each.launches, each.ms))
    if rest := operations[LISTED:]:
        lines.append((_REST(language), "", sum(each.launches for each in rest), total(rest)))
    lines.append((KIND_NAMES["idle"](language), "", 0, idle.ms))
    return [
        ["" if k else name, what, shape, str(round(launches) or ""), number(ms, language)]
        for k, (what, shape, launches, ms) in enumerate(lines)
    ]


def located(location: Location, names: Sequence[str], language: str) -> list[Part]:
    sides = zip(names, (location.slow, location.fast), strict=True)
    name, side = (profiled := [pair for pair in sides if not total(pair[1], "whole")])[0]
    shares = {kind: location.share(kind) if location.is_known else total(side, kind) / total(side) for kind in KINDS}
    ranked = sorted((kind for kind in KINDS if abs(shares[kind]) >= 0.01), key=lambda kind: -shares[kind])
    parts = ", ".join(f"{KIND_NAMES[kind](language)} {percent(shares[kind])}" for kind in ranked)
    text = (_SPLIT if location.is_known else _ONE_SIDE)(language, {"parts": parts, "side": name})
    text += _NEGATIVE(language) * any(shares[kind] < 0 for kind in ranked)
    rows = [row for name, side in profiled for row in _rows(name, side, language)]
    table = Table(_OPERATIONS.split(language), rows, 3, _WHERE(language))
    return [Paragraph(f"{text} {guilty_words(location, language)}".strip()), table]
