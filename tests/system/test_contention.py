"""Other programs' load, with real processes. The machine may be busy as well, so only lower bounds are asserted."""

import collections
import os
import subprocess
import sys
import time

import psutil
import pytest

from busy import other_programs
from handgrad.system.hardware import contention
from handgrad.system.hardware.contention import Contention, ContentionMeter, overall
from handgrad.system.hardware.host import allowed_cores, throttled_seconds
from support import python

CORE = allowed_cores()[-1]


def lap_of(seconds, cores=(CORE,)):
    meter = ContentionMeter()
    time.sleep(seconds)
    return meter.lap(cores)


def test_a_busy_program_is_measured():
    with other_programs([CORE]):
        lap = lap_of(0.3)
    if lap.programs is None:
        pytest.skip("this system does not count the cores' time")
    assert lap.disturbs("cpu") and 0.3 < lap.programs + lap.stolen < 1.2


def test_our_own_children_are_no_other_programs_even_once_they_have_ended():
    spin = f"import os, time\nos.sched_setaffinity(0, [{CORE}])\nwhile time.process_time() < 0.3: pass\ninput('\\n')"
    meter = ContentionMeter()
    for is_ended in (False, True):
        with subprocess.Popen([sys.executable, "-uSc", spin], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            if is_ended:
                child.communicate(b"\n")
            lap = meter.lap([CORE])
            child.kill()
        assert (lap.programs or 0) * lap.seconds < lap.seconds - 0.2


def test_steal_time_a_quota_and_a_sandbox_that_counts_nothing(monkeypatch):
    times, start = collections.namedtuple("Times", "user idle steal"), time.perf_counter()

    def elapsed():
        return time.perf_counter() - start

    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [times(0, 0.6 * elapsed(), 0.4 * elapsed())] * 2)
    monkeypatch.setattr(contention, "throttled_seconds", lambda: 0.5 * elapsed())
    lap = lap_of(0.3, [0, 1])
    assert (lap.programs, lap.stolen, lap.throttled) == pytest.approx((0, 0.8, 0.5), abs=0.25)
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [times(0, 0, 0)] * 2)
    assert lap_of(0.01, [0, 1]).programs is None and lap_of(0.01, [7]).programs is None


@pytest.mark.parametrize(
    ("line", "folder", "stat"),
    [("0::/job", "job", "throttled_usec 2500000"), ("1:cpu:/", "cpu", "throttled_time 2500000000")],
)
def test_throttling_is_read_in_both_versions_of_control_groups(line, folder, stat, tmp_path):
    for name, text in {"proc/self/cgroup": line, f"sys/fs/cgroup/{folder}/cpu.stat": f"nr_periods 9\n{stat}\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert throttled_seconds(tmp_path) == pytest.approx(2.5)


@pytest.mark.parametrize(
    ("lap", "disturbed"),
    [
        (Contention(1, 8, programs=0.2, gpu=0.04), []),
        (Contention(0.02, 2, programs=0.5), []),  # one tick
        (Contention(1, 16, programs=1), ["cpu"]),
        (Contention(1, 16, programs=15), ["cpu", "gpu"]),
        (Contention(1, 2, programs=0.1, stolen=0.1, throttled=0.1), ["cpu", "gpu"]),
        (Contention(1, 16, gpu=0.3), ["gpu"]),
    ],
)
def test_what_disturbs_which_device(lap, disturbed):
    assert list(filter(lap.disturbs, ("cpu", "gpu"))) == disturbed


def test_laps_are_weighted_by_their_length():
    assert overall([Contention(1, 2, 2, gpu=0.5), Contention(3, 2, 0, 1)]) == Contention(4, 2, 0.5, 0.75, 0, 0.5)


ON_THE_GPU = """
import os, pathlib
from handgrad.system.hardware.contention import ContentionMeter
from handgrad.system.hardware.sensors import Sensors
users, other, another = pathlib.Path(os.environ["DESCRIBED_USERS"]), 2**23, 2**23 + 1
for before, after in [
    ("", ""),
    ("", f"{os.getpid()} 60 {other} 30"),
    ("", f"{other} 90"),  # in a container: our own process, under the host's id
    (f"{other} 0", f"{other} 40 {another} 50"),
]:
    users.write_text(before)
    meter = ContentionMeter(Sensors("0000:01:00.0"))
    users.write_text(after)
    print(meter.lap([0]).gpu)
del os.environ["DESCRIBED_USERS"]
print(ContentionMeter(Sensors("0000:01:00.0")).lap([0]).gpu)
os.environ["DESCRIBED_PERCENT"] = "70"
print(ContentionMeter(Sensors("0000:01:00.0")).lap([0]).gpu)
"""


def test_other_programs_on_the_gpu(described, tmp_path):
    done = python("-c", ON_THE_GPU, env=os.environ | described("T4:75") | {"DESCRIBED_USERS": str(tmp_path / "users")})
    assert done.stdout.split() == ["0", "0.3", "0", "0.4", "None", "0.7"], done.stderr
