import gzip
import pickle
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from handgrad import HandgradError
from loading import load, refusal, whole

X = np.arange(24, dtype=np.float32).reshape(6, 4) * [[1, -1, 0.5, 2]]
Y = np.array([0, 1, 2, 0, 1, 2])
IMAGES = np.arange(36, dtype=np.uint8).reshape(6, 2, 3)


def saved(path, array):
    np.save(path, array)
    return path


def idx(array, code=0x08):
    return bytes([0, 0, code, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def cifar(*labels):
    pixels = np.random.default_rng(0).integers(0, 256, (len(labels[0]), 3072))
    pixels[0, :3] = 0, 8, 3  # after the label 0, these are IDX's magic bytes
    return np.column_stack([*labels, pixels]).astype(np.uint8).tobytes(), pixels


@given(
    arrays.arrays(
        st.sampled_from(["u1", "i1", "?", "<f2", ">f2", "<f4", ">f4", "<f8", ">f8", "<i8", ">u2"]),
        arrays.array_shapes(max_dims=4, max_side=5),
        elements={"allow_infinity": False, "min_value": 0, "max_value": 100},
    ),
    st.sampled_from("CF"),
    st.sampled_from(["npy", "gz", "npz", "compressed", "memory", "shards"]),
)
def test_an_array_is_the_same_however_it_is_stored(tmp_path_factory, array, order, storage):
    folder, array = tmp_path_factory.mktemp("array"), np.asarray(array, order=order)
    source = folder / "x.npz"
    if storage in ("npz", "compressed"):
        (np.savez if storage == "npz" else np.savez_compressed)(source, x=array)
    elif storage == "shards":
        for number, row in zip([1, 2, 10, 11, 100], array, strict=False):
            saved(source := folder / f"part-{number}.npy", row[None])
        source = folder
    else:
        source = array if storage == "memory" else saved(folder / "x.npy", array)
        if storage == "gz":
            source.write_bytes(gzip.compress(source.read_bytes()))
    found = load(source, "input")
    assert found.x.dtype == {"B": np.uint8, "e": np.float16}.get(array.dtype.char, np.float32)
    np.testing.assert_array_equal(found.x, array.reshape(len(array), -1).astype(np.float32))


@pytest.mark.parametrize("dtype", ["<f4", "<f8", ">f4", "<i8"])
def test_a_c_order_array_is_mapped_where_it_lies(tmp_path, dtype):
    assert "Converting" not in load(saved(tmp_path / "x.npy", X.astype(dtype)), labels=Y).notes


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_rows_are_taken_with_no_temporary(tmp_path, save):
    x = np.random.default_rng(0).random((500, 1000), np.float32)
    with (path := tmp_path / "x").open("wb") as file:
        save(file, x)
    rows, indices, out = load(path, "input").dataset.x, np.arange(500)[::-1].copy(), np.empty_like(x)
    tracemalloc.start()
    rows.take(indices, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 100
    np.testing.assert_array_equal(out, x[::-1])
    with pytest.raises(IndexError):
        rows.take(indices + 1, out)


def test_threads_take_any_rows_of_shards(tmp_path):
    x = np.random.default_rng(0).random((3000, 200), np.float32)
    for number, part in enumerate(np.split(x, [1, 2000])):
        saved(tmp_path / f"{number}.npy", part.astype([">f4", "f4", "f8"][number]))
    (tmp_path / "README.md").write_text("not data")
    rows = load(tmp_path, "input").dataset.x
    indices, out = np.random.default_rng(1).integers(0, 3000, (4, 2500)), np.empty((4, 2500, 200), np.float32)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(rows.take, indices, out))
    np.testing.assert_array_equal(out, x[indices])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (Y + 1, ["1", "2", "3"]),
        (np.array([-1, 2, 10])[Y], ["-1", "2", "10"]),
        (Y[:, None].astype(">f8"), ["0", "1", "2"]),
        (np.eye(3)[Y], ["0", "1", "2"]),
        (np.array(["ant", "bee", "кот"])[Y], ["ant", "bee", "кот"]),
        (np.array([b"A", b"a", b"b"])[Y], ["A", "a", "b"]),
        (np.array([b"\xe0", b"\xe1", b"\xe2"])[Y], ["\\xe0", "\\xe1", "\\xe2"]),
    ],
)
def test_labels_become_class_numbers(tmp_path, labels, classes):
    found = load(X, labels=saved(tmp_path / "y.npy", labels))
    assert (found.y.dtype, found.y[:, 0].tolist(), found.schema.classes) == (np.int32, Y.tolist(), classes)


