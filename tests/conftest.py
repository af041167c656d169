import functools
import gc
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from handgrad.system.hardware.gpu import find_gpu

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes share the GPU
os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")  # catches [B, 1] − [B]
# The test processes fill the cores already. Pools of threads and of compilers on top of that only spin or idle.
for pool in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
    os.environ.setdefault(pool, "1")
# Or torch.compile would try its compiler on each instruction set, for seconds, in every process.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# A job that a shell put in the background starts with SIGINT ignored, and so would every command that a test stops.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Likewise under nohup. A handler, unlike ignoring, is not passed on to the commands.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

pytest.register_assert_rewrite("support", "gpu_builds", "lone_matmul", "native_builds", "stand_in", "training_runs")

# These name tests of a minute or more. They start first, so that no process ends the run alone.
LONGEST = ("test_manual.py", "test_wheel.py", "on_a_gpu_with_its_memory_filled")


def pytest_configure(config):
    """Every run builds from nothing, into one folder that all its processes inherit."""
    if "HANDGRAD_CACHE" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="handgrad-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["HANDGRAD_CACHE"] = folder.name
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(os.environ["HANDGRAD_CACHE"], "jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    worker = os.environ.get("PYTEST_XDIST_WORKER", "main")  # each test process times without waiting for the others
    os.environ["HANDGRAD_LOCKS"] = os.path.join(os.environ["HANDGRAD_CACHE"], f"locks-{worker}")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not any(name in item.nodeid for name in LONGEST))


def pytest_collection_finish(session):
    gc.freeze()  # or each full collection would walk through all that PyTorch and JAX have imported
    session.config.add_cleanup(gc.unfreeze)


def pytest_make_parametrize_id(val, argname):
    """Packed bytes hold the time, and every process must collect the same names. A long text makes no name either."""
    return argname if isinstance(val, bytes) or (isinstance(val, str) and len(val) > 200) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not find_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def unoptimized_xla():
    """XLA compiles sooner for the CPU. On a GPU the same option would change the kernels and their memory."""
    import jax

    jax.config.update("jax_disable_most_optimizations", not find_gpu())
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def dynamo_alone(monkeypatch):
    """`torch.compile` traces, which depends on our code, and generates no code, which takes most of its time."""
    import torch

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))


@pytest.fixture(scope="session")
def described(tmp_path_factory):
    """The environment for GPUs of tests/described_driver."""
    source = Path(__file__).with_name("described_driver") / "driver.cpp"

    def environment(cards, driver="580.95", offer="0"):
        folder, age = tmp_path_factory.mktemp("driver"), ["-DBEFORE_CUDA_12"] * (driver < "525")
        subprocess.run(["g++", "-shared", "-fPIC", *age, source, "-o", folder / "libcuda.so.1", "-ldl"], check=True)
        (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
        settings = {"DESCRIBED_CARDS": cards, "DESCRIBED_DRIVER": driver, "DESCRIBED_OFFER": offer}
        return settings | {"LD_LIBRARY_PATH": str(folder)}

    return environment
