"""Pairs the rows of a table with those of a table of labels, by the columns that both have."""

from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from handgrad.errors import HandgradError
from handgrad.training.data.cells import listed, name_key, shortened
from handgrad.training.data.choosing import given_roles, is_named, named_keys
from handgrad.training.data.dataset import Samples, Targets
from handgrad.training.data.source import ReadRequest
from handgrad.training.data.tables import open_table


def with_named_indexes(data: Any, labels: Any) -> tuple[Any, Any]:
    """pandas pairs rows by their index, so where two differ, they become a column of one name."""
    names = [ours or theirs for ours, theirs in zip(data.index.names, labels.index.names, strict=False)]
    if (
        data.index.equals(labels.index)
        or data.index.nlevels != labels.index.nlevels
        or names[0] in getattr(data, "columns", ())
    ):
        return data, labels
    names = [name or f"index {level or ''}".strip() for level, name in enumerate(names)]
    return data.rename_axis(names), labels.rename_axis(names)


def shared_key(data: Any, labels: Any, request: ReadRequest) -> list[str]:
    """Empty if the rows are paired by position. pandas calls columns 0, 1 and so on, which says nothing."""
    quiet = replace(request, note=len)
    table, others = (
        open_table(data, quiet),
        open_table(labels, replace(quiet, source=replace(quiet.source, header=None))).names,
    )
    if not (is_named(table.names) and is_named(others)):
        return []
    both = {*map(name_key, others)} - {*map(name_key, (request.source.target or "").split(","))}
    shared = [place for place, name in enumerate(table.names) if name_key(name) in both and not name.isdigit()]
    roles = given_roles(table.names, str(table.path), request.source) if not request.like else {}
    known = [p for p in shared if roles.get(p) == "key" or (request.like and table.names[p] in request.like.keys)]
    known = known or [place for place in shared if place in (*named_keys(table.names), *table.unlikely)] or shared
    return [table.names[place] for place in known] if len(known) < len(others) else []


def joined(samples: Samples, labels: Samples) -> Targets:
    """The labels in the order of the samples."""
    assert labels.targets
    names, targets = listed(samples.keys.column_names), labels.targets
    ours, theirs = (
        pc.binary_join_element_wise(*(keys[name] for name in sorted(keys.column_names, key=name_key)), ", ")
        for keys in (samples.keys, labels.keys)
    )
    if ours.equals(theirs):
        return targets
    firsts, rows = pc.index_in(theirs, theirs).to_numpy(), pc.index_in(ours, theirs)
    for part, keys, wrong, fault in (
        (labels, theirs, pa.array(firsts != range(len(firsts))), "is in an earlier row too"),
        (samples, ours, rows.is_null(), f"is not in {labels.origin}"),
        (labels, theirs, pc.invert(pc.is_in(theirs, ours)), f"is not in {samples.origin}"),
    ):
        if (row := pc.index(wrong, True).as_py()) >= 0:
            raise HandgradError(
                f"{part.origin.place(row)}: the key {shortened(keys[row].as_py())} {fault}, "
                f"so the labels cannot be joined by {names}"
            )
    return replace(targets, parts=[targets.parts[0][rows.to_numpy()]], origin=samples.origin)
