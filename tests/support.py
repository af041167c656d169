"""One table of networks and back ends for all the tests."""

import contextlib
import io
import itertools
import subprocess
import sys
from unittest import mock

import pytest

import handgrad
from handgrad.backends import BACKENDS
from handgrad.bench.check.bounds import draw_trial, usual_bound
from handgrad.bench.check.schedule import Runner, runners_of
from handgrad.cli.app import main
from handgrad.errors import BackendUnavailableError
from handgrad.model.networks import VARIANTS
from handgrad.model.precision import PRECISIONS
from handgrad.system.hardware.gpu import find_gpu

NAMES = [*map(str, VARIANTS), "mlp", "mlp-squared"]
# A test that costs seconds for each network takes a sample. Between them, these call every op.
EVERY_OP = ["2", "8", "11", "13", "18", "mlp"]
# These add the other ways in which kernels read their operands: transposed weights, shifted sums and strided columns.
EVERY_LAYOUT = [*EVERY_OP, "1", "7", "16", "17"]
# `cublas` shares its kernels with `wmma`. These give it matmuls with each layout of operands, and a step with none.
FOR_CUBLAS = ["8", "13", "17", "mlp"]
COMPILED = ("cpp", "triton", "wmma", "cublas")


def build(name, n=135, m=5):
    if name.startswith("mlp"):
        return handgrad.mlp([n, n // 4, n // 8 + 1, m + 2], "squared" if name == "mlp-squared" else None)
    return handgrad.network(int(name), n - n % 2 if name in ("10", "17") else n, m)


def sampled(*quick, names=NAMES):
    """Runs a test for every name, of which `make test` takes only the quick ones."""
    return pytest.mark.parametrize("name", [name if name in quick else exhaustive(name) for name in names])


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def as_param(runner):
    marks = [pytest.mark.gpu] if runner.device == "gpu" else []
    return pytest.param(runner, id=f"{runner.backend}-{runner.device}-{runner.precision}", marks=marks)


def runners(*backends, device=None, precision=None):
    """Every way to run these back ends, or all, as test parameters."""
    return [as_param(r) for r in runners_of([BACKENDS[name] for name in backends or BACKENDS], device, precision)]


def default_runners(*backends):
    """Each back end on each of its devices, in its default precision."""
    infos = [BACKENDS[name] for name in backends or BACKENDS]
    return [as_param(Runner(info.name, device, info.precisions[0])) for info in infos for device in info.devices]


def other_precisions(*backends, device=None):
    """All that `default_runners` leaves out."""
    return [each for each in runners(*backends, device=device) if each not in default_runners(*backends)]


def paired(*groups, quick=EVERY_OP):
    """Runs a test for each name with each runner of its group. `make test` takes only the quick names."""
    cases = []
    for names, group in groups:
        for runner, name in itertools.product(group, names):
            marks = runner.marks if name in quick else [*runner.marks, pytest.mark.exhaustive]
            cases.append(pytest.param(name, *runner.values, id=f"{runner.id}-{name}", marks=marks))
    return pytest.mark.parametrize(("name", "runner"), cases)


def step_of(net, runner):
    try:
        return handgrad.value_and_grad(net, runner.backend, runner.precision, runner.device)
    except BackendUnavailableError as error:
        if runner.device == "gpu" and find_gpu().capability < 80:
            pytest.skip(str(error))
        raise


def is_by_hand(runner):
    return BACKENDS[runner.backend].by_hand


def bound_of(runner):
    return usual_bound(PRECISIONS[runner.precision], is_by_hand(runner))


def trial_for(net, batch, runner, against="numpy", probe=None):
    return draw_trial(net, batch, PRECISIONS[runner.precision], [is_by_hand(runner)], probe, against)


def assert_agrees(net, batch, runner, against="numpy", probe=None):
    trial = trial_for(net, batch, runner, against, probe)
    result = step_of(net, runner)(trial.case.params, trial.case.x, trial.case.y, trial.case.seed)
    trial.require_agreement(is_by_hand(runner), *result, f"in {net} at batch {batch}, ")


def python(*args, **options):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=900, **options)


def cli(*args, **options):
    return python("-m", "handgrad", *args, **options)


def cli_in_process(*args, cwd="."):
    """As `cli`, less the seconds that imports take. It cannot show what depends on a new process or its environment."""
    command, stdout, stderr = ["handgrad", *map(str, args)], io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", command),
        mock.patch("handgrad.cli.app.atexit"),
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return subprocess.CompletedProcess(command, ending.value.code or 0, stdout.getvalue(), stderr.getvalue())
