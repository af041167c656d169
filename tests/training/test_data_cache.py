import os
import shutil
import signal
import threading
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from loading import load, refusal
from support import python

KILLED_AT_ITS_SECOND_WRITE = """
import os, signal, sys
from pathlib import Path
from handgrad.training.data import DataSource, read
from handgrad.training.data import cache

append = cache.CacheEntry.append
def append_and_die(entry, file, content):
    append(entry, file, content)
    if file == "y":
        os.kill(os.getpid(), signal.SIGKILL)
cache.CacheEntry.append = append_and_die
read(DataSource(Path(sys.argv[1])), "labels", print)
"""
PEAK_AND_CHECKSUM = """
import re, sys, threading, time, zlib
from pathlib import Path
import numpy as np
from handgrad.training.data import DataSource, read

peak = 0
def watch():
    global peak
    while True:
        peak = max(peak, int(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]))
        time.sleep(0.002)
threading.Thread(target=watch, daemon=True).start()
rows, checksum = read(DataSource(Path(sys.argv[1])), "input", len).x, 0
for indices in np.random.default_rng(0).permutation(len(rows)).reshape(-1, 256):
    rows.take(indices, batch := np.empty((256, rows.width), rows.dtype))
    checksum = zlib.crc32(batch, checksum)
print(peak // 1024, checksum)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDGRAD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "data"


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "table.csv").write_text("a,y\n1,p\n2,q\n")
    return path


def copies(cache):
    return [file.parent for file in cache.glob("*/*/x")]


def test_a_changed_source_replaces_its_copy(table, cache):
    before, stat = load(table), table.stat()
    load(table, "input")
    table.write_text("a,y\n7,p\n2,q\n")
    os.utime(table, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load(table)
    assert after.x.tolist() == [[7], [2]] and after.dataset.fingerprint != before.dataset.fingerprint
    assert len(copies(cache)) == 1 and str(copies(cache)[0]) in after.notes


def test_a_moved_source_keeps_its_fingerprint_and_leaves_no_copy_behind(table, cache):
    (folder := table.with_name("here")).mkdir()
    before = load(table.rename(folder / table.name)).dataset.fingerprint
    there = folder.rename(folder.with_name("there")) / table.name
    assert load(there).dataset.fingerprint == before and len(copies(cache)) == 1
    assert load(there.rename(table.with_name("moved.csv"))).dataset.fingerprint == before
    assert len(copies(cache)) == 1


@pytest.mark.parametrize("file", ["x", "facts.json"])
def test_a_damaged_copy_is_made_again(table, cache, file):
    load(table)
    (copies(cache)[0] / file).write_bytes(b"{")
    assert load(table).x.tolist() == [[1], [2]]


def test_a_full_disk_is_named_and_leaves_nothing(table, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    assert "1.0 MB is free; make room, or set HANDGRAD_CACHE" in refusal(table)
    assert not list(cache.glob("*/*/"))


def test_only_what_handgrad_made_is_deleted(table, cache):
    load(table)
    home = copies(cache)[0].parent
    folders = [cache / "survey", cache / "0123456789abcdef", cache / "survey" / "unfinished", home / "mine"]
    for folder in folders:
        folder.mkdir()
        (folder / "source").write_text("collected in 2024")
    table.write_text("a,y\n7,p\n2,q\n")
    load(table)
    load(table.rename(table.with_name("moved.csv")))
    assert all((folder / "source").exists() for folder in folders) and len(copies(cache)) == 1


def test_a_file_is_hashed_and_checked_only_once(tmp_path):
    def bytes_read():
        before = psutil.Process().io_counters().read_chars
        load(path, "input")
        return psutil.Process().io_counters().read_chars - before

    np.savez(path := tmp_path / "d.npz", x=np.zeros((4000, 1000), np.float32))
    assert bytes_read() > path.stat().st_size > 10 * bytes_read()


def test_readers_that_start_together_convert_once(table):
    start = threading.Barrier(4)

    def reader(_):
        start.wait()
        return load(table)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(reader, range(4)))
    assert sum("Converting" in each.notes for each in found) == 1
    assert all(each.x.tolist() == [[1], [2]] for each in found)


def test_a_killed_conversion_is_done_again(table, cache):
    assert python("-c", KILLED_AT_ITS_SECOND_WRITE, table).returncode == -signal.SIGKILL
    assert [copy.name for copy in copies(cache)] == ["unfinished"]
    assert load(table).x.tolist() == [[1], [2]] and len(copies(cache)) == 1


def test_arrays_need_no_heavy_library():
    code = (
        "import sys, numpy; from handgrad.training.data import DataSource, read;"
        "read(DataSource(numpy.eye(2)), 'input', len);"
        "print({'jax', 'torch', 'pyarrow', 'pandas'} & set(sys.modules))"
    )
    assert python("-c", code).stdout == "set()\n"


def save_deflated(file, x):
    """As `np.savez_compressed`, at the level that takes no time. Random numbers hardly shrink at any level."""
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive,
        archive.open("arr_0.npy", "w") as member,
    ):
        np.save(member, x)


def as_table(x):
    return pa.table({f"x{k}": column for k, column in enumerate(np.ascontiguousarray(x.T))})


@pytest.mark.exhaustive
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's count of anonymous memory")
@pytest.mark.parametrize(
    "save",
    [
        pytest.param(np.save, id="npy"),
        pytest.param(lambda file, x: np.save(file, np.asfortranarray(x)), id="Fortran"),
        pytest.param(np.savez, id="npz"),
        pytest.param(save_deflated, id="compressed npz"),
        pytest.param(lambda file, x: pq.write_table(as_table(x), file, row_group_size=len(x)), id="Parquet"),
        pytest.param(lambda file, x: csv.write_csv(as_table(x), file), id="CSV"),
    ],
)
def test_512_mib_give_the_same_batches_in_the_memory_of_a_tenth(tmp_path, cache, save):
    peaks = []
    for rows in (51 * 1024, 512 * 1024):
        x = np.random.default_rng(0).random((rows, 256), np.float32)
        with (path := tmp_path / "data").open("wb") as file:
            save(file, x)
        peak, checksum = map(int, python("-c", PEAK_AND_CHECKSUM, path).stdout.split())
        assert checksum == zlib.crc32(x[np.random.default_rng(0).permutation(rows)])
        peaks.append(peak)
    path.unlink()
    shutil.rmtree(cache, ignore_errors=True)
    print(f"peak anonymous memory: {peaks} MiB")
    assert peaks[1] < peaks[0] + 64
