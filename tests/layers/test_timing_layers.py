import pytest

from handgrad.backends.layers.steps import open_step
from handgrad.bench.check import agreement
from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import cell_of
from handgrad.bench.suite.job import plan_suite
from handgrad.bench.sweep.config import read_grid
from handgrad.bench.timing.measure import check_phases, make_workload
from handgrad.bench.timing.sampling import check_and_prepare
from handgrad.errors import HandgradError, WrongResultError
from handgrad.report.paradoxes.controls import smallest
from handgrad.report.paradoxes.methods import first_on_new_inputs
from handgrad.report.paradoxes.probes import Fixture
from plain_layers import built

on_gpu = pytest.mark.gpu


@pytest.mark.parametrize("name", ["lora", "linear_cross_entropy"])
@pytest.mark.parametrize(
    ("backend", "device", "precision", "in_jax"),
    [
        ("numpy", "cpu", "fp32", False),
        ("jax", "cpu", "fp32", True),
        pytest.param("torch-compile", "gpu", "bf16", False, marks=on_gpu),
        pytest.param("triton", "gpu", "bf16", False, marks=on_gpu),
        pytest.param("triton", "gpu", "bf16", True, marks=on_gpu),
    ],
)
def test_a_large_layer_is_checked_on_repeated_rows(name, backend, device, precision, in_jax, monkeypatch):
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


@pytest.mark.parametrize("backend", ["numpy", "jax-autodiff"])
def test_explain_can_probe_a_layer(backend):
    cell = cell_of(built("lora"), 8, Runner(backend, "cpu", "fp32"))
    fixture = Fixture(cell, make_workload(cell.net, 8, "fp32", cell.reference))
    assert first_on_new_inputs(fixture, is_warm=True)(1)[0] > 0
    assert smallest(cell).net.shapes["a"] == (2, 2)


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


def test_a_sweep_takes_a_layer_with_its_sizes(tmp_path):
    (path := tmp_path / "lora.yaml").write_text(
        "{network: lora, n: 16, rank: 2, outputs: [4], batch: 8, backend: numpy}"
    )
    (cell,), _ = read_grid(path).cells(False, 1)
    assert cell.net.shapes["b"] == (2, 4)
    fields, sample = check_and_prepare(cell, make_workload(cell.net, 8, "fp32", cell.reference))
    assert fields["max_error"] < 1e-5 and len(sample(1)["backward_ms"]) == 1
