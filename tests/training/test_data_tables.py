import csv
import gzip
import io
import json
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from handgrad import HandgradError
from handgrad.training.data import Schema
from loading import load, refusal, whole

CLEAN = "mass,tail length,kind\n1.5,2.25,кот\n-3,1200.5,пёс\n0.5,7,кот\n"
ROWS = CLEAN.partition("\n")[2]
RUSSIAN = CLEAN.replace(",", ";").replace(".", ",")
BIRDS = "kind,island,mass,sex\nb,North,1,male\na,South,NA,female\nb,North,3,\n,North,4,male\na,West,5,Male\n"
SAVED_AS = {
    "spreadsheet": "\ufeff" + RUSSIAN.replace("\n", "\r\n"),
    "spreadsheet with no header": "\ufeff" + RUSSIAN.partition("\n")[2].replace("\n", "\r\n"),
    "no header": ROWS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned by spaces": "# mass tail kind\n" + ROWS.replace(",", "   "),
    "old Mac": CLEAN.replace("\n", "\r").rstrip(),
    "gzip": gzip.compress(CLEAN.encode()),
    "Persian": CLEAN.translate(str.maketrans("0123456789.,", "۰۱۲۳۴۵۶۷۸۹٫،")),
    "title": "Pets, 2024\n\n" + CLEAN,
    "padded title": "Pets,,\n,,\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + RUSSIAN,
    "group names": "size,size,pet\n" + CLEAN,
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n") + ",,\n,,\n",
    "spaces": CLEAN.replace(",", " ,\u00a0"),
    "quotes": "".join('"' + line.replace(";", '","') + '"\n' for line in RUSSIAN.splitlines()),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace(ROWS, ROWS.replace("\n", ",\n")),
    "thousands": RUSSIAN.replace("1200", "1 200").replace("-", "−"),
    "English thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "pandas' index": ",mass,tail,kind\n" + "".join(f"{k},{row}\n" for k, row in enumerate(ROWS.split())),
    "pandas' default names": "0,1,2\n" + ROWS,
    "years as names": "2023,2024,label\n" + ROWS,
    "commas padded with tabs": CLEAN.replace(",", ",\t"),
    "trailing tabs": CLEAN.replace("\n", "\t\n"),
    "more comments than rows": "# a remark\n" * 70 + CLEAN,
    "a comment of as many words as columns": "# my pets\n" + ROWS.replace(",", " "),
    "decomposed letters": CLEAN.replace("ё", "е\u0308"),
}


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_is_the_same_however_it_was_saved(write, way):
    found = load(write(SAVED_AS[way]))
    assert found.x.tolist() == [[1.5, 2.25], [-3, 1200.5], [0.5, 7]]
    assert (found.y.tolist(), found.schema.classes) == ([[0], [1], [0]], ["кот", "пёс"])


@pytest.mark.parametrize("separator", ["space", " ", "SPACE"])
def test_a_separator_can_be_given_where_the_guess_is_wrong(write, separator):
    found = load(write("93,00 cat\n12,50 dog\n7,25 cat\n"), separator=separator)
    assert (found.x.tolist(), found.schema.classes) == ([[93], [12.5], [7.25]], ["cat", "dog"])
    assert "--separator must be" in refusal(write(CLEAN), separator=",;")
    assert "Took '|' as the separator" in load(write(SAVED_AS["bars"])).notes


@pytest.mark.parametrize("parquet", [False, True])
def test_text_is_encoded_and_gaps_are_counted(write, parquet):
    path = write(BIRDS)
    if parquet:
        columns = {name: list(cells) for name, *cells in zip(*csv.reader(BIRDS.split()), strict=True)}
        typed = {"mass": [1, None, 3, 4, 5], "island": pa.array(columns["island"]).dictionary_encode()}
        pq.write_table(pa.table(columns | typed), path, row_group_size=2)
    first, again = (load(path, target="KIND", spellings="merge") for _ in range(2))
    expected = [[1, 0, 0, 1, 0, 1], [0, 1, 0, np.nan, 1, 0], [1, 0, 0, 3, 0, 0], [0, 0, 1, 5, 0, 1]]
    for found in (first, again):
        np.testing.assert_array_equal(found.x, expected)
        assert found.y[:, 0].tolist() == [1, 0, 1, 0]
        for words in ("'North', 'South', 'West'", "1 missing value", "dropped 1 row", "'male' is read as 'Male'"):
            assert words in found.notes
    assert "Converting" in first.notes and "converted copy" in again.notes
    assert first.dataset.locate(3, 5) == f"{path}, row 5, column 'sex'"


