"""Each worker collects the tests for itself, and none runs unless their lists agree."""

import os

import pytest

from project import ROOT
from support import python


def function_of(name):
    """The command line may order the functions. Their parameters must keep their order."""
    return name.partition("[")[0]


@pytest.mark.exhaustive
def test_no_name_depends_on_the_clock_or_the_process(request):
    """Workers start together, so a name that holds the time fails only now and then. This process starts later."""
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    done = python("-m", "pytest", "--collect-only", "-q", "-m", "", cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stdout
    ours = [item.nodeid for item in request.session.items]
    theirs = filter(set(ours).__contains__, done.stdout.splitlines())
    assert sorted(theirs, key=function_of) == sorted(ours, key=function_of)
