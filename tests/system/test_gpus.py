"""Which GPU is which, and what an old one is told, through the real bindings on tests/described_driver."""

import os

import pytest

from support import python

CARDS = "GTX 1060:61;RTX 2080:75;GTX 1080 Ti:61"
PLACES = """
import pynvml
from handgrad.system.hardware.gpu import nvml_handle
from handgrad.bench.stress.devices import choose_places
print(pynvml.nvmlDeviceGetName(nvml_handle()))
for place in choose_places(None, None, None, None, None):
    print(place.device.name, place.device.model, place.environment["CUDA_VISIBLE_DEVICES"], sep="|")
"""
REFUSALS = """
import handgrad
for backend, precision in ("triton", "fp16"), ("wmma", "bf16"), ("cublas", "tf32"):
    try:
        handgrad.value_and_grad(handgrad.network(7), backend, precision)
    except handgrad.BackendUnavailableError as error:
        print(error)
"""


def printed(code, settings):
    shown = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    done = python("-c", code, env=shown | settings)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("offer", "visible", "lines"),
    [
        ("120", None, ["RTX 2080", "card 0|GTX 1060|2", "card 1|RTX 2080|0", "card 2|GTX 1080 Ti|1"]),
        ("20", "GPU-a2,GPU-a0,7,1", ["GTX 1080 Ti", "card 0|GTX 1060|GPU-a0", "card 2|GTX 1080 Ti|GPU-a2"]),
    ],
)
def test_sensors_and_workers_meet_the_same_card_in_any_order(described, offer, visible, lines):
    hidden = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    assert printed(PLACES, described(CARDS, offer=offer) | hidden) == lines


@pytest.mark.parametrize(
    ("offer", "ending"), [("0", "GTX 1060 has 6.1; use jax in fp32"), ("1", "RTX 2080 has 7.5; use wmma in fp16")]
)
def test_an_old_card_is_told_what_it_can_run(described, offer, ending):
    refusals = printed(REFUSALS, described(CARDS, offer=offer))
    assert len(refusals) == 3 and all(line.endswith(f"needs capability 8.0, and the {ending}") for line in refusals)


CLAIMS = """
import os, subprocess, sys
from handgrad import HandgradError
from handgrad.system.hardware.claims import claim_gpus
before = dict(os.environ)
try:
    claim_gpus(1)
except HandgradError as error:
    sys.exit(print(error))
print(os.environ["CUDA_VISIBLE_DEVICES"][:6], flush=True)
subprocess.run(sys.orig_argv, env=before, executable=sys.executable)
"""


def test_each_process_of_a_host_claims_another_gpu(described, tmp_path):
    first, second, third = printed(CLAIMS, described("T4:75;T4:75", offer="01") | {"HANDGRAD_CACHE": str(tmp_path)})
    assert (first, second) == ("GPU-a0", "GPU-a1") and "this host has 2 GPUs, and too few are left" in third


def test_the_limit_on_pinned_memory_is_probed_under_wsl(described):
    code = """
import platform
from handgrad.system.hardware.gpu import most_pinned_bytes
print(most_pinned_bytes(2**32))
platform.release = lambda: "6.6.87.2-microsoft-standard-WSL2"
print(most_pinned_bytes(2**32), most_pinned_bytes(1000))
"""
    assert printed(code, described("T4:75") | {"DESCRIBED_PINNED": str(2**29 + 5)}) == [f"{2**32}", f"{2**29} 1000"]