def test_prediction_follows_the_saved_schema(write):
    schema = Schema.from_json(
        json.loads(json.dumps(load(write(BIRDS), target="1", spellings="merge").schema.as_json()))
    )
    later = write("Sex;note;MASS;Island\nfemale;x;2,5;West\n;z;;\n;;;\nMALE;y;1;East\n", "later.csv")
    found = load(later, like=schema, needs_targets=False)
    np.testing.assert_array_equal(found.x, [[0, 0, 1, 2.5, 1, 0], [0, 0, 0, np.nan, 0, 0], [0, 0, 0, 1, 0, 1]])
    assert found.y is None and "'East' had no input in training" in found.notes
    for bare in ("West,2.5,female\n", "a,West,2.5,female\n"):
        assert load(write(bare), like=schema, needs_targets=False).x.tolist() == [[0, 0, 1, 2.5, 1, 0]]
    assert load(write("sex,mass,island,Kind\nmale,1,West,b\n"), like=schema, target="1").y.tolist() == [[1]]
    assert "lacks the column 'mass'" in refusal(write("kind,island,sex\na,West,male\n"), like=schema)
    assert "row 2: the class 'c' is not" in refusal(write(BIRDS.replace("a,South", "c,South")), like=schema)


@pytest.mark.parametrize(
    "change", [{"features": []}, {"features": [{"name": 3}]}, {"classes": "ab"}, {"columns": []}, {"more": 1}]
)
def test_a_malformed_schema_is_refused(write, change):
    with pytest.raises(HandgradError, match="malformed"):
        Schema.from_json(load(write(CLEAN)).schema.as_json() | change)


def test_the_target_is_guessed_aloud(write):
    found = load(write("a,Label,b\n1,10,2\n3,9,4\n5,10,6\n"))
    assert "Took column 'Label' as the target" in found.notes and found.schema.classes == ["9", "10"]
    assert load(write("kind,mass\na,1.5\nb,2.5\n"), None).y.tolist() == [[1.5], [2.5]]
    assert load(write("a,b,c\n1,2,3\n4,5,6.5\n"), "values", target="c, 1").y.tolist() == [[3, 1], [6.5, 4]]
    assert load(write(CLEAN), "input", target="kind").x.shape == (3, 2)
    assert load(write("x,cat,dog\n5,0,1\n6,1,0\n"), target="cat,dog").y.tolist() == [[1], [0]]


