"""`stress -- COMMAND`, on real jobs, and its verdicts and comparisons on described ones."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from described_runs import BUSY, QUIET, READING, SETTINGS, load, write_run
from handgrad.bench.stress.log import COMMAND, LOG, Device, End, Exit, Header, LogWriter, Sample, Usage, read_log
from handgrad.bench.stress.usage import TreeMeter
from handgrad.report.stress import command, page
from support import cli, cli_in_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to an ancestor")
# It leaves a daemon, which is in no process group of the job's and whose parent has ended, and tells its id.
WITH_DAEMON = "(setsid sleep 600 & echo $! > daemon.tmp; mv daemon.tmp daemon); "


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def daemon_is_gone(folder):
    return not psutil.pid_exists(int((folder / "daemon").read_text()))


@pytest.mark.exhaustive
def test_a_peak_between_two_readings_is_counted_and_the_jobs_output_stays_out_of_the_json(tmp_path):
    job = "print('from the job'); bytearray(b'x') * 300 * 2**20"
    done = cli("stress", "--json", "--", sys.executable, "-c", job, "--seconds", cwd=tmp_path)
    (result,) = json.loads(done.stdout)["results"]
    assert done.returncode == 0 and "from the job" in done.stderr and result["finished"]
    assert 300 <= result["peak_ram_bytes"] / 2**20 < 360
    assert "bytearray" in (tmp_path / "stress" / page.PAGE).read_text()


def test_the_meter_counts_shared_pages_once_and_the_time_of_processes_that_have_ended():
    job = """
import os, time
if os.fork(): os.wait(); raise SystemExit
held = bytearray(b'x') * 100 * 2**20
if not os.fork():
    while time.process_time() < 0.3: pass
    os._exit(0)
os.wait()
if os.fork() and os.fork(): print(flush=True)
os.read(0, 1)
"""
    with subprocess.Popen([sys.executable, "-c", job], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as root:
        meter = TreeMeter(root.pid)
        root.stdout.readline()
        lap = meter.lap()
    assert len(meter.processes) == 3 and 100 <= lap.usage.resident_bytes / 2**20 < 150 and lap.cpu_seconds >= 0.28


@pytest.mark.parametrize(
    ("script", "status", "told"),
    [("exit 3", 1, "exited with status 3"), ("kill -9 0", 1, "killed by signal 9"), ("sleep 600", 0, "was stopped")],
)
@pytest.mark.exhaustive
def test_however_a_job_ends_it_leaves_no_process(tmp_path, script, status, told):
    limit = ["--seconds", 2] * (status == 0)
    done = cli("stress", *limit, "--", "sh", "-c", WITH_DAEMON + script, cwd=tmp_path)
    assert done.returncode == status and told in done.stdout and daemon_is_gone(tmp_path)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 130), (signal.SIGHUP, 130), (signal.SIGKILL, -9)])
@pytest.mark.exhaustive
def test_however_handgrad_ends_it_leaves_no_process(tmp_path, number, status):
    arguments = ["-m", "handgrad", "stress", "--", "sh", "-c", f"{WITH_DAEMON} sleep 600"]
    with subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        until(lambda: (tmp_path / "daemon").exists() and read_log(tmp_path / "stress").trials[0].stages)
        process.send_signal(number)
        assert process.wait(120) == status
    until(lambda: daemon_is_gone(tmp_path))
    assert read_log(tmp_path / "stress").failures() and (tmp_path / "stress" / page.PAGE).exists() == (status > 0)


SAVES_WHEN_STOPPED = """
import os, pathlib, signal, subprocess, time
worker = subprocess.Popen(["sleep", "600"])
def save(*_):
    subprocess.run("sleep 0.7 && true", shell=True, check=True)  # as an upload would
    pathlib.Path("saved").write_text(f"the worker's status is {worker.poll()}")
    raise SystemExit
