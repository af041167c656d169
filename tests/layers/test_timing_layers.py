import json

import pytest

import handgrad
from handgrad.backends.layers.steps import open_step
from handgrad.bench.check import agreement
from handgrad.bench.suite.job import plan_suite
from handgrad.bench.timing.measure import check_phases, make_workload
from handgrad.errors import HandgradError, WrongResultError
from plain_layers import built
from support import cli_in_process

on_gpu = pytest.mark.gpu


@pytest.mark.parametrize("name", ["lora", "linear_cross_entropy"])
@pytest.mark.parametrize(
    ("backend", "device", "precision", "in_jax"),
    [
        ("numpy", "cpu", "fp32", False),
        ("jax", "cpu", "fp32", True),
        pytest.param("torch-compile", "cpu", "fp32", False, marks=pytest.mark.exhaustive),
        pytest.param("torch-compile", "gpu", "bf16", False, marks=on_gpu),
        pytest.param("triton", "gpu", "bf16", False, marks=on_gpu),
        pytest.param("triton", "gpu", "bf16", True, marks=on_gpu),
    ],
)
def test_a_large_layer_is_checked_on_repeated_rows(name, backend, device, precision, in_jax, monkeypatch, dynamo_alone):
    monkeypatch.setattr(agreement, "_MOST_REFERENCE_FLOPS", 0)
    workload, step = (
        make_workload(layer := built(name), 1024, precision),
        open_step(backend, layer, precision, device, in_jax),
    )
    rows = [{row.tobytes() for row in case.x} for case in (workload.checked.case, workload.timed)]
    assert list(map(len, rows)) == [512, 1024]
    check_phases(step, workload.checked)
    dx = workload.checked.reference.values["x"]
    dx[:] = dx[::-1].copy()
    with pytest.raises(WrongResultError, match="x is off by"):
        check_phases(step, workload.checked)


def test_the_suite_has_cases_and_ways_for_layers():
    plan = plan_suite(["layers", "rms_norm", "7"], device="cpu")
    shapes = {label: [s.size for s in plan.subjects if s.label == label] for label in ("gelu_mlp", "rms_norm", "7")}
    assert shapes == {
        "gelu_mlp": ["standard"] * 2,
        "rms_norm": ["small", "tall", "wide"],
        "7": ["small", "tall", "wide"],
    }
    assert {each.way for each in plan_suite(["lora"], device="cpu").contenders} == {"module", "layer-fn"}
    for names, ways in ((["lora"], "train"), (["7"], "module"), (["lora", "7"], "module")):
        with pytest.raises(HandgradError, match=r"for networks|for layers|times a network"):
            plan_suite(names, ways=ways, device="cpu")


@pytest.mark.exhaustive
def test_a_sweep_takes_a_layer_with_its_sizes(tmp_path):
    (tmp_path / "lora.yaml").write_text("{network: lora, n: 16, rank: 2, outputs: [4], batch: 8, backend: numpy}")
    run = cli_in_process("sweep", "lora.yaml", "--json", cwd=tmp_path)
    (record,) = json.loads(run.stdout)["results"]
    assert record["status"] == "ok" and record["sizes"] == {"rank": 2, "outputs": 4, "scale": 2}
    assert handgrad.load_results(tmp_path / "sweep")["network"].tolist() == ["lora"]