def test_columns_of_no_use_are_left_out_aloud(write):
    path = write("id,name,void,doors,x,y\n" + "".join(f"{k},p{k},,{k % 3},{k % 7},{k % 2}\n" for k in range(30)))
    found = load(path)
    assert [feature.name for feature in found.schema.features] == ["doors", "x"]
    assert re.findall(r"(\w+) +(key|unused)\b", found.notes)[-3:] == [
        ("id", "key"),
        ("name", "unused"),
        ("void", "unused"),
    ]
    assert load(path, ignore="x", categorical="doors").x[:3].tolist() == np.eye(3).tolist()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "\n1,кот\n", "line 6, has 2 cells, and the other rows have 3"),
        ("1,2\n" + ROWS, "line 1, has 2 cells"),
        ("mass,kind\n" + ROWS, "line 1, has 2 cells"),
        (CLEAN.replace("-3", "three"), "line 3, column 'mass': 'three' is not a number"),
        (ROWS.replace("1.5", "one"), "line 1, column 1: 'one' is not a number"),
        (CLEAN.replace("пёс", '"a\nb"').replace("7", "1e39"), "line 5, column 'tail length': '1e+39' is outside"),
        (CLEAN.replace("7", "-inf"), "line 4, column 'tail length': '-inf' is outside"),
        ("a,y\n8.70-,x\n6.10-,z\n", "line 2, column 'a': '8.70-' is not a plain number"),
        ("a,y\n$5,x\n$6,z\n", "line 2, column 'a': '$5' is not a plain number"),
        (RUSSIAN.replace("0,5", "0.5"), "line 4, column 'mass': '0.5' has another decimal mark"),
        ("a;y\n1,234;x\n5;z\n", "line 2, column 'a': '1,234' may have a decimal mark or a"),
        (CLEAN.replace("пёс", '"пёс'), "line 3: a quote is opened and never closed"),
        (CLEAN.encode() + b"1,2,\xff\n", "line 5, is not UTF-8"),
        (CLEAN.replace("кот", '"кот'), "line 2: a quote is opened and never closed"),
        ("400,410,kind\n" + "1,2,p\n3,4,q\n" * 3, "line 1, may be data, or a header of numbers"),
        (CLEAN + CLEAN, "line 5, column 'mass'"),
        (
            "a,b,y\n" + "".join(f"{k},{2 * k},{k % 2}\n" for k in range(9)) + "36,72,4\n",
            "row 10, the last, holds the totals",
        ),
        ("u,v,w,1\n" + ROWS, "line 1, has 4 cells"),
        ("a;y\n" + "1;0\n2;1\n" * 2000 + "1.234;1\n", "line 4002: '1.234' may have a decimal mark or a"),
        ("a,a,y\n1,2,3\n", "calls both column 1 and column 2 'a'"),
        ("a,b,y\n", "no rows of data"),
        ("id,y\n1,p\n2,q\n", "has no column to learn from"),
        ("", "is empty"),
        (bytes(range(1, 256)) * 3, "is not UTF-8 text"),
        (b"PAR1\x15 cut", "damaged or cut short"),
        ("1," * 100_000 + "1\n", "the limit is 100,000"),
        (gzip.compress(b"a,y\n" + b"1" * 2**25, 1), "line 2, is longer than the limit"),
    ],
)
def test_a_fault_is_named_with_its_place(write, content, words):
    assert words in (message := refusal(path := write(content))) and str(path) in message


@pytest.mark.parametrize("separator", ";\t")
def test_commas_and_spaces_inside_cells_do_not_separate(write, separator):
    text = "town;kind;sex;price\n" + "a;b;c;1,5\nd;b;c;2,25\n" * 20
    assert load(write(text.replace(";", separator)), "values").y[:2].tolist() == [[1.5], [2.25]]
    found = load(write("1 200,5;2 300,5;class 1\n1 201,5;2 301,5;class 2\n".replace(";", separator)))
    assert (found.x[0].tolist(), found.schema.classes) == ([1200.5, 2300.5], ["class 1", "class 2"])


def test_a_tab_at_the_end_of_each_line_does_not_separate(write):
    assert load(write("1.5,2,0\t\n3.5,4,1\t\n")).x.tolist() == [[1.5, 2], [3.5, 4]]


def test_numbers_inside_one_cell_are_not_columns(write):
    found = load(write("mood,pixels,use\n" + "0,1 2 3 4 5 6,train\n1,6 5 4 3 2 1,test\n" * 20), target="1")
    assert (found.schema.columns, found.schema.classes) == (["mood", "pixels", "use"], ["0", "1"])


def test_a_single_column_is_not_cut_in_two(write):
    x = np.ones((4, 1))
    for text in ("price\n1,5\n2,25\n3,5\n4,0\n", "1,5\n2,25\n3,5\n4\n"):
        assert load(x, "values", labels=write(text)).y.tolist() == [[1.5], [2.25], [3.5], [4]]
    path = write("1,5\n2,25\n3,5\n4,0\n")
    assert "line 1: '1,5' may be one number or two" in refusal(x, "values", labels=path)
    assert [load(x, "values", labels=path, decimal=mark).y[0].tolist() for mark in ",."] == [[1.5], [1, 5]]
    for header in ("", "label\n"):
        assert load(x, labels=write(header + "class 1\nclass 2\n" * 2)).schema.classes == ["class 1", "class 2"]


