"""Each column's role, the task, and what `predict` makes of them."""

import csv
import io
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest

import handgrad
from handgrad.system.words import as_text
from handgrad.training import prediction, scaling
from handgrad.training.data import DataSource, read
from handgrad.training.problem import pose
from handgrad.training.settings import settled
from loading import load, refusal, whole
from project import TESTS

ROWS = 120
K, NOISE = np.arange(ROWS), np.random.default_rng(0).normal(size=ROWS).round(3)
SHUFFLED = np.random.default_rng(1).permutation(ROWS)
TIMES = pd.Timestamp("2023-11-20") + pd.to_timedelta(K * 97, "h") + pd.to_timedelta(K, "min")


@pytest.fixture
def table(tmp_path):
    def table(file="table.csv", **columns):
        with (tmp_path / file).open("w", encoding="utf-8", newline="") as out:
            csv.writer(out).writerows([columns, *zip(*columns.values(), strict=True)])
        return tmp_path / file

    return table


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr("handgrad.training.curve.curve_picture", lambda *_: b"")
    monkeypatch.chdir(tmp_path)
    return lambda *data, net="mlp", **options: handgrad.train(net, *data, **{"epochs": 1, "batch": 24} | options)


def roles(found):
    return dict(re.findall(r"^  (\w+) +(number|date|category|key|unused|target)\b", found.notes, re.M))


@pytest.mark.parametrize(
    ("name", "values", "classes"),
    [
        ("price", 5000 + 37 * K, None),
        ("mpg", K % 5 / 2, None),
        ("rings", 1 + K % 30, None),
        ("label", np.minimum(K, 40), None),
        ("label", K % 30, 30),
        ("quality", 3 + K % 6, 6),
        ("zip", np.char.zfill((K % 30).astype(str), 5), 30),
        ("kind", np.array(["a", "b"])[K % 2], 2),
    ],
)
def test_the_task_follows_from_the_target(table, name, values, classes):
    found = load(table(x=NOISE, **{name: values}), None, target=name)
    assert ("classification" if classes else "regression") in found.notes
    if classes:
        assert np.array(found.schema.classes)[found.y[:, 0]].tolist() == values.astype(str).tolist()
    else:
        assert found.schema.classes is None and found.y[:, 0].tolist() == values.tolist()


def test_the_task_of_arrays_and_of_several_targets():
    x = NOISE[:, None]
    widths = [
        len(load(x, None, labels=y).schema.classes or ()) for y in (NOISE, 7 * K, K % 30, np.eye(3)[K % 3], x * [1, 2])
    ]
    assert widths == [0, 0, 30, 3, 0]


def test_the_loss_or_the_layer_sizes_override_the_task(table, train):
    path = table(x=NOISE, age=20 + K % 30)
    with pytest.raises(handgrad.HandgradError, match="use 1-4-1 to predict its numbers, or give --loss cross-entropy"):
        train(path, net="1-4-7")
    assert len(read(DataSource(path), None, len, outputs=30).schema.classes) == len(load(path).schema.classes) == 30
    assert load(table(x=NOISE, y=K % 2), "values").y[:2].tolist() == [[0], [1]]
    assert "line 2, column 'y': 'a' is not a number" in refusal(table(x=NOISE, y=["a", "b"] * 60), "values")
    assert "line 5, column 'y': 'x' is not" in refusal(table(x=NOISE, y=[1, 2, 3, "x", *NOISE[4:]]), None)


def test_each_column_gets_its_role_and_each_role_has_its_flag(table):
    tickets = [f"{'' if k % 4 else 'KX '}{1000 + 7 * (k % 100)}" for k in K]
    path = table(
        who=1 + SHUFFLED,
        ticket=tickets,
        zip=np.array(["02134", "10001"])[K % 2],
        doors=np.array(["2", "4", "5more"])[K % 3],
        when=TIMES.strftime("%Y%m%d"),
        year=1900 + K,
        second=1_700_000_000 + K,
        y=K % 2,
    )
    expected = {"who": "key", "ticket": "unused", "zip": "category", "doors": "category", "when": "date", "y": "target"}
    assert roles(load(path)) == expected | dict.fromkeys(("year", "second"), "number")
    flags = {"numeric": "who,zip,when", "categorical": "ticket", "key": "second", "ignore": "doors"}
    changed = {"who": "number", "zip": "number", "when": "number", "ticket": "category", "second": "key"}
    assert roles(load(table("day.csv", when=["20240131", "20240201"] * 60, y=K % 2), date="when"))["when"] == "date"
    assert roles(load(path, **flags)) == changed | {"doors": "unused", "year": "number", "y": "target"}
    assert "is given two roles" in refusal(path, numeric="zip", key="zip")


