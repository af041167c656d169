"""What `stress` concludes from a log, and what it chooses for a GPU, on machines that are described."""

from dataclasses import replace

import pytest

from described_runs import SETTINGS, load, write_run
from handgrad import mlp
from handgrad.bench.stress.log import CONTROLS, Failure
from handgrad.bench.stress.presets import PRESETS, back_end_for, preset_for
from handgrad.bench.stress.scaling import capacity_of, stages_of
from handgrad.bench.stress.verdict import verdict_of, wanted_controls
from handgrad.model.precision import PRECISIONS
from handgrad.report.stress import page, summary
from handgrad.system.hardware.catalogue import gpu_named
from handgrad.system.hardware.sensors import GpuSettings, SensorReading
from handgrad.vram.feeding import DataSize
from handgrad.vram.footprint import Job
from handgrad.vram.plan import MemoryPlan
from handgrad.vram.run import Run

CAPPED = {"throttles": ["power cap"], "watts": 698, "clock_mhz": 1410}
NO_SENSORS = vars(SensorReading())
FED = {"fed_rate": 20e6, "loader_rate": 8e6, "bus_bytes_per_second": 50e9}  # a row is 10 kB
STREAMED = {"streams": True, "step_flops": 10**9, "step_bytes": 10**7}
SMALL = {"step_flops": 10**6, "step_bytes": 10**5}


def starved(rate, controls=None, reading=None, **sample):
    return load(rate, reading, FED | (controls or {}), {"waited": 0.8} | sample, **STREAMED)


