"""`predict`: a saved run on new rows, which are read, encoded and scaled as the training rows were."""

import codecs
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from handgrad.backends import open_backend, out_of_memory_as_error
from handgrad.backends.baselines.jax_autodiff import JaxFormulaOps
from handgrad.errors import HandgradError, one_of
from handgrad.model import Network
from handgrad.system.words import Note, as_text
from handgrad.training.data import DataSource, Schema, read
from handgrad.training.data.source import is_frame
from handgrad.training.display import Display
from handgrad.training.folder import DESCRIPTION, RunFolder
from handgrad.training.migration import never_read
from handgrad.training.problem import as_input, network_of, require_fit, require_text_files
from handgrad.training.scaling import Scaling, missing_words, read_block
from handgrad.training.settings import DIALECT, checked_options, flag

if TYPE_CHECKING:
    import pandas

_BLOCK_ELEMENTS = 2**23  # of the widest layer
_OPTIONS = (*DIALECT, "date_order", "device")

Columns = list[np.ndarray]  # of one block of rows


def predict(
    folder: str | os.PathLike[str], data: Any, *, probabilities: bool = False, quiet: bool = False, **options: Any
) -> "pandas.DataFrame":
    """One row for each row of `data`, a path, a DataFrame or an array, from the run that `train` saved in `folder`.

    The key comes first, if `data` has it, and a DataFrame's index is kept. A classifier gives `prediction`, a class's
    name, and its `probability`, or with `probabilities` that of every class. Any other network gives its targets, in
    their own units. The options are `device`, and `header`, `separator`, `decimal`, `encoding` and `date_order`,
    which default to those of the run.
    """
    import pandas

    if not isinstance(folder, str | os.PathLike):
        raise HandgradError(f"folder must be a path, not {folder!r}")
    names, blocks = predictions(Path(folder), data, probabilities, options, Display(quiet).note)
    table = pandas.DataFrame(dict(enumerate(map(np.concatenate, zip(*blocks, strict=True))))).set_axis(names, axis=1)
    keys = [name for name in RunFolder(Path(folder)).description()[1].keys if name in names]
    if is_frame(data):
        table = table.set_axis(data.index).drop(columns=[name for name in keys if name in data.index.names])
        return table.assign(**{name: data[name].array for name in keys if name in getattr(data, "columns", ())})
    return table.astype({name: "int64" for name in keys if table[name].str.fullmatch("0|-?[1-9][0-9]{0,17}").all()})