@pytest.mark.parametrize(
    "text",
    ["0\n1\n2\n0\n1\n2", "digit\n0\n1\n2\n0\n1\n2\n", "id,label\n1,a\n2,b\n3,c\n4,a\n5,b\n6,c", "a\nb\nc\na\nb\nc"],
)
def test_labels_come_from_a_text_file(tmp_path, text):
    (path := tmp_path / "labels.txt").write_text(text)
    assert load(X, labels=path).y[:, 0].tolist() == Y.tolist()


def test_a_first_label_that_never_recurs_is_no_header(tmp_path):
    (path := tmp_path / "labels.txt").write_text("Ankle boot\nBag\nBag\nCoat\nCoat\nBag\n")
    assert load(X, labels=path).y[:, 0].tolist() == [0, 1, 1, 2, 2, 1]


def test_rows_with_no_target_are_dropped_and_still_located(tmp_path):
    found = load(saved(tmp_path / "x.npy", X), "values", labels=np.array([1.5, np.nan, 3, 4, np.nan, 6]))
    np.testing.assert_array_equal(found.x, X[[0, 2, 3, 5]])
    assert found.y.tolist() == [[1.5], [3], [4], [6]] and "dropped 2 rows" in found.notes
    assert found.dataset.locate(1, 2).endswith("x.npy, row 3, column 3")
    assert load(X, labels=np.array(["a", None, "b", np.nan, "a", "b"], object)).y[:, 0].tolist() == [0, 1, 0, 1]


def test_a_column_of_an_array_is_the_target():
    table = np.insert(X, 1, Y, axis=1)
    found = load(table, target="2")
    assert (found.x.tolist(), found.y[:, 0].tolist()) == (X.tolist(), Y.tolist())
    for later in (table, X):
        assert load(later, like=found.schema, needs_targets=False).x.tolist() == X.tolist()
    assert load(table, like=found.schema).y[:, 0].tolist() == Y.tolist()
    assert "has 3 feature columns, and the training data had 4" in refusal(X[:, :3], like=found.schema, labels=Y)
    assert load(table, "values", target="5,1").y.tolist() == X[:, [3, 0]].tolist()


@pytest.mark.parametrize(
    ("keys", "target"),
    [("x y", None), ("X labels", None), ("images target", None), ("arr_0 arr_1", None), ("a b", "B")],
)
def test_the_keys_of_an_npz(tmp_path, keys, target):
    np.savez(path := tmp_path / "d.npz", **dict(zip(keys.split(), (X, Y), strict=True)))
    found = load(path, target=target)
    assert (found.x.tolist(), found.y[:, 0].tolist()) == (X.tolist(), Y.tolist())


def test_keys_that_differ_in_a_number_are_different(tmp_path):
    np.savez(path := tmp_path / "d.npz", x=X, y1=Y, y2=2 - Y, x_test=X, y1_test=Y, y2_test=2 - Y, x_val=X)
    found = load(path, target="y2")
    assert found.y[:, 0].tolist() == whole(found.dataset.test.y)[:, 0].tolist() == (2 - Y).tolist()
    assert "'y2_test' as test labels" in found.notes and "Left out 'y1', 'y1_test'." in found.notes
    assert "Left out the validation part" in found.notes and found.dataset.validation is None
    np.savez(path, x=X, y1=Y)
    assert "has no key 'y2'" in refusal(path, target="y2")


def test_a_sparse_matrix_is_not_taken_for_its_values(tmp_path):
    np.savez(path := tmp_path / "d.npz", indices=Y, indptr=Y, format=b"csr", shape=X.shape, data=Y)
    assert "sparse matrix" in refusal(path, "input")


