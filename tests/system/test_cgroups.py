"""Limits on memory and CPU time that the machine's own figures do not show, on described file systems."""

import functools

import pytest

import handgrad
from handgrad.system.hardware import host

GIB = 2**30
UNLIMITED = {1: 2**63 - 4096, 2: "max"}


def group(root, version, path, limit=None, anonymous=0, cached=0):
    folder = root / "sys/fs/cgroup" / ("memory" if version == 1 else "") / path
    folder.mkdir(parents=True, exist_ok=True)
    names = ("memory.limit_in_bytes", "memory.usage_in_bytes") if version == 1 else ("memory.max", "memory.current")
    prefix = "total_" * (version == 1)
    (folder / names[0]).write_text(f"{limit * GIB if limit else UNLIMITED[version]}\n")
    (folder / names[1]).write_text(f"{(anonymous + cached) * GIB}\n")
    halves = "".join(f"{prefix}{kind}_file {cached * GIB // 2}\n" for kind in ("active", "inactive"))
    (folder / "memory.stat").write_text(f"{prefix}shmem 0\n{halves}")
    return folder


def member_of(root, version, path):
    (root / "proc/self").mkdir(parents=True)
    lines = f"5:cpu,cpuacct:/other\n4:memory:/{path}\n0::/\n" if version == 1 else f"0::/{path}\n"
    (root / "proc/self/cgroup").write_text(lines)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("told", ["", "docker/3f2a"])
def test_a_container_has_its_limit_less_what_it_holds_and_the_page_cache_is_free(tmp_path, version, told):
    member_of(tmp_path, version, told)
    group(tmp_path, version, "", limit=16, anonymous=5, cached=10)
    assert host.memory_left(tmp_path) == 11 * GIB


@pytest.mark.parametrize("version", [1, 2])
def test_a_batch_job_has_the_least_that_any_group_above_it_leaves(tmp_path, version):
    member_of(tmp_path, version, "slurm/job:7/step")
    group(tmp_path, version, "slurm", limit=64, anonymous=61)
    group(tmp_path, version, "slurm/job:7", limit=8, anonymous=1)
    group(tmp_path, version, "slurm/job:7/step", anonymous=1)
    group(tmp_path, version, "slurm/job:8", limit=1)
    assert host.memory_left(tmp_path) == 3 * GIB


@pytest.mark.parametrize("version", [1, 2])
def test_most_machines_have_no_limit(tmp_path, version):
    member_of(tmp_path, version, "user.slice")
    group(tmp_path, version, "user.slice", anonymous=3)
    assert host.memory_left(tmp_path) is None and host.memory_left(tmp_path / "not Linux") is None


def test_a_limit_counts_even_if_the_use_is_hidden(tmp_path):
    member_of(tmp_path, 2, "")
    (group(tmp_path, 2, "", limit=4, anonymous=3) / "memory.stat").unlink()
    assert host.memory_left(tmp_path) == 4 * GIB


def quota(root, version, path, time, period=100_000):
    folder = root / "sys/fs/cgroup" / ("cpu" if version == 1 else "") / path
    folder.mkdir(parents=True, exist_ok=True)
    if version == 1:
        (folder / "cpu.cfs_quota_us").write_text(f"{time or -1}\n")
        (folder / "cpu.cfs_period_us").write_text(f"{period}\n")
    else:
        (folder / "cpu.max").write_text(f"{time or 'max'} {period}\n")


@pytest.mark.parametrize("version", [1, 2])
def test_the_cpu_quota_is_the_least_of_any_group_above(tmp_path, version):
    member_of(tmp_path, version, "other")
    quota(tmp_path, version, "elsewhere", 1000)
    found = [host.cpu_quota(tmp_path)]
    for path, time, period in [("other", None, 100_000), ("other", 800_000, 100_000), ("", 125_000, 50_000)]:
        quota(tmp_path, version, path, time, period)
        found.append(host.cpu_quota(tmp_path))
    assert found == [None, None, 8, 2.5]


def test_a_quota_that_keeps_every_core_busy_is_no_limit(monkeypatch):
    monkeypatch.setattr(host, "cpu_quota", lambda: 4.0)
    assert [host.quota_below(cores) for cores in (2, 4, 64)] == [None, None, 4]


def test_a_job_that_would_be_killed_is_refused(tmp_path, monkeypatch):
    member_of(tmp_path, 2, "")
    group(tmp_path, 2, "", limit=8, anonymous=9)
    monkeypatch.setattr(host, "memory_left", functools.partial(host.memory_left, tmp_path))
    with pytest.raises(handgrad.DoesNotFitError, match=r"has 0\.0 GiB free"):
        handgrad.mlp([10000, 3000, 10]).init()
