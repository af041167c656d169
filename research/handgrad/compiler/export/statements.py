"""A pass as straight-line code on whole matrices, with one assignment for each value that the derivation names."""

from collections import Counter
from collections.abc import Collection

from handgrad.compiler.codegen.equations import Names, formula
from handgrad.model.ir import Program, Value, needed
from handgrad.model.primitives import VIEWS


def assignments(
    program: Program, names: Names, results: list[Value], given: Collection[Value] = (), language: str = "numpy"
) -> tuple[list[Value], list[tuple[str, str]]]:
    """Which inputs and `given` values the results need, and each (name, formula) in the derivation's order."""
    calls = needed(program.values, results, given)
    taken = [value for value in calls if value in given or value.op == "input"]
    computed = [value for value in calls if value not in taken]
    uses = Counter(arg for value in computed for arg in value.args)
    lines = []
    for value in computed:
        if value in names or value in results or (uses[value] > 1 and value.op not in VIEWS | {"number"}):
            text = str(formula(value, names, language))
            lines.append((names[value], text))
    return taken, lines
