"""Encodings, the files of a folder, copies, and the data of a resumed run."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import handgrad
from handgrad.training.data.hashes import require_no_copies
from loading import load, refusal, whole
from project import TESTS

OLD_FOLDER = TESTS / "samples" / "format-1" / "folder"


def table(rows, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame({"a": random.normal(size=rows), "b": random.normal(size=rows), "y": np.arange(rows) % 2})


def filled(folder, names):
    """The file number k has 10 + k rows."""
    for k, name in enumerate(names.split()):
        table(10 + k, k).to_csv(folder / name, index=False)
    return folder


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["Äpfel", "Öl"]),
        ("cp1251", ["кот", "пёс"]),
        ("cp1250", ["zieleń", "żółty"]),
        ("cp1256", ["بيمار", "سالم"]),
        ("shift_jis", ["みかん", "りんご"]),
        ("utf-16", ["кот", "пёс"]),
        ("utf-16-be", ["cat", "dog"]),
        ("utf-32", ["cat", "dog"]),
    ],
)
def test_an_encoding_is_named_and_never_guessed(tmp_path, encoding, names):
    (path := tmp_path / "t.csv").write_text(f"a,label\n1,{names[0]}\n2,{names[1]}\n", encoding, newline="\r\n")
    (labels := tmp_path / "y.txt").write_text("\n".join(names * 2), encoding)
    for data, options in ((path, {}), (np.eye(4), {"labels": labels})):
        assert "is not UTF-8 text" in (message := refusal(data, **options)) and "such as --encoding " in message
        assert set(load(data, encoding=encoding, **options).schema.classes) == set(names)


def test_a_wrong_byte_is_found_however_late_it_comes(tmp_path):
    (path := tmp_path / "t.csv").write_bytes(b"a,note,y\r\n" + b"1,,p\r\n2,,q\r\n" * 250_000 + b"3,caf\xe9,p\r\n")
    assert "line 500002, is not UTF-8 text" in refusal(path, ignore="note")


def test_a_byte_order_mark_is_no_part_of_the_first_cell(tmp_path):
    (path := tmp_path / "t.csv").write_text('"1",p\n2,q\n3,p', "utf-8-sig")
    assert load(path).x.tolist() == load(path, encoding="utf-8").x.tolist() == [[1], [2], [3]]


def test_a_last_line_with_no_end_may_finish_a_quoted_cell(tmp_path):
    (path := tmp_path / "t.csv").write_text('a,y\n1,5" pipe\n2,"two\nlines"')
    assert load(path).schema.classes == ['5" pipe', "two lines"]


def test_the_names_of_cifar_s_classes_are_not_guessed_either(tmp_path):
    (tmp_path / "data_batch_1.bin").write_bytes(b"".join(bytes([label]) + b"\x80" * 3072 for label in (0, 9)))
    (tmp_path / "batches.meta.txt").write_text("\n".join("абвгдежзик"), "cp1251")
    assert "batches.meta.txt, line 1, is not UTF-8 text" in refusal(tmp_path)
    assert load(tmp_path, encoding="cp1251").schema.classes == [*"абвгдежзик"]


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ("dev1.csv dev2.csv phone.csv _1.csv license-plates.csv", [60, 0, 0]),
        ("train.csv dev.csv test.csv", [10, 11, 12]),
        ("train.csv dev1.csv dev2.csv", [10, 23, 0]),
        ("a.csv valid.csv", [10, 11, 0]),
        ("train_val.csv test.csv", [10, 0, 11]),
        ("val1.csv val2.csv", [21, 0, 0]),
    ],
)
def test_every_data_file_of_a_folder_has_its_part(tmp_path, names, rows):
    data = load(filled(tmp_path, names)).dataset
    assert [len(part.x) if part else 0 for part in (data, data.validation, data.test)] == rows
    assert len(load(tmp_path, like=data.schema, needs_targets=False).x) == (rows[2] or sum(rows))


def test_an_npz_has_a_validation_part(tmp_path):
    x, y = np.eye(4), np.array([0, 1, 0, 1])
    np.savez(path := tmp_path / "d.npz", x_train=x, y_train=y, x_val=-x[:3], y_val=1 - y[:3])
    part = load(path).dataset.validation
    assert (whole(part.x).tolist(), whole(part.y).tolist()) == ((-x[:3]).tolist(), [[1], [0], [1]])
    assert load(path, exclude="*_val").dataset.validation is None


def test_what_is_not_read_is_named(tmp_path):
    filled(tmp_path, "a.csv old.csv")
    litter = ["Thumbs.db", "a.csv:Zone.Identifier", "a.csv\uf03aZone.Identifier", "~$a.csv", "_SUCCESS", "more.json"]
    for name in litter:
        (tmp_path / name).write_bytes(b"\xd0\xcf\x11\xe0")
    (tmp_path / "raw").mkdir()
    found = load(tmp_path, exclude="old.csv")
    assert len(found.x) == 10 and all(repr(name) in found.notes for name in (*litter, "old.csv", "raw/"))
    with pytest.raises(handgrad.HandgradError, match=r"--exclude 'olde\.csv' matches no file"):
        handgrad.train("mlp", tmp_path, exclude="olde.csv", out=tmp_path / "run")


@pytest.mark.parametrize("name", ["data.parquet", "data (1).csv", "test.csv", "val.parquet"])
@pytest.mark.parametrize("rows", [300, 40])
def test_a_copy_is_refused_in_any_format_order_and_part(tmp_path, name, rows):
    table(300).to_csv(tmp_path / "data.csv", index=False)
    table(300, 1).to_csv(tmp_path / "more.csv", index=False)
    copy = table(300).sample(rows, random_state=0).reset_index(drop=True)
    (copy.to_csv if name.endswith("csv") else copy.to_parquet)(tmp_path / name, index=False)
    with pytest.raises(handgrad.HandgradError, match="the rows of") as caught:
        handgrad.train("mlp", tmp_path, out=tmp_path / "run", quiet=True)
    assert name in str(caught.value) and "data.csv" in str(caught.value)
    require_no_copies(load(tmp_path, exclude=name).dataset)


def test_a_test_set_that_is_the_training_data_is_refused(tmp_path):
    table(50).to_csv(path := tmp_path / "data.csv", index=False)
    x, y = np.split(table(50).to_numpy(), [2], axis=1)
    with pytest.raises(handgrad.HandgradError, match=r"the array \(test data\) are in .*data.csv \(training data\)"):
        handgrad.train("mlp", path, test=x, test_labels=y, out=tmp_path / "run", quiet=True)


def test_so_is_one_that_is_taken_from_oversampled_data(tmp_path):
    pd.concat([table(300), *[table(30, 1)] * 7]).to_csv(tmp_path / "train.csv", index=False)
    pd.read_csv(tmp_path / "train.csv").sample(150, random_state=0).to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(handgrad.HandgradError, match=r"test.csv .* are in .*train.csv"):
        require_no_copies(load(tmp_path).dataset)


@pytest.mark.parametrize("values", [2, 4, 8, 16, 48])
def test_files_that_share_rows_by_chance_are_no_copies(tmp_path, values):
    random = np.random.default_rng(0)
    for k, rows in enumerate([15, 15, 30, 100, 100, 500, 500, 5000]):
        np.save(tmp_path / f"{k}.npy", random.integers(values, size=(rows, 2)))
    require_no_copies(load(tmp_path, "input").dataset)
    shutil.copy(tmp_path / "7.npy", tmp_path / "8.npy")
    with pytest.raises(handgrad.HandgradError, match=r"8.npy .* are in .*7.npy"):
        require_no_copies(load(tmp_path, "input").dataset)


@pytest.mark.parametrize("option", [{"header": False}, {"separator": ";"}, {"decimal": ","}, {"encoding": "cp1251"}])
def test_an_option_of_text_files_is_refused_for_an_array(tmp_path, option):
    cause = f"--{next(iter(option))} has no effect, because the array is not a text file"
    with pytest.raises(handgrad.HandgradError, match=cause):
        handgrad.train("mlp", np.eye(4), np.arange(4) % 2, out=tmp_path, quiet=True, **option)
    with pytest.raises(handgrad.HandgradError, match=cause):
        handgrad.predict(OLD_FOLDER / "run", np.eye(2), **option)


def test_resuming_needs_a_run(tmp_path):
    with pytest.raises(handgrad.HandgradError, match="typo has no run to resume"):
        handgrad.train("8-4-2", out=tmp_path / "typo", resume=True)
    assert not (tmp_path / "typo").exists()


def test_a_run_of_format_1_resumes_on_the_files_that_it_read_once_their_encoding_is_named(tmp_path):
    """It guessed Windows-1251, and left out val.csv and _2.csv. The losses are those of handgrad 0.1."""
    folder = shutil.copytree(OLD_FOLDER, tmp_path / "folder")

    def resumed(**options):
        return handgrad.train("2-4-2", folder / "data", out=folder / "run", resume=True, quiet=True, **options)

    with pytest.raises(handgrad.HandgradError, match=r"--encoding .*cp1251"):
        resumed()
    assert resumed(epochs=2, encoding="cp1251").rows == 40
    expected = json.loads((folder / "losses.json").read_text())
    assert [epoch["loss"] for epoch in resumed(epochs=3).history] == pytest.approx(expected, rel=1e-5)
    (path := folder / "data" / "1.csv").write_bytes(path.read_bytes().replace(b"1", b"2", 1))
    with pytest.raises(handgrad.HandgradError, match="not what the saved run learnt from"):
        resumed(epochs=4)


def test_a_file_of_the_test_folder_can_be_excluded(tmp_path):
    table(30, 7).to_csv(data := tmp_path / "t.csv", index=False)
    (test := tmp_path / "others").mkdir()
    filled(test, "a.csv b.csv")
    options = {"test": test, "exclude": "b.csv", "epochs": 1, "quiet": True}
    assert handgrad.train("mlp", data, out=tmp_path / "run", **options).scored_rows == 10


def test_a_run_of_format_1_predicts_on_the_files_that_it_read():
    rows = len(handgrad.predict(OLD_FOLDER / "run", OLD_FOLDER / "data" / "1.csv", encoding="cp1251"))
    assert len(handgrad.predict(OLD_FOLDER / "run", OLD_FOLDER / "data", encoding="cp1251")) == rows