def test_an_option_with_no_column_to_act_on_is_refused(train):
    for option in ({"date_order": "dmy"}, {"missing": "-1"}, {"spellings": "keep"}):
        with pytest.raises(handgrad.HandgradError, match="has no effect on the columns of the array"):
            train(NOISE[:, None], NOISE, **option)


def test_a_wide_table_is_summarised(table):
    found = load(table(**{f"p{k}": NOISE for k in range(100)}, kind=["a", "b"] * 60, y=K % 2))
    assert re.search(r"p0 … p99 \(100 columns\) +number +100\n +kind +category +2 ", found.notes)


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_a_long_file_does_not_change_a_role(table, order):
    k = np.arange(30_000)[::order]
    columns = {
        "code": np.where(k < 22_000, k % 9, np.char.add("KX", (k % 9).astype(str))),
        "town": np.where(k < 11_000, np.char.add("t", k.astype(str)), np.where(k % 2, "Paris", "Rome")),
        "late": np.where(k < 29_000, "", k % 7),
        "day": np.where(k < 29_000, "03/04/2024", "13/04/2024"),
        "pad": np.full(len(k), "." * 60),
    }
    found = load(table(**columns, y=k % 2), ignore="pad")
    code, town, late, day = found.schema.features
    assert (code.width, town.categories, town.width, late.role, day.order) == (
        18,
        ["Paris", "Rome"],
        3,
        "number",
        "dmy",
    )
    assert found.x[:, 18:21].sum(axis=0).tolist() == [9500, 9500, 11_000]