def predictions(
    path: Path, data: Any, probabilities: bool, options: dict[str, Any], note: Note
) -> tuple[list[str], Iterator[Columns]]:
    """The columns' names, and their values block by block."""
    folder = RunFolder(path)
    saved, schema = folder.description()
    given = checked_options({one_of("option", name, _OPTIONS): value for name, value in options.items()})
    settings = replace(replace(saved, device=None), **given)
    if saved.formula is None:
        net = network_of(settings, schema)
    else:  # no user code is run, so the folder may come from anyone
        net = Network.from_formula(saved.network, saved.n, saved.formula, str(path / DESCRIPTION))
    require_fit(net, schema)
    if probabilities and not schema.classes:
        raise HandgradError(f"{net} predicts numbers, which have no probabilities")
    if "date_order" in given and all(feature.role != "date" for feature in schema.features):
        raise HandgradError(f"--date-order has no effect, since the run in {path} has no column of dates")
    engine = open_backend("jax-autodiff", net, "fp32", settings.device)
    params, scaling = folder.weights(net), folder.scaling(net)
    of_cells: dict[str, Any] = {
        "missing": saved.missing,
        "spellings": saved.spellings,
        "date_order": given.get("date_order"),
    }
    data = as_input("data", data)
    exclude = saved.exclude if "keys" in saved.schema else never_read(data)  # format 1 left out other files
    source = DataSource(data, target=settings.target, exclude=exclude, **of_cells, **settings.dialect)
    kept = {name: value for name, value in saved.dialect.items() if value is not None and name not in given}
    if kept and isinstance(source.data, Path):
        words = " ".join(_as_typed(name, value) for name, value in kept.items())
        note(f"Reading {source.data} as the training data was read: {words}. Override these if this file differs.")
    rows = read(source, net.target, note, like=schema, needs_targets=False)
    require_text_files(given, rows)
    keys = rows.keys.columns if rows.keys else []
    origins = np.array(schema.origins if net.target == "input" else schema.target_origins)
    size = min(len(rows.x), max(1, _BLOCK_ELEMENTS // max(max(shape) for shape in net.shapes.values())))

    @jax.jit
    def outputs(params: Any, scaling: Scaling, x: Any) -> Any:
        out = net.run_predict(JaxFormulaOps(engine.precision, engine.device, None), params, scaling.inputs(x))
        return jax.nn.softmax(out) if schema.classes else scaling.in_users_units(out)

    def blocks() -> Iterator[Columns]:
        incomplete = 0
        with out_of_memory_as_error(net, size):
            held = jax.tree.map(lambda array: engine.convert(array, "fp32", None), (params, scaling))
            for start in range(0, len(rows.x), size):
                block, missing = read_block(rows.x, start, min(start + size, len(rows.x)), rows.locate)
                out = np.asarray(outputs(*held, np.resize(block, (size, net.n))))[: len(block)]
                if len(wrong := np.flatnonzero(~np.isfinite(out).all(axis=1))):
                    place = rows.origin.place(start + wrong[0])
                    raise HandgradError(f"{place}: the prediction is not finite; look for a huge value there")
                incomplete += missing
                of_keys = [key.slice(start, len(block)).to_numpy() for key in keys]
                yield of_keys + _columns(out + origins if origins.any() else out, schema, probabilities)
        if incomplete and not rows.is_scanned:
            note(missing_words(incomplete, rows))

    key_names = rows.keys.column_names if keys else []
    own = [f"{name} (predicted)" if name in key_names else name for name in _names(net, schema, probabilities)]
    return [*key_names, *own], blocks()


def _as_typed(option: str, value: str | bool) -> str:
    return f"{flag(option)} {value!r}" if isinstance(value, str) else flag(option if value else f"no_{option}")


def _names(net: Network, schema: Schema, probabilities: bool) -> list[str]:
    if schema.classes:
        chances = [f"probability of {name}" for name in schema.classes] if probabilities else ["probability"]
        return ["prediction", *chances]
    if net.target != "input":
        return schema.targets
    return [name for feature in schema.features for name in feature.inputs]


def _columns(out: np.ndarray, schema: Schema, probabilities: bool) -> Columns:
    if not schema.classes:
        return list(out.T)
    return [np.array(schema.classes, object)[out.argmax(axis=1)], *(out.T if probabilities else [out.max(axis=1)])]


def as_csv(names: list[str], blocks: Iterable[Columns]) -> Iterator[str]:
    """Yields the text block by block. The header comes with the first rows, so bad input leaves no output at all."""
    header = [[*map(_text_cell, names)]]
    for columns in blocks:
        cells = [map(_text_cell, column) if column.dtype == object else column.astype(str) for column in columns]
        yield "".join(",".join(row) + "\n" for row in (*header, *zip(*cells, strict=True)))
        header = []


def write_csv(path: Path, names: list[str], blocks: Iterable[Columns]) -> None:
    """The file has a byte order mark if it is not all ASCII, or Excel would read it in another encoding."""
    with tempfile.TemporaryFile(dir=path.parent) as body, path.open("wb") as file:
        is_ascii = True
        for text in as_csv(names, blocks):
            is_ascii &= text.isascii()
            body.write(text.encode())
        body.seek(0)
        file.write(b"" if is_ascii else codecs.BOM_UTF8)
        shutil.copyfileobj(body, file)


@functools.lru_cache(2**16)
def _text_cell(name: str) -> str:
    """A name that a spreadsheet shows as spelt stays a number. Quotes also keep a semicolon from ending a cell."""
    cell = name if re.fullmatch(r"-?(0|[1-9][0-9]{0,10})(\.[0-9]*[1-9])?", name) else as_text(name)
    return '"' + cell.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', cell) else cell
