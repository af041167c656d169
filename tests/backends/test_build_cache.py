import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import handgrad
from handgrad_native import cache, cxx
from native_builds import source_of
from support import python

EXPORTED = 'extern "C" __attribute__((visibility("default")))'
STEP = """
import handgrad
net = handgrad.network(8, n=64)
print(handgrad.value_and_grad(net, "cpp")(net.init(), *net.sample())[0])
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDGRAD_CACHE", str(tmp_path / "кэш with spaces"))
    return cache.cache_folder()


@pytest.mark.exhaustive
def test_concurrent_first_uses_build_once(folder):
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: python("-c", STEP), range(4)))
    assert [run.stderr for run in runs] == [""] * 4
    assert len({float(run.stdout) for run in runs}) == 1
    assert len(list(folder.glob("*.so"))) == 1


def test_a_changed_header_is_noticed(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SOURCES", tmp_path / "src")
    cache.SOURCES.mkdir()
    for answer in (1, 2):
        (cache.SOURCES / "answer.hpp").write_text(f"{EXPORTED} int answer() {{ return {answer}; }}")
        assert cxx.load('#include "answer.hpp"').answer() == answer


def test_a_failed_build_names_its_error_and_leaves_no_library(folder):
    with pytest.raises(cache.BuildError, match="undeclared_name"):
        cxx.load("int f() { return undeclared_name; }")
    assert not list(folder.glob("*.so"))


def test_a_cache_that_cannot_be_written_is_replaced(tmp_path):
    (tmp_path / "file").touch()
    assert float(python("-c", STEP, env=os.environ | {"HANDGRAD_CACHE": str(tmp_path / "file/cache")}).stdout) > 0


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("readelf"), reason="reads an ELF file")
def test_the_cpp_kernels_link_to_no_library():
    library = cxx.load(source_of(handgrad.network(8)))
    lines = subprocess.run(["readelf", "-d", library._name], capture_output=True, text=True).stdout.splitlines()
    needed = {line.partition("[")[2].partition(".so")[0] for line in lines if "NEEDED" in line}
    assert needed and {name for name in needed if not name.startswith("ld-")} <= {
        *("libstdc++", "libc++", "libm", "libgcc_s", "libc", "libpthread")
    }
