"""The tables of `compare_tables.py`. This file is no script."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.model_selection import KFold

_FOLDS = 3
_TRAINING_ROWS, _TEST_ROWS = 3000, 5000  # of a made-up table


@dataclass(frozen=True)
class Table:
    """Only scikit-learn's pipeline is told the task, the keys and the dates."""

    rows: pd.DataFrame
    target: str
    classifies: bool
    keys: tuple[str, ...] = ()
    dates: tuple[str, ...] = ()
    is_made_up: bool = False

    def splits(self, seed: int) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """Yields training rows and test rows. Each row of a real table is tested once. All keep the table's order."""
        if self.is_made_up:
            is_test = np.random.default_rng(seed).permutation(len(self.rows)) < _TEST_ROWS
            yield self.rows[~is_test], self.rows[is_test]
            return
        for training, test in KFold(_FOLDS, shuffle=True, random_state=seed).split(self.rows):
            yield self.rows.iloc[training], self.rows.iloc[test]


def tables(penguins: Path, seed: int) -> dict[str, Table]:
    birds, random, rows = pd.read_csv(penguins), np.random.default_rng(seed), _TRAINING_ROWS + _TEST_ROWS
    x, y = datasets.make_friedman1(rows, noise=1, random_state=seed)
    friedman = pd.DataFrame(x).add_prefix("x").assign(value=y).round(5)
    return {
        "iris": Table(datasets.load_iris(as_frame=True).frame, "target", True),
        "wine": Table(datasets.load_wine(as_frame=True).frame, "target", True),
        "breast cancer": Table(datasets.load_breast_cancer(as_frame=True).frame, "target", True),
        "digits": Table(datasets.load_digits(as_frame=True).frame, "target", True),
        "diabetes": Table(datasets.load_diabetes(as_frame=True, scaled=False).frame, "target", False),
        "penguins, species": Table(birds, "species", True),
        "penguins, mass": Table(birds.dropna(subset="body_mass_g"), "body_mass_g", False),
        "Friedman 1": Table(friedman, "value", False, is_made_up=True),
        "rentals": Table(_rentals(random, rows), "rentals", False, ("record",), ("time",), True),
        "houses": Table(_houses(random, rows), "price", False, ("listing",), ("sold",), True),
        "customers": Table(_customers(random, rows), "left", True, ("CustomerNo",), ("joined",), True),
    }


def _zipf(random: np.random.Generator, kinds: int, rows: int) -> np.ndarray:
    """Most of the kinds are rare."""
    chances = np.arange(1, kinds + 1) ** -1.3
    return random.choice(kinds, rows, p=chances / chances.sum())


def _rentals(random: np.random.Generator, rows: int) -> pd.DataFrame:
    """Hourly demand with two rush hours on working days, a season, a trend and weather."""
    hours = np.sort(random.choice(2 * 365 * 24, rows, replace=False))
    time, sky = pd.Timestamp("2022-01-01") + pd.to_timedelta(hours, "h"), _zipf(random, 5, rows)
    hour, season = hours % 24, -np.cos(2 * np.pi * hours / (365 * 24))
    warmth = 12 + 10 * season + random.normal(0, 4, rows)
    rush, leisure = np.exp(-((hour - 8) ** 2) / 3) + np.exp(-((hour - 17) ** 2) / 5), np.exp(-((hour - 14) ** 2) / 20)
    demand = 20 + 200 * np.where(time.day_of_week < 5, rush, leisure) * (1 + warmth / 40) * (1 + hours / 40_000)
    return pd.DataFrame(
        {
            "record": np.arange(1, rows + 1),
            "time": time.strftime("%Y-%m-%d %H:%M"),
            "warmth": warmth.round(1),
            "wind": random.gamma(3, 4, rows).round(1),
            "sky": np.array(["clear", "cloudy", "mist", "rain", "snow"])[sky],
            "rentals": random.poisson(np.maximum(demand * (1 - 0.15 * sky), 1)),
        }
    )


def _houses(random: np.random.Generator, rows: int) -> pd.DataFrame:
    """Skewed prices, with a code for each listing, 150 districts, dates written day first, and missing ages."""
    days, district = random.integers(0, 3650, rows), _zipf(random, 150, rows)
    area, age = random.lognormal(4.4, 0.35, rows), random.integers(0, 90, rows)
    level = random.normal(0, 0.25, 150)[district] + days / 8000 + 0.2 * np.exp(-age / 15) + random.normal(0, 0.1, rows)
    return pd.DataFrame(
        {
            "listing": [f"H-{code:06X}" for code in random.choice(2**24, rows, replace=False)],
            "sold": (pd.Timestamp("2014-01-01") + pd.to_timedelta(days, "D")).strftime("%d.%m.%Y"),
            "district": [f"district {k}" for k in district],
            "area": area.round(1),
            "rooms": np.maximum(1, area / 28 + random.normal(0, 0.6, rows)).round().astype(int),
            "age": np.where(random.random(rows) < 0.08, np.nan, age),
            "price": (3000 * area * np.exp(level)).round(-2).astype(int),
        }
    )


def _customers(random: np.random.Generator, rows: int) -> pd.DataFrame:
    """Sorted by class and then numbered, with 200 cities, and missing fees."""
    days, city, plan = random.integers(0, 2000, rows), _zipf(random, 200, rows), random.integers(0, 3, rows)
    fee, calls = random.gamma(6, 8, rows), random.poisson(1.5, rows)
    odds = (days - 1000) / 500 + (plan - 1) * (fee - 48) / 10 + 2 * (calls > 2) + random.normal(0, 1, 200)[city] - 1
    table = pd.DataFrame(
        {
            "joined": (pd.Timestamp("2019-01-01") + pd.to_timedelta(days, "D")).strftime("%Y-%m-%d"),
            "city": [f"city {k}" for k in city],
            "plan": np.array(["basic", "plus", "premium"])[plan],
            "fee": np.where(random.random(rows) < 0.05, np.nan, fee.round(2)),
            "calls": calls,
            "left": np.where(random.logistic(size=rows) < odds, "yes", "no"),
        }
    ).sort_values("left", kind="stable")
    table.insert(0, "CustomerNo", np.arange(10_001, 10_001 + rows))
    return table