CASES = {
    "at the default power cap": ("arithmetic", load(700e3, CAPPED), "700 TFLOP/s, which is 93%"),
    "with no sensors": ("arithmetic", load(700e3, NO_SENSORS), "93%"),
    "hot, at its full clock": ("arithmetic", load(700e3, {"throttles": ["heat"], "clock_mhz": 1950}), "“heat”"),
    "spinning on its one core": ("arithmetic", load(700e3, sample={"cores_busy": 1.0}), "93%"),
    "streamed and fed": ("arithmetic", load(700e3, None, FED | {"fed_rate": 900e3}, streams=True), "data 0%"),
    "moving weights": ("memory", load(400e3, step_flops=10**10, step_bytes=6 * 10**9), "2,400 GB/s, which is 80%"),
    "tiny": ("launches", load(1e7, None, {"empty_step_seconds": 9e-5}, **SMALL), "100 µs, and its launches"),
    "tiny, and unexplained": ("unknown", load(1e7, None, {"empty_step_seconds": 1e-6}, **SMALL), "weak"),
    "tiny, on a full host": ("cpu", load(1e6, {"utilisation": 0.2}, None, {"cores_busy": 1.0}, **SMALL), "100% busy"),
    "at the link's rate": ("pcie", starved(4.6e6), "46.0 GB/s, which is 92%"),
    "on a riser": ("pcie", starved(7e4, {"bus_bytes_per_second": 8e8}, {"pcie_lanes": 1}), "gen 5 ×1 of gen 5 ×16"),
    "on one core": ("cpu", starved(6e5, {"loader_rate": 6.5e5}, cores_busy=1.0), "92% of the 650,000"),
    "on one core, late to notice": ("cpu", starved(6e5, cores_busy=1.0, waited=0), "33.3 times as fast"),
    "with a loader slower than the link": ("cpu", starved(3e6, {"loader_rate": 3.2e6}), "60% of the 50.0"),
    "starved, and hot": ("cpu", starved(6e5, None, {"throttles": ["heat"], "clock_mhz": 900}), "data 80%"),
    "reading": ("disk", starved(5e4, {"loader_rate": 5e4}, disk_bytes=5 * 10**8), "500 MB/s were read from the disk"),
    "hot": ("heat", load(400e3, {"throttles": ["heat"], "clock_mhz": 1100, "celsius": 88}), "88 °C"),
    "hot, by an old driver": (
        "heat",
        load(4e5, {"throttles": ["hardware slowdown"], "clock_mhz": 900, "celsius": 93}),
        "93 °C",
    ),
    "braked": ("power", load(200e3, {"throttles": ["hardware slowdown", "power brake"], "clock_mhz": 500}), "brake"),
    "crawling at the cap": ("power", load(400e3, CAPPED | {"clock_mhz": 900}), "45% of its maximum"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_verdict_follows_the_evidence_under_any_name(case, tmp_path):
    bottleneck, described, words = CASES[case]
    log = write_run(tmp_path, {name: [described] for name in PRESETS})
    for trial in log.trials:
        verdict = verdict_of(trial)
        assert verdict.bottleneck == bottleneck and words in " ".join(verdict.evidence), verdict


def test_a_lowered_power_limit_is_the_verdict_and_the_default_one_is_evidence(tmp_path):
    usual, lowered = (
        verdict_of(write_run(tmp_path / str(watts), {"a": [load(600e3, CAPPED)]}, settings).trials[0])
        for watts in (700, 450)
        for settings in [replace(SETTINGS, power_limit_watts=watts)]
    )
    assert usual.title == "GPU arithmetic" and "Its power limit is 700 W, which has not been lowered." in usual.evidence
    assert lowered.title == "the power limit" and "450 W, below its default of 700 W" in " ".join(lowered.evidence)


def test_controls_run_only_where_they_can_tell_something(tmp_path):
    loads = {"large": [load(700e3)], "tiny": [load(1e7, **SMALL)], "starved": [starved(1e6)]}
    large, tiny, hungry = (set(wanted_controls(trial)) for trial in write_run(tmp_path, loads).trials)
    assert (tiny - large, hungry - large) == ({"empty_step_seconds"}, set(FED))
    assert tiny | hungry == set(CONTROLS)


def test_a_missing_sensor_is_unknown_everywhere(tmp_path):
    log = write_run(tmp_path, {"a": [load(700e3, NO_SENSORS)]}, GpuSettings())
    assert summary.sensor_table(log).rows[0][2:-1] == ["unknown"] * 9
    assert summary.live_table(log.trials).rows[0][4:] == ["unknown"] * 5
    (result,) = summary.document(log)["results"]
    assert result["passed"] and result["watts"] is result["joules_per_sample"] is result["throttles"] is None


def test_energy_scaling_and_the_cards_that_a_host_can_feed(tmp_path):
    cards = [starved(1e6, {"loader_rate": 1.5e6, "fed_rate": 3e6}, cpu_seconds=1)] * 4
    log = write_run(tmp_path, {"a": cards}, fewer={1: 2e6, 2: 1.5e6})
    assert log.trials[0].joules_per_sample == pytest.approx(500 / 1e6) and log.trials[0].spread == (0.98e6, 1.02e6)
    stages = [(stage.workers, stage.rate.value, stage.kept.value) for stage in stages_of(log.trials)]
    assert stages == [(1, 2e6, 1), (2, 3e6, 0.75), (4, 4e6, 0.5)]
    assert capacity_of(log.trials, 16).cards == pytest.approx(4 * 1.5e6 / 3e6)  # by the loader
    assert capacity_of(log.trials, 3).cards == pytest.approx(1)  # at full speed, a GPU would take three cores
    assert set(page.files(log)) == set(page.FILES)


def test_a_container_feeds_only_the_cards_that_its_cpu_quota_allows(tmp_path):
    cards = [starved(1e6, {"loader_rate": 1.5e6, "fed_rate": 3e6}, cpu_seconds=1)] * 4
    log = write_run(tmp_path, {"a": cards}, cpu_quota=4.5)
    assert summary.document(log)["host_can_feed"]["a"]["cards"] == pytest.approx(1.5)
    text = page.files(log)["stress.md"].decode()
    assert "takes 3.00 of the 4.5 cores that the CPU quota allows" in text and "16, under a CPU quota of 4.5" in text


def test_a_card_that_failed_has_no_verdict_and_no_scaling(tmp_path):
    log = write_run(tmp_path, {"a": [load(7e5)] * 2}, fewer={1: 7e5})
    log.add(Failure("a", "card 1", "wrong numbers"))
    assert [row[2] for row in summary.verdict_table(log).rows] == ["GPU arithmetic", "FAILED"]
    assert log.failures() == ["card 1 (H100), a: wrong numbers"] and stages_of(log.trials) == []


@pytest.mark.parametrize(
    ("name", "given", "chosen"),
    [
        ("GTX 650 Ti", (None, None), ("jax", "fp32")),
        ("GTX 1080 Ti", (None, None), ("jax", "fp32")),
        ("GTX 1660", (None, None), ("jax", "fp32")),
        ("T4", (None, None), ("jax", "fp16")),
        ("T4", ("wmma", None), ("wmma", "fp16")),
        ("RTX 3060", (None, None), ("triton", "bf16")),
        ("H100", (None, "fp32"), ("jax", "fp32")),
        ("H100", ("cublas", None), ("cublas", "bf16")),
    ],
)
def test_the_back_end_suits_the_card(name, given, chosen):
    assert back_end_for(gpu_named(name), *given, has_triton=True) == chosen
    assert back_end_for(gpu_named(name), None, None, has_triton=False)[0] == "jax"


@pytest.mark.parametrize("name", ["GTX 1050 2GB", "GTX 1060 3GB", "GTX 1060 6GB", "T4", "RTX 3060", "H100"])
def test_every_preset_fits_the_card_with_a_second_copy_of_its_weights(name):
    card = gpu_named(name)
    backend, precision = back_end_for(card, None, None, has_triton=True)
    for preset in (preset_for(each, card, precision) for each in PRESETS):
        net = mlp([*preset.widths, 16])
        job = Job(net, preset.batch, "momentum", PRECISIONS[precision], backend, card.limits)
        needed = Run(job, DataSize.of(net, preset.batch * preset.batches)).footprint(MemoryPlan(preset.streams))
        assert needed.total_bytes + 4 * net.parameter_count < 0.85 * card.memory_bytes