def test_a_numpy_matrix_is_an_array():
    assert load(X.view(np.matrix), labels=Y[:, None].view(np.matrix)).y[:, 0].tolist() == Y.tolist()


@pytest.mark.parametrize(
    "names", ["x_train y_train x_test y_test", "xtrain ytrain xtest ytest", "trainset trainlabels testset testlabels"]
)
@pytest.mark.parametrize("as_folder", [False, True])
def test_a_test_part_is_kept_apart(tmp_path, as_folder, names):
    parts = dict(zip(names.split(), (X, Y + 1, -X[:2], np.array([3, 2])), strict=True))
    if as_folder:
        for name, array in parts.items():
            saved(tmp_path / f"{name}.npy", array)
    else:
        np.savez_compressed(tmp_path / "d.npz", **parts)
    found = load(tmp_path if as_folder else tmp_path / "d.npz")
    test = found.dataset.test
    assert (len(found.x), whole(test.x).tolist(), whole(test.y).tolist()) == (6, (-X[:2]).tolist(), [[2], [1]])


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([Touches(mark := tmp_path / "ran")])
    np.savez(tmp_path / "o.npz", x=objects)
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(objects, 2))
    for path in (saved(tmp_path / "o.npy", objects), tmp_path / "o.npz", tmp_path / "data_batch_1"):
        assert "pickle" in refusal(path, "input")
    assert not mark.exists()


@pytest.mark.parametrize(
    ("x", "options", "words"),
    [
        (X, {}, "has no labels; give them with --labels"),
        (X, {"labels": Y[:5]}, "has 6 rows, but the array has 5 labels"),
        (X, {"labels": np.zeros(6)}, "has only the class '0'"),
        (X, {"labels": np.ones((6, 2))}, "row 1: labels in 2 columns must be one-hot"),
        (X, {"target": "9"}, "a number from 1 to 4"),
        (X.astype(complex), {"labels": Y}, "holds complex128"),
        (X[:0], {"labels": Y}, "has no rows"),
        (np.zeros((1, 2**20 + 1), np.uint8), {"labels": Y}, "the limit is 1,048,576"),
    ],
)
def test_a_wrong_array_is_named(tmp_path, x, options, words):
    assert words in refusal(saved(tmp_path / "x.npy", x), **options)


def test_mnist_loads_from_its_folder_or_its_images(tmp_path):
    for part, rows in (("train", 6), ("t10k", 2)):
        for name, array in (("images-idx3", IMAGES), ("labels-idx1", Y.astype(np.uint8))):
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(idx(array[:rows])))
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(IMAGES))
    for source in (tmp_path / "train-images-idx3-ubyte", tmp_path / "train-images-idx3-ubyte.gz", tmp_path):
        found = load(source)
        assert (found.x.tolist(), found.y[:, 0].tolist()) == (IMAGES.reshape(6, 6).tolist(), Y.tolist())
    assert whole(found.dataset.test.y).tolist() == [[0], [1]]


