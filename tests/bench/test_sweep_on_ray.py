"""A sweep on a real Ray cluster of two nodes, on loopback."""

import contextlib
import os
import socket

import psutil
import pytest

from bench.running_sweeps import assert_took_turns, await_records, start
from handgrad.bench.sweep.results import read_results
from own_support import edited, own
from support import cli

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def cluster(monkeypatch):
    for name, value in {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}.items():
        monkeypatch.setenv(name, value)  # the second keeps Ray to loopback
    from ray.cluster_utils import Cluster

    # Even with no dashboard and no usage statistics, that server would ask the metadata services of three clouds.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    small = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**27, "node_ip_address": "127.0.0.1"}
    started = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
    try:
        started.add_node(**small)
        yield started
    finally:
        started.shutdown()


def actors_of(cluster):
    raylets = [node.all_processes["raylet"][0].process.pid for node in cluster.list_all_nodes()]
    for child in (child for pid in raylets for child in psutil.Process(pid).children()):
        with contextlib.suppress(psutil.Error):
            if "".join(child.cmdline()).startswith("ray::SweepActor.run"):
                yield child


def test_a_killed_worker_and_a_lost_node_cost_no_cell(cluster, tmp_path):
    """The network's file deletes itself when it is read, since the nodes must need no copy of it."""
    path = edited(tmp_path / "моя сеть.py", ("import handgrad", "import os\nimport handgrad\nos.remove(__file__)"))
    batches = list(range(1, 10))
    with start(tmp_path, f"network={path}", f"batch={batches}", "--ray", cluster.address) as sweep:
        await_records(sweep, tmp_path / "sweep", 3)
        next(actors_of(cluster)).kill()
        await_records(sweep, tmp_path / "sweep", 6)
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        assert sweep.wait() == 0, sweep.communicate()
    records = read_results(tmp_path / "sweep")
    assert sorted((record.batch, record.status) for record in records) == [(batch, "ok") for batch in batches]
    assert len({record.node for record in records}) == 2 and {r.host for r in records} == {socket.gethostname()}
    assert {record.network_digest for record in records} == {own("gated", 16).digest}
    assert_took_turns(records)  # both nodes are on this machine's cores


def test_a_dead_address_is_refused(tmp_path):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with start(tmp_path, "--ray", f"127.0.0.1:{bound.getsockname()[1]}") as sweep:
            assert "nothing answers" in sweep.communicate()[1] and sweep.returncode == 2


def test_only_a_cluster_needs_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    (tmp_path / "a.yaml").write_text("{network: 7, n: 16, batch: 1, backend: numpy}")
    without = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    assert cli("sweep", "a.yaml", "--dry-run", **without).returncode == 0
    done = cli("sweep", "a.yaml", "--ray", "auto", **without)
    assert done.returncode == 1 and "'.[ray]'" in done.stderr
