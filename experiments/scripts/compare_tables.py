"""Compares `handgrad.train`, given only the target, with scikit-learn's perceptron behind a pipeline.

    python experiments/scripts/compare_tables.py PENGUINS_CSV OUT_FOLDER [SEED ...]

It adds to OUT_FOLDER/tables.jsonl the records that are not there yet, and prints the table.
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import sklearn
from records import json_lines
from sample_tables import Table, tables
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import handgrad

SEEDS = (0, 1, 2)
Contender = Callable[[Table, pd.DataFrame, pd.DataFrame, int], np.ndarray]  # predicts the second frame's rows


def ours(table: Table, training: pd.DataFrame, test: pd.DataFrame, seed: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        training.to_csv(folder / "rows.csv", index=False)
        test.to_csv(folder / "new.csv", index=False)
        handgrad.train("mlp", folder / "rows.csv", target=table.target, seed=seed, out=folder / "run", quiet=True)
        predicted = handgrad.predict(folder / "run", folder / "new.csv", quiet=True)
    return predicted["prediction" if table.classifies else table.target].to_numpy()


def date_features(columns: pd.DataFrame) -> np.ndarray:
    """Each date's time, and the sine and cosine of its place in the day, the week and the year."""
    features = []
    for _, texts in columns.items():
        dates = pd.to_datetime(texts, dayfirst="." in texts.iloc[0]).dt
        turns = np.array([dates.hour / 24, dates.day_of_week / 7, dates.day_of_year / 365.25])
        features += [dates.year + turns[2], *np.sin(2 * np.pi * turns), *np.cos(2 * np.pi * turns)]
    return np.column_stack(features)


def preprocessing(table: Table, x: pd.DataFrame) -> ColumnTransformer:
    x = x.drop(columns=[*table.keys, *table.dates])
    one_hot = OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=10, sparse_output=False)
    return ColumnTransformer(
        [
            ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), list(x.select_dtypes("number"))),
            ("categories", one_hot, list(x.select_dtypes(exclude="number"))),
            ("dates", make_pipeline(FunctionTransformer(date_features), StandardScaler()), list(table.dates)),
        ]
    )


def theirs(table: Table, training: pd.DataFrame, test: pd.DataFrame, seed: int, **options: Any) -> np.ndarray:
    x, y = training.drop(columns=table.target), training[table.target]
    kind = MLPClassifier if table.classifies else MLPRegressor
    model = make_pipeline(preprocessing(table, x), kind(max_iter=3000, random_state=seed, **options))
    if table.classifies:
        classes, numbers = np.unique(y, return_inverse=True)
        return classes[model.fit(x, numbers).predict(test)]
    return TransformedTargetRegressor(model, transformer=StandardScaler()).fit(x, y).predict(test)


CONTENDERS: dict[str, Contender] = {
    "scikit-learn": theirs,
    "scikit-learn, early stopping": partial(theirs, early_stopping=True, n_iter_no_change=30),
    "handgrad": ours,
}


def error_of(contender: Contender, table: Table, seed: int) -> float:
    """The share of wrong classes, or the RMS error, over all the test rows."""
    errors = []
    for training, test in table.splits(seed):
        true, predicted = (
            test[table.target].to_numpy(),
            contender(table, training, test.drop(columns=table.target), seed),
        )
        errors += list(true.astype(str) != predicted.astype(str) if table.classifies else (true - predicted) ** 2)
    return float(np.mean(errors) ** (1 if table.classifies else 0.5))


def print_table(records: list[dict[str, Any]]) -> None:
    print(f"| table | error | {' | '.join(CONTENDERS)} | ratio to the better |\n|---|---|---:|---:|---:|---:|")
    for name, measure in {record["table"]: record["measure"] for record in records}.items():
        errors = [[r["error"] for r in records if (r["table"], r["by"]) == (name, by)] for by in CONTENDERS]
        *others, own = means = list(map(statistics.mean, errors))
        cells = [f"{float(f'{mean:.4g}'):,g}" if measure == "RMS" else f"{mean:.2%}" for mean in means]
        print(f"| {name} | {measure} | {' | '.join(cells)} | {own / min(others):.2f} |")


def main(penguins: str, out: str, *seeds: str) -> None:
    path = Path(out) / "tables.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    done = {(record["table"], record["seed"], record["by"]) for record in records}
    versions = {"handgrad": handgrad.__version__, "scikit-learn": sklearn.__version__}
    for by, contender in CONTENDERS.items():
        for seed in map(int, seeds or SEEDS):
            for name, table in tables(Path(penguins), seed).items():
                if (name, seed, by) not in done:
                    case = {"table": name, "seed": seed, "by": by, "measure": "wrong" if table.classifies else "RMS"}
                    records.append({"format_version": 1, **case, "error": error_of(contender, table, seed), **versions})
                    path.write_bytes(json_lines(records))
    print_table(records)


if __name__ == "__main__":
    main(*sys.argv[1:])
