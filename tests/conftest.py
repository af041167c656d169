import os
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from handgrad.system.hardware.gpu import find_gpu

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes share the GPU
os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")  # catches [B, 1] − [B]
# A job that a shell put in the background starts with SIGINT ignored, and so would every command that a test stops.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def empty_cache(tmp_path_factory, worker_id):
    """Every run builds from nothing, into one folder that its processes share."""
    base = tmp_path_factory.getbasetemp()
    os.environ.setdefault("HANDGRAD_CACHE", str((base if worker_id == "master" else base.parent) / "cache"))


def pytest_make_parametrize_id(val, argname):
    """Packed bytes hold the time, and every process must collect the same names. A long text makes no name either."""
    return argname if isinstance(val, bytes) or (isinstance(val, str) and len(val) > 200) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not find_gpu():
        pytest.skip("needs an NVIDIA GPU")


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