def test_the_header_that_numpy_writes_names_the_columns(write):
    np.savetxt(path := write(""), [[1.5, 0, 2], [2.5, 1, 3]], header="a kind b")
    assert load(path, target="kind").x.tolist() == [[1.5, 2], [2.5, 3]]


def test_a_header_of_numbers_is_known_from_training(write):
    schema = load(write("0,1,2,label\n4,5,6,a\n7,8,9,b\n")).schema
    assert load(write("0,1,2\n3,4,5\n"), like=schema, needs_targets=False).x.tolist() == [[3, 4, 5]]
    schema = load(write("2023,2024,label\n4,5,a\n7,8,b\n")).schema
    assert load(write("2023,2024\n3,4\n"), like=schema, needs_targets=False).x.tolist() == [[3, 4]]


def test_options_settle_what_is_ambiguous(write):
    path = write("a;y\n1,234;x\n5;z\n")
    assert load(path, decimal=",").x[0] == np.float32(1.234) and load(path, decimal=".").x[0] == 1234
    assert len(load(write("7,8,9\n1,2,0\n3,4,1\n"), header=True).x) == 2
    assert len(load(write("a,b\nc,d\ne,d\n"), header=False).x) == 3


def test_a_long_file_is_cut_between_records(write):
    lines = [f'{k},"one\r\ntwo, ""{k % 2}""",{k % 3}" pipe,{"late" * (k > 70_000)},{k % 2}\r\n' for k in range(80_000)]
    text = "n,text,size,late,y\r\n" + "".join(lines)
    found, k = load(write(text), numeric="n"), np.arange(80_000)
    np.testing.assert_array_equal(found.x, np.column_stack([k, np.eye(2)[k % 2], np.eye(3)[k % 3], k > 70_000]))
    assert "line 150002, column 'n': 'oops'" in refusal(write(text.replace("\n75000,", "\noops,")))


def test_only_lines_with_no_value_are_skipped(write):
    found = load(write('a,b,y\n—,,\n1,2,"p\n,,\nq"\n"","",""\n---\n,,r\n\u00a0, ,\n'))
    assert found.schema.classes == ["p ,, q", "r"] and "Skipped 4 rows" in found.notes
    paired = load(write("a,b\n1,2\n,\n \n3,4\n"), labels=np.array([0, 1, 0]))
    np.testing.assert_array_equal(paired.x, [[1, 2], [np.nan, np.nan], [3, 4]])


def test_ten_thousand_columns(write):
    x = np.random.default_rng(0).integers(0, 99, (4, 10_000))
    np.savetxt(path := write(""), x, "%d", ",")
    np.testing.assert_array_equal(load(path, "input").x, x)


def test_shards_are_matched_by_name(write, tmp_path):
    write("a,b,y\n1,u,p\n", "part-2.csv")
    write("Y;B;A\nq;v;2,5\n", "part-10.csv")
    write("a,b,y\n9,v,q\n", "test.csv")
    found = load(tmp_path)
    assert (found.x.tolist(), whole(found.dataset.test.x).tolist()) == ([[1, 1, 0], [2.5, 0, 1]], [[9, 0, 1]])
    assert found.dataset.locate(1, 0).endswith("part-10.csv, row 1, column 'a'")
    write("a,y\n1,p\n", "part-11.csv")
    assert "part-11.csv lacks the column 'b'" in refusal(tmp_path)


def test_a_test_file_with_no_targets_is_left_out(write, tmp_path):
    write("id,a,kind\n1,5,p\n2,6,q\n", "train.csv")
    write("id,a\n3,7\n", "test.csv")
    write("id,kind\n3,p\n", "sample_submission.csv")
    found = load(tmp_path, target="kind")
    assert found.x.tolist() == [[5], [6]] and found.dataset.test is None and "has no labels" in found.notes
    assert load(tmp_path, like=found.schema, needs_targets=False).x.tolist() == [[7]]
    assert "lacks the column 'kind'" in refusal(tmp_path / "test.csv", like=found.schema)


