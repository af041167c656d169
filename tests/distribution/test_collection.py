"""Each worker collects the tests for itself, and none runs unless their lists agree."""

import os

import pytest

from project import ROOT
from support import python


def collected(hash_seed):
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    done = python("-m", "pytest", "--collect-only", "-q", "-m", "", cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stdout
    return [line for line in done.stdout.splitlines() if "::" in line]


@pytest.mark.exhaustive
def test_no_name_depends_on_the_clock_or_the_process(request):
    """Workers start together, so a name that holds the time fails only now and then. These start seconds apart."""
    first, second = collected("1"), collected("2")
    assert request.node.nodeid in first
    assert first == second
