"""The `train` and `predict` commands."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli import options
from handgrad.cli.options import named_sizes, option
from handgrad.cli.output import libraries_print_to_stderr, note, print_json
from handgrad.errors import HandgradError

_NET_HELP = "A variant from 1 to 18, layer sizes such as 784-256-10, mlp for sizes from the data, or a .py file."


def train(
    net: Annotated[str, typer.Argument(metavar="NET", help=_NET_HELP)],
    data: Annotated[Path | None, option("A file or a folder.  [default: synthetic data]")] = None,
    labels: Annotated[Path | None, option("The targets, if they are in a file of their own.")] = None,
    target: Annotated[str | None, option("The column to predict, by name or number.", metavar="COLUMN")] = None,
    test: Annotated[Path | None, option("A test set, which is scored once, at the end.")] = None,
    test_labels: Annotated[Path | None, option("The targets of --test.")] = None,
    exclude: Annotated[str | None, option("Files of the folder, or npz keys, not to read.", metavar="NAMES")] = None,
    held_out: Annotated[float | None, option("The share of validation rows.  [default: 0.2; 10,000 at most]")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run's folder.")] = Path("run"),
    resume: Annotated[bool, option("Continue the run in --out, with its options.", "--resume")] = False,
    overwrite: Annotated[bool, option("Move the run in --out aside, and start anew.", "--overwrite")] = False,
    epochs: Annotated[
        int | None,
        option("Train for exactly this many.  [default: until validation stops improving; 10 on synthetic data]"),
    ] = None,
    max_epochs: Annotated[int | None, option("The cap on a run without --epochs.  [default: 1000]")] = None,
    patience: Annotated[
        int | None, option("Stop after this many epochs with no improvement.  [default: 6 to 60]")
    ] = None,
    batch: Annotated[int | None, option("Rows in a batch.  [default: 256; fewer on little data]")] = None,
    optimizer: Annotated[str | None, option("sgd, momentum, adam or adamw.  [default: adam]")] = None,
    lr: Annotated[
        float | None,
        option(
            "The learning rate.  [default: 0.001; 0.01 for sgd and momentum; "
            "0.003 for a regression by mlp without --epochs]"
        ),
    ] = None,
    schedule: Annotated[
        str | None, option("The rate is constant, cosine or plateau.  [default: plateau; constant with --epochs]")
    ] = None,
    warmup: Annotated[
        int | None, option("The cosine schedule's warm-up.  [default: 5% of all]", metavar="STEPS")
    ] = None,
    weight_decay: Annotated[
        float | None, option("The weight decay.  [default: 0; 0.01 for adamw; 1 / rows for mlp without --epochs]")
    ] = None,
    seed: Annotated[int | None, option("For the weights, the split, the order and dropout.  [default: 0]")] = None,
    backend: Annotated[str | None, option("The back end.  [default: jax]")] = None,
    precision: options.TrainingPrecision = None,
    device: options.Device = None,
    hidden: Annotated[
        str | None, option("The hidden layers of mlp, such as 128,64.  [default: 256]", metavar="SIZES")
    ] = None,
    n: Annotated[int | None, option("The input width of a variant.  [default: the data's, or 1024]", "--n")] = None,
    m: options.M = None,
    size: options.Size = None,
    dropout: Annotated[
        float | None, option("The dropout rate of the hidden layers.  [default: 0; 0.1 in variant 2]")
    ] = None,
    loss: options.Loss = None,
    samples: Annotated[int | None, option("Rows of synthetic data.  [default: 10240]")] = None,
    standardize: Annotated[
        bool | None, option("Scale columns by the training rows.  [default: yes]", "--standardize/--no-standardize")
    ] = None,
    numeric: Annotated[str | None, option("Columns that are numbers.", metavar="COLUMNS")] = None,
    date: Annotated[str | None, option("Columns that are dates or times.", metavar="COLUMNS")] = None,
    categorical: Annotated[str | None, option("Columns that are categories.", metavar="COLUMNS")] = None,
    key: Annotated[str | None, option("Columns that name the rows, for the predictions.", metavar="COLUMNS")] = None,
    ignore: Annotated[str | None, option("Columns to leave out.", metavar="COLUMNS")] = None,
    date_order: options.DateOrder = None,
    missing: Annotated[
        str | None, option("What marks a missing value.  [default: NA, NULL, ? and the like]", metavar="WORDS")
    ] = None,
    spellings: Annotated[str | None, option("keep or merge values such as Male and male, or 1 and 1.0.")] = None,
    header: options.Header = None,
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    stream: Annotated[
        bool | None,
        option("Stream the data, or keep it on the device.  [default: by its size]", "--stream/--no-stream"),
    ] = None,
    vram: Annotated[
        str | None, option("Stay within this much of the GPU.  [default: all that is free]", metavar="SIZE")
    ] = None,
    micro_batch: Annotated[int | None, option("Rows on the device at a time.  [default: by the plan]")] = None,
    save_every: Annotated[
        float | None, option("The time between checkpoints.  [default: by their cost]", metavar="SECONDS")
    ] = None,
    devices: Annotated[int | None, option("Devices that share each batch.  [default: one a process]")] = None,
    coordinator: Annotated[str | None, option("The address of the process of rank 0.", metavar="HOST:PORT")] = None,
    processes: Annotated[int | None, option("The number of processes that train together.")] = None,
    rank: Annotated[int | None, option("This process's number, from 0.")] = None,
    timeout: options.Timeout = 3600,
    as_json: options.Json = False,
) -> None:
    """Train a network on your data, or on synthetic data, and save the run in a folder.

    Example: handgrad train mlp --data penguins.csv --target species --out penguins
    """
    given = {name: value for name, value in locals().items() if name != "as_json"}
    given["size"] = named_sizes(size) or None
    from handgrad.training import job
    from handgrad.training.summary import summary_of

    with libraries_print_to_stderr():
        result = job.train(**given)
    if as_json:
        return print_json({name: value for name, value in vars(result).items() if name != "params"})
    return print(summary_of(result))


def predict(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of train.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Rows in any format that train reads.")],
    out: Annotated[Path | None, option("The CSV file to write.  [default: standard output]", metavar="FILE")] = None,
    probabilities: Annotated[bool, option("Give the probability of every class.", "--probabilities")] = False,
    header: options.Header = None,
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    date_order: options.DateOrder = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Print a trained network's predictions as CSV, one row for each row of FILE.

    Example: handgrad predict penguins new-penguins.csv --out species.csv
    """
    from handgrad.system.folders import creating, require_writable
    from handgrad.training.prediction import as_csv, predictions, write_csv

    if out and os.path.lexists(out):
        raise HandgradError(f"{out} exists already; choose another --out")
    given = {"header": header, "separator": separator, "decimal": decimal, "encoding": encoding, "device": device}
    names, blocks = predictions(folder, file, probabilities, given | {"date_order": date_order}, note)
    if out:
        require_writable(out.parent)
        with creating(out) as unfinished:
            write_csv(unfinished, names, blocks)
        print_json({"file": str(out)}) if as_json else note(f"Wrote {out}")
    elif as_json:
        rows = (zip(*(column.tolist() for column in columns), strict=True) for columns in blocks)
        print_json({"predictions": [dict(zip(names, row, strict=True)) for block in rows for row in block]})
    else:
        sys.stdout.writelines(as_csv(names, blocks))