def test_one_column_never_stands_for_two(write):
    schema = load(write("a,A,y,Y\n1,2,3,p\n4,5,6,q\n"), target="Y").schema
    assert load(write("Y,y,A,a\nq,3,2,1\n"), like=schema).x.tolist() == [[1, 2, 3]]
    assert "lacks the column 'A'" in refusal(write("a,y\n1,2\n"), like=schema, needs_targets=False)
    assert "lacks the column 'Y'" in refusal(write("a,A,y\n1,2,3\n"), like=schema)


@pytest.mark.parametrize("index", [False, True])
def test_features_and_labels_as_pandas_writes_them(write, index):
    x = write(pd.DataFrame([[0.5, 1, 2], [3.5, 4, 5]]).to_csv(index=index))
    found = load(x, labels=write(pd.Series([1, 0]).to_csv(index=index), "y.csv"))
    assert (found.x.tolist(), found.y.tolist()) == ([[0.5, 1, 2], [3.5, 4, 5]], [[1], [0]])


def test_short_names_of_classes(write):
    found = load(
        write("a,y\n" + "".join(f"1,{name}\n" for name in ["Na", "NA", "no", "no", "No", "M", "m"])),
        missing="NA",
        spellings="merge",
    )
    assert found.schema.classes == ["M", "Na", "m", "no"]


def test_what_may_be_a_slip_is_pointed_out(write, tmp_path):
    write("a,b,y\n9,1,p\n", "part-2.csv")
    path = write("a,y\n" + "1,p\n2,q\n" * 10 + "30,Total\n", "part-1.csv")
    found = load(tmp_path)
    assert "only one row has 'Total'" in found.notes and "part-2.csv has more columns" in found.notes
    assert "taken to be 'a', 'y'" in load(write("1,p\n"), like=found.schema).notes
    assert "'y' is the name of a target and of a feature" in load(path, labels=path).notes
    assert "house, price" in load(np.ones((1, 1)), "values", labels=write("house,price\n1,2.5\n")).notes


def test_parquet_as_pandas_writes_it(write):
    table = pd.DataFrame(
        {"a": ["1,5", "2,5"], "price": [Decimal("3.125"), Decimal(4)]}, index=pd.Index([7, 5], name="house")
    )
    table.to_parquet(path := write(""))
    found = load(path, "values", decimal=",", ignore="house")
    assert (found.x.tolist(), load(path, "values", decimal=",").y.tolist()) == ([[1.5], [2.5]], [[3.125], [4]])


def test_a_large_row_group_is_read_a_few_columns_at_a_time(write):
    x = np.random.default_rng(0).integers(0, 9, (61, 70_000), np.int8)
    pq.write_table(pa.table({f"x{k}": column for k, column in enumerate(x)}), path := write(""))
    found = load(path, target="x3")
    np.testing.assert_array_equal(found.x, np.delete(x, 3, axis=0).T)
    np.testing.assert_array_equal(found.y[:, 0], x[3])


@pytest.mark.parametrize(
    ("column", "words"), [([1, 1e300], "row 2, column 'a': '1e+300' is outside"), ([[1], [2]], "holds lists")]
)
def test_a_wrong_parquet_column_is_named(write, column, words):
    pq.write_table(pa.table({"a": column, "y": [0, 1]}), path := write(""))
    assert words in refusal(path)


NUMBERS = st.floats(width=32, allow_infinity=False, allow_nan=False)