signal.signal(signal.SIGTERM, save)
pathlib.Path("started").write_text(str(os.getpid()))
time.sleep(600)
"""


@pytest.mark.parametrize("shell", [[], ["sh", "-c", 'trap true TERM; "$@"; true', "sh"]], ids=["alone", "in a script"])
@pytest.mark.exhaustive
def test_a_job_is_paused_with_handgrad_and_can_save_at_sigterm_while_its_workers_live(tmp_path, shell):
    arguments = ["-m", "handgrad", "stress", "--", *shell, sys.executable, "-c", SAVES_WHEN_STOPPED]
    with subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        until(lambda: (tmp_path / "started").exists() and read_log(tmp_path / "stress").trials[0].stages)
        both = psutil.Process(process.pid), psutil.Process(int((tmp_path / "started").read_text()))
        process.send_signal(signal.SIGTSTP)
        until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in both))
        process.send_signal(signal.SIGCONT)
        until(lambda: all(each.status() != psutil.STATUS_STOPPED for each in both))
        process.send_signal(signal.SIGTSTP)
        until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in both))
        process.terminate()  # and then SIGCONT, as a shell's kill does
        process.send_signal(signal.SIGCONT)
        assert process.wait(120) == 130
    assert (tmp_path / "saved").read_text() == "the worker's status is None"


@pytest.mark.exhaustive
def test_each_gpu_gets_a_copy_after_fewer_have_run_and_a_failure_is_named(tmp_path, described):
    environment = os.environ | described("T4:75;T4:75;T4:75", offer="210") | {"DESCRIBED_PERCENT": "95"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    script = "echo copy $HANDGRAD_COPY on $CUDA_VISIBLE_DEVICES; test $HANDGRAD_COPY != 2"
    done = cli("stress", "--cards", "all", "--json", "--", "sh", "-c", script, cwd=tmp_path, env=environment)
    found = json.loads(done.stdout)
    assert done.returncode == 1 and [result["copies"] for result in found["results"]] == [1, 2, 2, 3, 3, 3]
    assert found["failures"] == [
        "card 2 (T4), command: it exited with status 1; its output is in output-2-of-3.txt, and ends with: copy 2 on 0"
    ]
    assert (tmp_path / "stress/output-0-of-1.txt").read_text() == "copy 0 on 2\n"


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["--"], "name a command"),
        (["--", "no-such-program"], "not a program"),
        (["--", "job.py"], "write python job.py"),
        (["python", "job.py"], "put -- before it"),
        (["7", "--", "true"], "NET is for"),
        (["--fill", "50%", "--", "true"], "--fill is for"),
        (["--seconds", "0", "--", "true"], "--seconds must"),
    ],
)
def test_a_wrong_call_is_refused(tmp_path, arguments, told):
    (tmp_path / "job.py").touch()
    done = cli_in_process("stress", *arguments, cwd=tmp_path)
    assert done.returncode == 2 and told in done.stderr and not (tmp_path / "stress").exists()


@pytest.mark.gpu
def test_a_jobs_gpu_memory_is_measured(tmp_path):
    job = "import time, torch; held = torch.empty(2**32, dtype=torch.uint8, device='cuda'); time.sleep(1.5)"
    done = cli("stress", "--json", "--", sys.executable, "-c", job, cwd=tmp_path)
    (result,) = json.loads(done.stdout)["results"]
    assert done.returncode == 0 and result["peak_gpu_bytes"] >= 2**32


def write_job(folder, seconds=(100,), reading=None, usage=None, sample=None, was_stopped=False):
    """A stage for each of `seconds`, with one copy more each time. Unchanged, the GPU is idle and one thread busy."""
    devices = [Device(f"card {k}", "H100", True, SETTINGS) for k in range(len(seconds))]
    folder.mkdir()
    log = LogWriter(folder / LOG, Header("", None, [COMMAND], devices, 16, None, {}, {}, "", command=["./train"]))
    used = replace(Usage(2**31, 0, 0, 0, 1.0, False, 3 * 2**30, 16), **usage or {})
    sensed = replace(READING, **{"utilisation": 0.3} | (reading or {}))
    for copies, total in enumerate(seconds, start=1):
        for device in devices[:copies]:
            for k in range(10):
                end, step = sum(seconds[: copies - 1]) + (k + 1) * total / 10, total / 10
                usual = Sample(COMMAND, device.name, copies, end, step, 0, 0, step, 0, 0.1, sensed, QUIET, usage=used)
                log.add(replace(usual, **sample or {}))
            log.add(Exit(COMMAND, device.name, copies, -15 * was_stopped, total, 2**30, 0, was_stopped))
    log.add(End(interrupted=False))
    return read_log(folder)


IDLE = {"usage": {"busiest_thread": 0.1}, "sample": {"cpu_seconds": 1}}
CASES = {
    "thread": {},
    "gpu": {"reading": {"utilisation": 0.97}},
    "memory": {"reading": {"utilisation": 0.97, "memory_utilisation": 0.8}},
    "heat": {"reading": {"utilisation": 0.97, "clock_mhz": 900, "throttles": ["heat"]}},
    "cpu": {"sample": {"cpu_seconds": 155}},
    "threads": {"usage": {"busiest_thread": 0.5}},
    "disk": IDLE | {"usage": {"busiest_thread": 0.1, "waits_for_disk": True}},
    "swap": IDLE | {"usage": {"busiest_thread": 0.1, "waits_for_disk": True, "swapped_bytes": 2**30}},
    "waiting": IDLE,
    "unknown": {"reading": {"utilisation": None}},
}


@pytest.mark.parametrize("cause", CASES)
def test_the_sensors_name_the_bottleneck(tmp_path, cause):
    (result,) = command.document(write_job(tmp_path / "job", **CASES[cause]))["results"]
    assert result["bottleneck"] == cause and result["peak_gpu_bytes"] == 3 * 2**30


def test_a_thread_that_has_its_own_core_is_the_bottleneck_though_the_others_are_busy(tmp_path):
    crowded = {"cores_busy": 1.0}
    for name, usage, cause in [("alone", {}, "thread"), ("queued", {"queued_seconds": 10}, "cpu")]:
        (result,) = command.document(write_job(tmp_path / name, usage=usage, sample=crowded))["results"]
        assert result["bottleneck"] == cause


def test_a_slowdown_is_told_only_from_whole_and_undisturbed_runs(tmp_path):
    log = write_job(tmp_path / "quiet", (100, 104, 150))
    assert command.slowdowns(log) == {2: 1.04, 3: 1.5}
    assert b"With 2 copies, the job did not slow" in (text := page.files(log)["stress.md"]) and b"1.50 times" in text
    noisy = write_job(tmp_path / "noisy", (100, 150), sample={"noisy": True, "contention": BUSY})
    assert command.slowdowns(noisy) == {2: None} and command.document(noisy)["results"][0]["title"] == "no verdict"
    assert command.slowdowns(write_job(tmp_path / "stopped", (100, 100), was_stopped=True)) == {2: None}


def test_compare_prices_a_run_beside_load_tests(tmp_path):
    write_job(tmp_path / "rig", (100, 120))  # 60 runs an hour, at 1 kW
    write_job(tmp_path / "cloud", (30,))
    write_job(tmp_path / "stopped", (10,), was_stopped=True)
    write_run(tmp_path / "test", {"compute": [load(8e5)]})
    prices = ["--buy", "rig=1000", "--rent", "cloud=3", "--rent", "stopped=1", "--electricity", 0.5, "--hours", 1000]
    done = cli_in_process("compare", "rig", "cloud", "stopped", "test", *prices, "--json", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert [each["cost_of_a_run"] for each in found["commands"]] == [{"bought": 1.5 / 60}, {"rented": 3 / 120}, {}]
    assert found["commands_break_even"] == [{"bought": "rig", "rented": "cloud", "hours": pytest.approx(1000)}]
    assert found["warnings"][-1] == "stopped gets no ratio and no price, because its job did not run to the end."
    assert done.returncode == 0 and len(found["workloads"]) == 1
