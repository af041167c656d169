import os

import pytest
from hypothesis import settings

from handgrad.hardware.card import find_card

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes share the card
os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")  # catches [B, 1] − [B]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def empty_cache(tmp_path_factory, worker_id):
    """Every run builds from nothing, into one folder that its processes share."""
    base = tmp_path_factory.getbasetemp()
    os.environ.setdefault("HANDGRAD_CACHE", str((base if worker_id == "master" else base.parent) / "cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not find_card():
        pytest.skip("needs an NVIDIA card")