@given(
    st.lists(st.tuples(NUMBERS, NUMBERS | st.none(), st.sampled_from(['a "b"', "c;d,e", "кот"])), max_size=20),
    st.sampled_from([",.", ";,", ";.", "\t.", "\t,", ",,", "|."]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1251"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
)
def test_any_table_survives_any_dialect(tmp_path_factory, rows, marks, encoding, line_end, has_header):
    rows = [(0.5, 1.25, "кот"), *rows, (2.5, 3.5, "пёс")]
    writer = csv.writer(text := io.StringIO(), delimiter=marks[0], lineterminator=line_end)
    writer.writerows([["a", "b", "kind"]] * has_header)
    writer.writerows([*("" if v is None else repr(v).replace(".", marks[1]) for v in row[:2]), row[2]] for row in rows)
    (path := tmp_path_factory.mktemp("dialect") / "t.csv").write_bytes(text.getvalue().encode(encoding))
    found = load(path, target="3", encoding=None if encoding.startswith("utf-8") else encoding)
    np.testing.assert_array_equal(found.x, np.array([row[:2] for row in rows], np.float32))
    assert [found.schema.classes[number] for number in found.y[:, 0]] == [row[2] for row in rows]


@given(
    st.lists(st.sampled_from([*',,,;\t "\n\n\n\r\0#', "1", "2.5", "x", "y", "NA", "я"]), max_size=40).map("".join),
    st.sampled_from(["labels", "values", "input"]),
)
def test_any_text_is_read_or_named(tmp_path_factory, text, task):
    (path := tmp_path_factory.mktemp("noise") / "t.csv").write_bytes(text.encode())
    try:
        found = load(path, task)
    except HandgradError as error:
        assert str(path) in str(error)
    else:
        assert found.x.shape[1] == found.schema.width and not np.isinf(found.x).any()


@pytest.mark.parametrize("mark", ["-999", "-999.0"])
def test_a_number_that_marks_a_gap_does_so_in_any_spelling(write, mark):
    table = load(
        write("a,b,y\n-999,1,0.5\n-999.0,2,1.5\n-9.99e+02,3,2.5\n4,4,3.5\n5,5,-999.00\n"), "values", missing=mark
    )
    assert np.isnan(table.x[:, 0]).tolist() == [True, True, True, False]
    array = load(np.array([[-999.0, 1]]), "values", table.schema, needs_targets=False, missing=mark)
    assert np.isnan(array.x).tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("cell", "same"),
    [
        ("2024-01-05 10:00:00 GMT+2", "2024-01-05 08:00"),
        ("2024-01-05 10:00:00 UTC+02:00", "2024-01-05 08:00"),
        ("Fri Jan 05 2024 10:00:00 GMT-0200", "2024-01-05 12:00"),
        ("2024-01-05T10:00-05:00", "2024-01-05 15:00"),
        ("13-Feb-70", "1970-02-13"),
        ("Feb 13, 70", "1970-02-13"),
    ],
)
def test_zones_and_centuries_do_not_depend_on_the_spelling(cell, same):
    days = load(pd.DataFrame({"when": [cell, same, "2000-01-01"], "y": [*"aba"]}), date="when").x[:, 0]
    assert days[0] == days[1] != days[2]


def test_a_mark_for_missing_labels_leaves_the_features_of_arrays_and_booleans_alone():
    x, labels = np.array([[-1.0], [0], [1], [2]]), np.array([0, 1, -1, 1])
    like = load(x, labels=labels, missing="-1").schema
    assert load(x, like=like, needs_targets=False, missing="-1").x.tolist() == x.tolist()
    frame = pd.DataFrame({"smokes": [True, False], "y": [*"ab"]})
    assert load(frame, numeric="smokes", missing="0").x.tolist() == [[1], [0]]


@pytest.mark.parametrize("spelling", ["{:.1f}", "{:.18e}"])
def test_labels_that_are_written_as_floats_are_named_as_integers(write, spelling):
    path = write("a,y\n" + "".join(f"{k + 0.5},{spelling.format(k % 2)}\n" for k in range(4)))
    first = load(path)
    again = load(path, like=first.schema, spellings="keep")
    assert first.schema.classes == ["0", "1"] and first.y.tolist() == again.y.tolist() == [[0], [1], [0], [1]]
    with_typo = write("a,y\n" + "".join(f"{k + 0.5},{spelling.format(k % 2 if k else 7)}\n" for k in range(30)))
    assert "only one row has '7'" in " ".join(load(with_typo).notes.split())


def test_a_list_of_columns_may_hold_a_name_with_a_comma():
    frame = pd.DataFrame({"Area, m2": [1.5, 2], "a": [1.5, 3], "b": [2.5, 4], "y": [*"pq"]})
    assert [feature.name for feature in load(frame, ignore="Area, m2,a").schema.features] == ["b"]
