"""A size that cannot fit is refused before anything of that size is allocated, drawn or started."""

import tracemalloc

import pytest

import handgrad
from handgrad.system.hardware import host
from support import cli_in_process


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """With 1 GiB free, a size that slips through costs the test little."""
    monkeypatch.setattr(host, "free_memory", lambda: 2**30)
    for command in ("stress", "train", "check", "bench", "suite", "report"):  # their imports are not traced
        assert cli_in_process(command, "no-such-network").returncode == 2


@pytest.fixture
def peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize(
    "command",
    [
        "stress 7 --n 100000000 --device cpu",
        "stress 8-100000000-2 --device cpu",
        "stress 784-256-10 --batch 1000000000 --device cpu",
        "stress 8-100000-2 --batch 10000 --device cpu",
        "stress 1000-10000-2 --workers 6",  # one would fit
        "stress --workers 200",
        "train 7 --n 100000000 --samples 2",
        "train 10000-12000-2 --samples 4",  # the weights fit, and Adam's state does not
        "train 8-100000-2 --batch 10000 --device cpu",
        "train 8-2 --batch 2000000000",
        "train 8-2 --samples 2000000000",
        "check 7 --n 1000000000",
        "bench 7 --batch 2000000000",
        "suite 7 --shapes 1x2000000000",
        "report 7 --n 1000000000",
    ],
)
def test_a_command_refuses_at_once(command, tmp_path, peak_bytes):
    done = cli_in_process(*command.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "") and "choose a smaller size" in done.stderr.splitlines()[-1]
    assert peak_bytes() < 2**25 and not [path for path in tmp_path.rglob("[!.]*") if path.is_file()]


@pytest.mark.parametrize(
    ("net", "batch"),
    [(handgrad.network(7, 10**7), 4), (handgrad.network(1, 10**8), 1), (handgrad.mlp([10**7, 1, 1000]), 4)],
)
def test_a_sample_counts_its_teacher(net, batch, peak_bytes):
    with pytest.raises(handgrad.DoesNotFitError):
        net.sample(batch)
    assert peak_bytes() < 2**25
