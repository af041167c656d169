"""What `train` prints at the end."""

from rich.cells import cell_len, set_cell_size

from handgrad.system.words import count
from handgrad.training.job import TrainingResult

_MOST_SHOWN, _NAME_WIDTH = 12, 16  # classes of a confusion matrix on the terminal, and letters of their names
_MOST_MISTAKES = 3


def summary_of(result: TrainingResult) -> str:
    """The last line has the score and the folder."""
    rows = count(result.scored_rows, f"{result.scored_on.replace('held-out', 'validation')} row")
    if result.accuracy is None:
        score, baseline = (
            f"RMS error {result.rmse:.4g}",
            f"the training rows' mean has an RMS error of {result.baseline_rmse:.4g}",
        )
        more = "" if result.r2 is None else f" R² is {result.r2:.3f}."
    else:
        score, more = f"Accuracy {result.accuracy:.2%}", ""
        baseline = f"the commonest class, {result.baseline_class!r}, has an accuracy of {result.baseline_accuracy:.2%}"
    return "\n".join(
        [
            *_confusion(result.confusion or [], result.classes or []),
            *_ending(result),
            f"Baseline: always predicting {baseline}.",
            f"{score} and loss {result.loss:.4g} on {rows}.{more} The run is in {result.folder}",
        ]
    )


def _ending(result: TrainingResult) -> list[str]:
    epochs, kept = count(result.epochs, "epoch"), f"The weights are those of epoch {result.kept_epoch:,}, the best."
    if result.stopped_by == "patience":
        return [f"Training stopped after {epochs}, because the loss no longer improved. {kept}"]
    if result.stopped_by == "max_epochs":
        return [f"Training reached its cap of {epochs}; --resume with a larger --max-epochs goes on. {kept}"]
    return [kept] * (result.kept_epoch != result.epochs)


def _confusion(counts: list[list[int]], classes: list[str]) -> list[str]:
    if len(counts) > _MOST_SHOWN:
        cells = [(n, true, said) for true, row in enumerate(counts) for said, n in enumerate(row) if n and true != said]
        worst = sorted(cells, key=lambda cell: -cell[0])[:_MOST_MISTAKES]
        words = ", ".join(f"{classes[true]!r} as {classes[said]!r} in {count(n, 'row')}" for n, true, said in worst)
        return [f"The commonest mistakes are {words}. --json has the confusion matrix."] * bool(worst)
    if not counts:
        return []
    names = [_short(name) for name in classes]
    table = [["", *names], *([name, *(f"{n:,}" for n in row)] for name, row in zip(names, counts, strict=True))]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(" " * (w - cell_len(cell)) + cell for cell, w in zip(row, widths, strict=True)) for row in table)
    return ["Confusion matrix, with a row for each true class and a column for each predicted class:", *lines]


def _short(name: str) -> str:
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if cell_len(name) <= _NAME_WIDTH else set_cell_size(name, _NAME_WIDTH - 1) + "…"
