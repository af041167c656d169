"""What a CUDA graph asks of the driver, through the real bindings on recording_driver.cpp."""

import importlib.util
import os
import subprocess
from pathlib import Path

import pytest

from support import python

RUNS = """
import gc
from handgrad_native.driver import CudaGraph, Launch
from handgrad_native.words import Slot, TensorMap

def launch(blocks, start, word):
    return Launch(b"code", "kernel", blocks, 128, 512, [TensorMap(start, (8, 8), 8, (8, 8), 0), word], overlaps=True)

graph = CudaGraph([launch(3, Slot(0, 16), Slot(1)), launch(4, Slot(2), Slot(2, 1))])
runs = [(100, 7, 200, 2)] * 2 + [(300, 7, 200, 2), (300, 8, 400, 5), (300, 8, 400, 2), (300, 8, 400, 5)]
for *values, stream in runs:
    graph.bind(values)
    graph.run(stream)
    print("|", flush=True)
del graph
gc.collect()
"""
CAPTURED = ["<<<3x1x1, 128x1x1, 512, 5>>> 316,8", "<<<4x1x1, 128x1x1, 512, 5>>> 400,401 overlaps"]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("recording_driver.cpp")
    headers = Path(importlib.util.find_spec("triton").origin).with_name("backends") / "nvidia/include"
    subprocess.run(["g++", "-shared", "-fPIC", f"-I{headers}", source, "-o", folder / "libcuda.so.1"], check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize("settings", [{}, {"CXX": "no-such-compiler"}], ids=["c++", "no compiler"])
def test_a_graph_is_patched_where_it_changed_and_a_capture_gets_the_kernels(recording, settings):
    done = python("-c", RUNS, env=recording | settings)
    assert done.stderr == ""
    assert [run.strip().splitlines() for run in done.stdout.split("|")] == [
        ["map", "patch 1", "map", "patch 2", "graph 116,7 200,201"],
        ["graph 116,7 200,201"],
        ["map", "patch 1", "graph 316,7 200,201"],
        [CAPTURED[0], "map", CAPTURED[1]],
        ["patch 1", "patch 2", "graph 316,8 400,401"],
        CAPTURED,
        ["destroyed"],
    ]


@pytest.mark.parametrize("version", ["12000", "12020"], ids=["driver 525", "driver 535"])
def test_an_older_driver_runs_the_kernels_one_after_another(recording, version):
    done = python("-c", RUNS, env=recording | {"RECORDING_VERSION": version})
    assert done.stderr == "" and done.stdout.startswith("after 1\n") and "overlaps" not in done.stdout
    assert "graph 116,7 200,201" in done.stdout


def test_a_graph_of_another_gpu_is_loaded_and_launched_in_its_context(recording):
    done = python("-c", RUNS.replace("Slot(2, 1))])", "Slot(2, 1))]).script().for_gpu(1)"), env=recording)
    assert done.stdout.count("loaded on GPU 1") == 1 and done.stdout.count("graph on GPU 1") == 4


def test_xla_has_a_graph_loaded_once_on_another_gpu_and_another_model_is_refused(recording):
    program = """
import ctypes
from handgrad.backends import inside_jax
from handgrad_native.driver import CudaGraph, Launch

script = CudaGraph([Launch(b"code", "kernel", 1, 32, 0, [])]).script()
inside_jax._add_script(100, script)
load = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_uint64, ctypes.c_int)(("load_on_gpu", inside_jax._library()))
print(load(100, 1), load(100, 1), list(inside_jax._scripts), load(100, 2), flush=True)
"""
    loaded, answers = python("-c", program, env=recording).stdout.splitlines()
    assert loaded == "loaded on GPU 1"
    assert answers.startswith("None None [100, 101]") and "cannot run on GPU 2" in answers
