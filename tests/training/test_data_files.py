"""Encodings, and the files of a folder."""

import numpy as np
import pytest

from loading import load, refusal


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
    (table := tmp_path / "t.csv").write_text(f"a,label\n1,{names[0]}\n2,{names[1]}\n", encoding, newline="\r\n")
    (labels := tmp_path / "y.txt").write_text("\n".join(names * 2), encoding)
    for data, options in ((table, {}), (np.eye(4), {"labels": labels})):
        assert "is not UTF-8 text" in (message := refusal(data, **options)) and "such as --encoding " in message
        assert set(load(data, encoding=encoding, **options).schema.classes) == set(names)


def test_a_wrong_byte_is_found_however_late_it_comes(tmp_path):
    (path := tmp_path / "t.csv").write_bytes(b"a,note,y\r\n" + b"1,,p\r\n2,,q\r\n" * 250_000 + b"3,caf\xe9,p\r\n")
    assert "line 500002, is not UTF-8 text" in refusal(path, ignore="note")


def test_a_byte_order_mark_is_no_part_of_the_first_cell(tmp_path):
    (path := tmp_path / "t.csv").write_text('"1",p\n2,q\n3,p', "utf-8-sig")
    assert load(path).x.tolist() == load(path, encoding="utf-8").x.tolist() == [[1], [2], [3]]


def test_the_names_of_cifar_s_classes_are_not_guessed_either(tmp_path):
    (tmp_path / "data_batch_1.bin").write_bytes(b"".join(bytes([label]) + b"\x80" * 3072 for label in (0, 9)))
    (tmp_path / "batches.meta.txt").write_text("\n".join("абвгдежзик"), "cp1251")
    assert "batches.meta.txt, line 1, is not UTF-8 text" in refusal(tmp_path)
    assert load(tmp_path, encoding="cp1251").schema.classes == [*"абвгдежзик"]