@pytest.mark.parametrize("content", [idx(IMAGES), gzip.compress(idx(IMAGES)), idx(IMAGES.astype(">f4"), 0x0D)])
@pytest.mark.parametrize("name", ["pictures.csv", "pictures.gz"])
def test_a_renamed_idx_file_loads(tmp_path, content, name):
    (path := tmp_path / name).write_bytes(content)
    assert load(path, labels=Y).x.tolist() == IMAGES.reshape(6, 6).tolist()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (idx(IMAGES)[:-1], "is cut short"),
        (idx(IMAGES)[:9], "cut short"),
        (gzip.compress(idx(IMAGES)[:-1]), "is cut short"),
        (gzip.compress(idx(IMAGES))[:-9], "is cut short"),
        (idx(IMAGES) + b"more", "has more after its array"),
        (b"\n<!DOCTYPE html><title>404</title>", "is an HTML"),
        (idx(IMAGES[:5]), "has 5 rows, but the array has 6 labels"),
        (gzip.compress(b"\0\0\x08\x02" + struct.pack(">2I", 2**31, 2**19) + bytes(999)), "more than 1 TiB"),
    ],
)
def test_a_broken_idx_file_is_named(tmp_path, content, words):
    (path := tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    assert words in (message := refusal(path, labels=Y)) and str(path) in message


def test_cifar_100_has_two_label_bytes(tmp_path):
    content, pixels = cifar([19, 0, 7], [99, 3, 42])
    for name in ("train.bin", "test.bin"):
        (tmp_path / name).write_bytes(content)
    assert load(tmp_path).schema.classes == ["3", "42", "99"]
    for kind, count in (("coarse", 20), ("fine", 100)):
        (tmp_path / f"{kind}_label_names.txt").write_text("".join(f"{kind} {-k}\n" for k in range(count)))
    for target, labels in ((None, [99, 3, 42]), ("coarse", [19, 0, 7])):
        found = load(tmp_path, target=target)
        assert found.y[:, 0].tolist() == whole(found.dataset.test.y)[:, 0].tolist() == labels
        assert found.schema.classes[1] == f"{target or 'fine'} -1" and found.x.dtype == np.uint8
        np.testing.assert_array_equal(found.x, pixels)
    assert load(tmp_path / "test.bin", like=found.schema).y[:, 0].tolist() == [19, 0, 7]


def test_cifar_10_comes_in_batches(tmp_path):
    content, pixels = cifar([0, 9])
    for name in ("data_batch_1.bin", "data_batch_2.bin", "test_batch.bin"):
        (tmp_path / name).write_bytes(content)
    (tmp_path / "batches.meta.txt").write_text("\n".join("jihgfedcba") + "\n\n")
    found = load(tmp_path)
    np.testing.assert_array_equal(found.x, np.tile(pixels, (2, 1)))
    assert (found.y[:, 0].tolist(), found.schema.classes, len(found.dataset.test.x)) == ([0, 9] * 2, [*"jihgfedcba"], 2)
    (tmp_path / "data_batch_2.bin").write_bytes(cifar([1, 2])[0][:-5])
    assert "data_batch_2.bin is cut short" in refusal(tmp_path)


@given(st.sampled_from([np.save, np.savez, np.savez_compressed]), st.integers(0, 400), st.binary(max_size=3))
def test_a_damaged_array_file_is_read_or_named(tmp_path_factory, save, place, noise):
    with (path := tmp_path_factory.mktemp("damaged") / "x").open("wb") as file:
        save(file, IMAGES)
    content = path.read_bytes()
    place %= len(content)
    path.write_bytes(content[:place] + (noise and noise + content[place + len(noise) :]))
    try:
        assert load(path, "input").x.size
    except HandgradError as error:
        assert str(path) in str(error)


def test_the_fingerprint_follows_the_content(tmp_path):
    def fingerprint(name, x, y=Y):
        return load(saved(tmp_path / name, x), labels=y).dataset.fingerprint

    first = fingerprint("a.npy", X)
    assert first == fingerprint("moved.npy", X)
    assert len({first, fingerprint("a.npy", X + (X == 4)), fingerprint("a.npy", X, Y[::-1])}) == 3
    assert load(tmp_path / "moved.npy", labels=Y, ignore="1").dataset.fingerprint != first


@pytest.mark.parametrize("in_memory", [False, True])
def test_one_changed_cell_of_a_large_array_changes_the_fingerprint(tmp_path, in_memory):
    large, found = np.zeros((60_000, 100), np.float32), set()
    for value in (0, 1, 0):
        large[30_200, 50] = value
        found.add(load(large if in_memory else saved(tmp_path / "x.npy", large), "input").dataset.fingerprint)
    assert len(found) == 2


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_with_a_wrong_checksum_is_refused(tmp_path, save, order):
    save(path := tmp_path / "d.npz", x=np.asarray(np.random.default_rng(0).random((2000, 8)), order=order))
    assert len(load(path, "input").x) == 2000
    with path.open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(8))
    assert f"{path} is damaged" in refusal(path, "input")