def test_a_word_among_numbers_is_refused_until_it_is_named(table):
    path = table(x=["unknown"] * 30 + [-999, *NOISE[31:]], y=K % 2)
    assert "line 2, column 'x': 'unknown' is not a number; correct it, name it with --missing" in refusal(path)
    expected = np.where(K > 30, NOISE, np.nan).astype(np.float32)
    np.testing.assert_array_equal(load(path, missing="unknown,-999").x[:, 0], expected)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%d/%m/%y %H:%M",
        "%-m/%-d/%Y %-I:%M %p",
        "%d-%b-%y %H:%M",
        "%B %d, %Y %H:%M",
        "%a, %d %b %Y %H:%M:%S GMT",
    ],
)
def test_a_date_becomes_its_time_and_its_places_in_the_day_the_week_and_the_year(table, spelling):
    found = load(table(when=["", *TIMES.strftime(spelling)[1:]], y=K % 2))
    days = ((TIMES - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()[1:]
    waves = [wave(2 * np.pi * days / period) for period in (1, 7, 365.2425) for wave in (np.sin, np.cos)]
    x = whole(found.dataset.x)
    np.testing.assert_allclose(x[1:], np.column_stack([days - days[0], *waves]), atol=1e-4)
    assert np.isnan(x[0]).all()


def test_an_unsettled_order_of_day_and_month_is_asked_about(table):
    path = table(when=["03/04/2024", "04/04/2024"] * 3, y=[0, 1] * 3)
    assert "line 2, column 'when': '03/04/2024' may have the day or the month first; give --date-order" in refusal(path)
    assert [np.ptp(load(path, date_order=order).x[:, 0]) for order in ("dmy", "mdy")] == [1, 31]
    schema = load(table("dmy.csv", when=["03/04/2024", "13/04/2024"], y=[0, 1])).schema
    for cells, days in ((["04/04/2024"], [1]), (["5 April 2024"], [2])):
        later = load(table(when=cells, other=cells), like=schema, needs_targets=False)
        assert whole(later.dataset.x)[:, 0].tolist() == days
    turned = table(when=["04/06/2024", "04/13/2024"], other=[1, 2])  # another order, or one mistyped cell
    assert "'04/13/2024' is not a date with the day first" in refusal(turned, like=schema, needs_targets=False)
    assert whole(load(turned, like=schema, needs_targets=False, date_order="mdy").dataset.x)[:, 0].tolist() == [3, 10]
    assert np.ptp(load(table(when=["31.12.2024", "01.01.2025"], y=[0, 1])).x[:, 0]) == 1
    wrong = table(when=[*TIMES.strftime("%d.%m.%Y")[1:], "31.02.2024"], y=K % 2)
    assert "line 121, column 'when': '31.02.2024' is not a date" in refusal(wrong)


@pytest.mark.parametrize("form", ["csv", "frame", "float64", "int64"])
def test_columns_are_centred_before_they_are_narrowed(table, form):
    seconds = 1_700_000_000 + K
    if form in ("csv", "frame"):
        data, labels = (
            table(t=seconds, y=seconds + 5) if form == "csv" else pd.DataFrame({"t": seconds, "y": seconds + 5}),
            None,
        )
    else:
        data, labels = seconds.astype(form)[:, None], seconds + 5
    found = load(data, None, labels=labels)
    for each in (found, load(data, None, found.schema, labels=labels)):
        assert (whole(each.dataset.x)[:, 0] + np.float64(found.schema.origins)).tolist() == seconds.tolist()
        assert (each.y[:, 0] + np.float64(found.schema.target_origins)).tolist() == (seconds + 5).tolist()


def test_times_are_learnt_and_a_constant_column_has_no_effect(train):
    x = np.column_stack([1.7e9 + K % 60, np.tile([0.3, 0.30000004], 60), np.zeros(ROWS)])
    assert train(x, 2e9 + 2 * (K % 60), epochs=20, lr=0.01).rmse < 2
    same, other = (handgrad.predict("run", x + more * np.array([0, 1, 1e6])).iloc[:, 0] for more in (0, 0.01))
    assert same.equals(other) and abs(same - 2e9 - 2 * (K % 60)).max() < 6


@pytest.mark.parametrize("pair", [("3.1", "3.10"), ("AaBb", "aabb"), ("1", "01"), (">50K", ">50K.")])
def test_classes_that_may_be_one_are_asked_about(table, pair):
    path = table(x=NOISE, y=[pair[0], pair[0], pair[1], "02134"] * 30)
    assert all(words in refusal(path, None) for words in (*map(repr, pair), "--spellings merge"))
    assert {*load(path, None, spellings="keep").schema.classes} == {*pair, "02134"}
    assert {*load(path, None, spellings="merge").schema.classes} == {pair[0], "02134"}


def test_only_spaces_and_unicode_form_never_matter(table):
    found = load(table(x=NOISE, y=[" é  t", "e\u0301 t ", "l’an", "l’an"] * 30))
    assert found.schema.classes == ["l’an", "é t"]


def test_a_class_called_na_is_asked_about(table):
    path = table(x=NOISE, y=["EU", "NA", "APAC"] * 40)
    assert "has 'NA' in 40 rows, which may be a class or a missing value; give --missing ''" in refusal(path, None)
    kept, dropped = (load(path, None, missing=words) for words in ("", "NA"))
    assert ({*kept.schema.classes}, len(kept.x), len(dropped.x)) == ({"APAC", "EU", "NA"}, 120, 80)
    assert "dropped 40 rows with no target" in dropped.notes
    assert len(load(table(x=NOISE, y=[0, "NA", 1] * 40), None).x) == 80


def test_every_input_is_trained(table, train):
    path = table(x=NOISE, city=[f"rare{k}" for k in range(15)] + ["Paris", "Rome", "Oslo"] * 35, y=["", *K[1:] % 2])
    one, two = (train(path, epochs=epochs, out=str(epochs)).params["w1"] for epochs in (1, 2))
    assert 4 < len(one) < 19 and (one != two).any(axis=1).all()


def test_labels_are_joined_by_the_key(table):
    for name, keys in (("id", K), ("house", K**2), ("name", np.char.add("p", K.astype(str)))):
        labels = table("y.csv", **{name: keys[SHUFFLED]}, price=NOISE[SHUFFLED])
        found = load(table(**{name: keys}, x=NOISE), None, labels=labels)
        assert found.x.tolist() == found.y.tolist() and found.schema.keys == [name]
    path = table(shop=K // 10, week=K % 10, x=NOISE)
    found = load(path, None, labels=table("y.csv", week=SHUFFLED % 10, shop=SHUFFLED // 10, sold=NOISE[SHUFFLED]))
    assert found.x.shape == (ROWS, 3) and found.x[:, 2:].tolist() == found.y.tolist()
    path = table(id=[1, 2, 3], x=[4, 5, 6])
    for ids, words in (
        ([3, 2, 7], "row 1: the key '1' is not in"),
        ([3, 2, 1, 2], "row 4: the key '2' is in an earlier"),
    ):
        assert words in refusal(path, labels=table("y.csv", id=ids, y=K[: len(ids)] % 2))
    assert "the key '9' is not in" in refusal(path, labels=table("y.csv", id=[3, 2, 1, 9], y=K[:4] % 2))


def frame():
    return pd.DataFrame(
        {
            "Passenger": 1 + K,
            "x": pd.array([None, *NOISE[1:]], "Float64"),
            "count": pd.array([None, *K[1:] % 9], "Int64"),
            "deck": pd.Categorical(K % 3),
            "mixed": [1, "a", None] * 40,
            "flag": pd.array([True, False, None] * 40, "boolean"),
            "when": TIMES.tz_localize("UTC").tz_convert("Asia/Tokyo"),
            "wait": pd.to_timedelta(K % 4, "min"),
            "y": NOISE > 0,
        }
    )


def test_a_data_frame_is_read_as_its_file_is(tmp_path):
    data = frame()
    data.assign(wait=K % 4 * 60).to_csv(tmp_path / "t.csv", index=False)
    found, of_file = load(data, None), load(tmp_path / "t.csv", None, categorical="deck")
    assert found.schema == of_file.schema and found.schema.classes == ["False", "True"] and data.equals(frame())
    np.testing.assert_array_equal(found.x, of_file.x)
    assert load(data.set_index("Passenger"), None).schema.keys == ["Passenger"]
    assert load(data.set_index("when").rename_axis(None), None).schema.features[-1].role == "date"
    dated = data.set_index("when").rename_axis(None)
    schema = load(dated[["x"]], None, labels=dated["y"].iloc[::-1]).schema
    assert load(dated[["x"]], like=schema, needs_targets=False).x.shape == (ROWS, 8)
    for features in (data[["x"]], data[["x"]].iloc[::-1].rename_axis("row"), data["x"]):
        found = load(features, None, labels=data["x"].rename("z").iloc[SHUFFLED])
        assert found.x.tolist() == found.y.tolist()


def test_a_data_frame_trains_resumes_and_is_predicted_with_its_key_and_index(train):
    data = frame().iloc[SHUFFLED]
    x, y = data.drop(columns="y"), data["y"]
    unbroken = train(x, y, epochs=2, out="unbroken")
    train(x, y)
    resumed = train(x, y, epochs=2, resume=True)
    assert all((resumed.params[name] == values).all() for name, values in unbroken.params.items())
    with pytest.raises(handgrad.HandgradError, match="not what the saved run learnt from"):
        train(x, ~y, epochs=3, resume=True)
    got = handgrad.predict("run", x)
    assert [*got.columns] == ["Passenger", "prediction", "probability"] and got["Passenger"].equals(x["Passenger"])
    assert handgrad.predict("run", x.drop(columns="Passenger")).equals(got.drop(columns="Passenger"))


def test_a_key_named_prediction_keeps_its_values(train):
    x = pd.DataFrame({"prediction": [f"case {k}" for k in K], "x": NOISE})
    train(x, NOISE > 0)
    got = handgrad.predict("run", x)
    assert got["prediction"].equals(x["prediction"]) and got["prediction (predicted)"].nunique() <= 2


def test_big_endian_labels_are_the_same_classes():
    labels = K % 3 + 256
    native, swapped = (load(NOISE[:, None], None, labels=labels.astype(kind)) for kind in ("<i4", ">i4"))
    assert swapped.schema == native.schema and swapped.y.ravel().tolist() == (K % 3).tolist()


def test_resuming_without_the_test_set_names_what_is_missing(train):
    train(NOISE[:90, None], NOISE[:90] > 0, test=NOISE[90:, None], test_labels=NOISE[90:] > 0)
    with pytest.raises(handgrad.HandgradError, match="had a test set"):
        train(NOISE[:90, None], NOISE[:90] > 0, epochs=2, resume=True)


def test_predict_gives_the_rows_that_train_reads_with_their_keys(tmp_path, train):
    rows = "".join(f"00{k},{v},{2 * v},{v > 0}\n" for k, v in enumerate(NOISE))
    (path := tmp_path / "t.csv").write_text(f"id,a,b,y\n---,-,-,\n{rows}x,,,True\n,NA,NA,True\n,,,\n , ,,\n")
    assert train(path).rows == len(got := handgrad.predict("run", path)) == ROWS + 2
    assert got["id"].tolist() == [*(f"00{k}" for k in K), "x", ""]


def test_text_stays_text_in_a_spreadsheet():
    changed = ["SEPT2", "Mar 1", "1-Dec", "10:30", "9 PM", "1E+5", "x;=1+1", "5%", "$5", "1,000", "1/2", "007", "3.10"]
    plain = ["Adelie", "May", "Marker 1", "a;b", 'a "b"', "5 kg", "784-256-10", "12"]
    assert [*map(as_text, changed + plain)] == [f"'{name}" for name in changed] + plain
    text = "".join(prediction.as_csv(["k"], [[np.array(changed + plain, object)]]))
    assert [cell for (cell,) in csv.reader(io.StringIO(text))] == ["k", *map(as_text, changed + plain)]
    assert '"\'x;=1+1"' in text


@pytest.mark.parametrize(
    ("loss", "is_scaled"),
    [
        (lambda f, out, y: f.mean_squares(y - out), True),
        (lambda f, out, y: 0.5 * f.mean_sum((out - y) * (out - y)), True),
        (lambda f, out, y: f.mean_sum(out**2 - 2 * out * y + y**2), True),
        (lambda f, out, y: f.mean_sum(f.abs(-y + out)) + f.mean_squares(out), True),
        (lambda f, out, y: f.mean_squares(out / y - 1), False),
        (lambda f, out, y: f.mean_sum(f.exp(out) - y * out), False),
    ],
)
def test_targets_are_scaled_however_a_loss_of_their_difference_is_written(loss, is_scaled):
    class Own(handgrad.Network):
        def shapes(self, n):
            return {"w": (n, 1)}

        def predict(self, f, p, x):
            return x @ p["w"]

        def loss(self, f, p, x, y):
            return loss(f, self.predict(f, p, x), y)

    assert scaling._fits_by_difference(handgrad.network(Own, n=3)) == is_scaled


@pytest.mark.parametrize("name", ["guessed-roles", "schema"])
def test_a_stored_run_keeps_its_encoding(name, train):
    """Release 0.1 made the first, in which a counter is a feature, dates are one-hot and spellings are merged."""
    sample = TESTS / "samples" / "format-1" / name
    got, expected = handgrad.predict(sample, sample / "sales.csv"), pd.read_csv(sample / "expected.csv", dtype=str)
    assert got.iloc[:, :-1].astype(str).equals(expected.iloc[:, :-1])
    np.testing.assert_allclose(got["probability"], expected["probability"].astype(float), rtol=1e-5)
    shutil.copytree(sample, "run")
    loss = train(
        sample / "sales.csv",
        net=json.loads((sample / "run.json").read_text())["network"],
        resume=True,
        epochs=2,
        batch=None,
    ).loss
    assert loss == pytest.approx(float((sample / "loss-after-2-epochs.txt").read_text()), rel=1e-4)


@pytest.mark.parametrize(("step", "repeats", "role"), [(1, False, "key"), (1, True, "number"), (3, False, "number")])
def test_a_sample_of_a_counter_is_a_key_and_measured_or_evenly_stepped_numbers_are_not(step, repeats, role, table):
    values = 10_001 + step * np.random.default_rng(0).choice(5000 // step, 1000, replace=repeats)
    assert roles(load(table(code=values, x=np.resize(NOISE, 1000), y=np.arange(1000) % 2)))["code"] == role


def test_a_row_counter_of_an_array_is_its_key(train):
    table = np.column_stack([K >= 60, 1_000_001 + K, NOISE])
    found = load(table, target="1")
    assert found.schema.keys == ["column 2"] and found.x[:, 0].tolist() == NOISE.astype(np.float32).tolist()
    assert "it only numbers the rows" in found.notes and load(table, target="1", numeric="2").x.shape == (ROWS, 2)
    train(table, target="1")
    whole_table, no_target, no_key = (handgrad.predict("run", table[:, first:]) for first in range(3))
    assert whole_table["column 2"].tolist() == (1_000_001 + K).tolist() and whole_table.equals(no_target)
    assert no_key.equals(whole_table.drop(columns="column 2"))


@pytest.mark.parametrize("other", ["test", "val"])
@pytest.mark.parametrize("is_labelled", [True, False])
def test_the_vocabulary_is_of_the_rows_that_are_trained_on_beside_any_part(table, tmp_path, other, is_labelled):
    table("train.csv", city=[f"c{min(k, 18)}" for k in range(40)], x=NOISE[:40], y=K[:40] % 2)
    table(f"{other}.csv", city=["c1", "c2"], x=[1, 2], **({"y": [0, 1]} if is_labelled else {}))
    notes = []
    problem = pose(settled({"network": "mlp", "epochs": 1}), {"data": tmp_path}, notes.append)
    trained_on = whole(problem.data.x)[problem.split.is_training(K[:40]), :-1]
    assert trained_on.any(axis=0).all() and trained_on.any(axis=1).all()
    assert sum("has 40 rows" in note for note in notes) == 1


@pytest.mark.parametrize(
    "spelling", ["%Y%m%d", "%d%b%Y", "%a %b %d %H:%M:%S %Y", "%d. %m. %Y", "%Y%m%dT%H%M%S", "%m/%Y", "%Y%m%d.0"]
)
def test_a_day_is_read_as_it_is_in_iso_form(table, spelling):
    days = pd.date_range("2018-01-01", periods=ROWS, freq="MS" if "%d" not in spelling else "5D")
    found, of_iso = (load(table(when=days.strftime(each), y=K % 2)) for each in (spelling, "%Y-%m-%d"))
    assert found.schema == of_iso.schema
    np.testing.assert_array_equal(whole(found.dataset.x), whole(of_iso.dataset.x))


def test_eight_digits_are_dates_unless_many_are_not(table):
    days = TIMES.strftime("%Y%m%d").astype(int)
    assert roles(load(pd.DataFrame({"when": days, "y": K % 2})))["when"] == "date"
    assert "line 121, column 'when': '20240230' is not a date" in refusal(table(when=[*days[1:], 20240230], y=K % 2))
    assert roles(load(table(price=20_000_000 + 7919 * (K % 100), y=K % 2)))["price"] == "number"


def test_a_month_and_two_digits_may_be_a_day_or_a_year_and_so_are_no_date(table):
    assert roles(load(table(when=["Jan-01", "Jan-02", "Feb-01"] * 40, y=K % 2)))["when"] == "category"


def test_zeros_and_a_few_amounts_are_a_regression(table):
    assert load(table(x=NOISE, claim=[0] * 113 + [*2000 + 31 * K[:7]]), None).schema.classes is None


def test_steps_of_an_experiment_that_look_like_a_counter_are_asked_about(table):
    path = table(degrees=20 + K, x=NOISE, y=(20 + K) ** 1.5)
    assert "column 'degrees', may only number the rows, but the target follows it; give --key" in refusal(path, None)
    assert [load(path, None, **{flag: "degrees"}).x.shape[1] for flag in ("key", "numeric")] == [1, 2]
    assert "may only number the rows" in refusal(table(degrees=20 + K, x=NOISE, a=NOISE, b=2 * K), None, target="a,b")
    for name, y in (("HouseId", K**1.5), ("row", NOISE[SHUFFLED])):
        assert load(table(**{name: 1 + K}, x=NOISE, y=y), None).schema.keys == [name]


@pytest.mark.parametrize(
    ("cells", "example"),
    [([*1000 + K[:30] * 7] * 3 + ["POA", "sold", "ask"] * 10, "ask"), ([f"{k} EUR" for k in K[1:31]] * 4, "1 EUR")],
)
def test_amounts_with_words_or_units_do_not_become_classes(table, cells, example):
    path = table(x=NOISE, y=cells)
    assert f"has 30 different amounts, but {example!r} is no number" in refusal(path, None)
    assert len(load(path, "labels").schema.classes) == len({*cells})


def test_the_errors_of_a_spreadsheets_formulas_are_bad_cells_however_many(table):
    path = table(x=[*NOISE[:90], *["#DIV/0!", "#VALUE!", "#REF!"] * 10], y=K % 2)
    assert "line 92, column 'x': '#DIV/0!' is not a number" in refusal(path)
    assert np.isnan(load(path, missing="#DIV/0!,#VALUE!,#REF!").x[:, 0]).sum() == 30
    assert "has '#VALUE!' in 40 rows" in refusal(table(x=NOISE, y=["up", "down", "#VALUE!"] * 40), None)


def test_a_total_of_the_target_alone_is_refused(table):
    sales = 100 + NOISE[1:]
    path = table(shop=["a", "b"] * 59 + ["a", "Total"], x=[*NOISE[1:], ""], sales=[*sales, round(sales.sum(), 2)])
    assert "row 120, the last, holds the totals" in refusal(path, None)


def test_labels_are_joined_by_an_id_of_another_name_and_not_by_an_index_that_was_reset(table):
    found = load(table(id=K, x=NOISE), None, labels=table("y.csv", customer_id=SHUFFLED, price=NOISE[SHUFFLED]))
    assert found.x.tolist() == found.y.tolist()
    found = load(table(store_id=K % 7, x=NOISE), None, labels=table("y.csv", id=K, price=NOISE))
    assert found.x[:, 1:].tolist() == found.y.tolist() and "Joined" not in found.notes
    data = pd.DataFrame({"id": K, "x": NOISE, "price": NOISE})
    found = load(data[["id", "x"]].iloc[::-1], None, labels=data[["id", "price"]].iloc[SHUFFLED].reset_index(drop=True))
    assert found.x.tolist() == found.y.tolist()


@pytest.mark.parametrize("names", [1 + K, 151 + 2 * K, np.char.add("r", K.astype(str))])
def test_rs_row_names_are_the_key(tmp_path, names):
    data = pd.DataFrame({"x": NOISE, "y": K % 2}, names)
    data.to_csv(tmp_path / "t.tsv", sep="\t", index_label=False, quoting=csv.QUOTE_NONNUMERIC)
    found = load(tmp_path / "t.tsv")
    assert found.schema.keys == ["column 1"] and found.x[:, 0].tolist() == NOISE.astype(np.float32).tolist()


def test_a_test_set_whose_targets_are_blank_is_left_out(table, tmp_path):
    table("train.csv", x=NOISE, y=K % 2)
    table("test.csv", x=[1, 2], y=["", ""])
    assert "Left out the test part" in load(tmp_path).notes


@pytest.mark.parametrize(("first", "separator"), [("id,a,b", ","), ("id\ta\tb", "\t"), ("a,b,y", ",")])
def test_a_header_that_lacks_a_name_shifts_no_column(tmp_path, first, separator):
    rows = (separator.join(map(str, [k, k / 7, k % 5, k % 2])) for k in range(40))
    (file := tmp_path / "t.txt").write_text("\n".join([first, *rows]))
    assert "line 1, has 3 cells, and the other rows have 4" in refusal(file)


def test_a_few_stray_labels_leave_a_classification(table):
    assert load(table(x=NOISE, label=[2, 3, 4, *(K % 2)[3:]])).schema.classes == [*"01234"]


def test_ignore_overrides_another_role(table):
    assert roles(load(table(x=NOISE, c=K % 3, y=K % 2), ignore="c", categorical="c"))["c"] == "unused"
