"""Shows the user what became of each column."""

from itertools import groupby

from rich.cells import cell_len, set_cell_size

from handgrad.system.words import count
from handgrad.training.data.cells import shortened
from handgrad.training.data.choosing import is_named
from handgrad.training.data.dataset import Samples, column_words
from handgrad.training.data.schema import Column, Schema

_MOST_LINES = 25
_MISSING = {"number": "the mean", "date": "the mean", "category": "all zeros"}


def _remark(columns: list[Column]) -> str:
    remarks, role = [*dict.fromkeys(column.remark for column in columns if column.remark)], columns[0].role
    if (missing := sum(column.missing for column in columns)) and role in _MISSING:
        return "; ".join([*remarks[:2], f"{count(missing, 'missing value')} taken as {_MISSING[role]}"])
    return "; ".join(remarks[:2])


def _names(names: list[str]) -> str:
    shown = [shortened(name)[1:-1] for name in names]
    return ", ".join(shown) if len(names) <= 3 else f"{shown[0]} … {shown[-1]} ({len(names):,} columns)"


def schema_table(samples: Samples, schema: Schema, of_target: list[str]) -> str:
    """A line for each column. In a wide table, the columns of one role share a line."""
    widths, columns = {feature.name: feature.width for feature in schema.features}, samples.stored
    groups = [[column] for column in columns]
    if len(groups) > _MOST_LINES or not is_named(samples.columns):
        groups = [[column for column in columns if column.role == "number"]]
        others = [column for column in columns if column.role != "number"]
        by_role = groupby(
            sorted(others, key=lambda c: c.role), lambda c: c.role if len(others) > _MOST_LINES else c.name
        )
        groups += [[*group] for _, group in by_role]
    lines = [("column", "role", "inputs", "")]
    for group in filter(None, groups):
        names = [column.name for column in group]
        lines.append((_names(names), group[0].role, f"{sum(widths.get(n, 0) for n in names) or '':}", _remark(group)))
    lines += [(_names(schema.targets), "target", "", "; ".join(of_target))] * bool(schema.targets)
    size = max(cell_len(line[0]) for line in lines)
    text = (
        f"  {set_cell_size(name, size)}  {role:8}  {inputs:>6}  {remark}".rstrip()
        for name, role, inputs, remark in lines
    )
    flags = "--numeric, --date, --categorical, --key and --ignore change a role." * (
        not all(c.is_given for c in columns)
    )
    return "\n".join([f"{samples.origin} has {count(len(samples.origin), 'row')}. {flags}".rstrip(), *text])


def differences(samples: Samples, of_target: list[str]) -> str:
    """For a file that was read by an earlier schema. Empty if nothing was missing or new."""
    remarks = [f"{column_words(column.name)}: {remark}" for column in samples.stored if (remark := _remark([column]))]
    if remarks[_MOST_LINES:]:
        remarks[_MOST_LINES:] = [f"{count(len(remarks) - _MOST_LINES, 'more column')} had missing or new values"]
    return "\n".join(f"In {samples.origin}, {remark}." for remark in (*remarks, *of_target))
