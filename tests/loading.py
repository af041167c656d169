"""Reads a source whole, for the tests of handgrad.training.data."""

from types import SimpleNamespace

import numpy as np
import pytest

from handgrad import HandgradError
from handgrad.training.data import DataSource, read


def whole(rows):
    rows.take(np.arange(len(rows)), out := np.empty((len(rows), rows.width), rows.dtype))
    return out


def load(data, task="labels", like=None, needs_targets=True, **options):
    notes = []
    dataset = read(DataSource(data, **options), task, notes.append, like, needs_targets)
    x, y, schema = whole(dataset.x), None if dataset.y is None else whole(dataset.y), dataset.schema
    x = (x + np.array(schema.origins)).astype(x.dtype) if any(schema.origins) else x
    return SimpleNamespace(x=x, y=y, schema=schema, notes="\n".join(notes), dataset=dataset)


def refusal(*arguments, **options):
    with pytest.raises(HandgradError) as caught:
        load(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
