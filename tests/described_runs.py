"""Logs of `stress` for machines that are described and not present. The figures are made up, near an H100's."""

from dataclasses import replace

from handgrad.bench.stress.log import LOG, Checks, Controls, Device, End, Header, LogWriter, Sample, Setup, read_log
from handgrad.system.hardware.contention import Contention
from handgrad.system.hardware.sensors import GpuSettings, SensorReading

SETTINGS = GpuSettings(700, 700, 1980, 5, 16)
READING = SensorReading(1.0, 0.4, 2**33, 60, 500, 1980, 2619, [], 5, 16)
CEILINGS = {"flops_per_second": 750e12, "bytes_per_second": 3e12}
QUIET, BUSY = Contention(1, 16, 0.1, gpu=0), Contention(1, 16, 0.1, gpu=0.6)


def disturbed(rate, stretches=10):
    return [(rate, BUSY)] * stretches


def load(rate, reading=None, controls=None, sample=None, **setup):
    """One GPU's part in a workload, as changes to a resident one that leaves the GPU's arithmetic the limit."""
    return {"rate": rate, "reading": reading or {}, "controls": controls or {}, "sample": sample or {}, "setup": setup}


def write_run(folder, workloads, settings=SETTINGS, fewer=None, **header):
    """`workloads` has a list of loads for each name. `fewer` has each GPU's rate in the stages with fewer GPUs."""
    devices = [Device(f"card {k}", "H100", True, settings) for k in range(len(next(iter(workloads.values()))))]
    machine = {"cpu": "Xeon", "cores": 16, "memory_bytes": 2**37, "system": "Linux x86_64"}
    usual = Header(
        "2026-01-01T00:00:00+00:00", 40, [*workloads], devices, 16, None, machine, {"jax": "0.11.2"}, "0.1.0"
    )
    folder.mkdir(parents=True, exist_ok=True)
    log = LogWriter(folder / LOG, replace(usual, **header))
    for name, loads in workloads.items():
        for number, (device, own) in enumerate(zip(devices, loads, strict=True)):
            for record in _records((name, device.name), number, len(devices), fewer or {}, **own):
                log.add(record)
    log.add(End(interrupted=False))
    return read_log(folder)


def _records(trial, number, cards, fewer, rate, reading, controls, sample, setup):
    """A rate is a number, or a list with each stretch's. One that is `disturbed` is a pair."""
    usual = Setup(*trial, "mlp 8-2", 1000, "triton", "bf16", "sgd", "synthetic", False, 10**12, 10**8, 10**4, 0)
    yield replace(usual, **setup)
    stages = [(cards, rate), *(stage for stage in sorted(fewer.items(), reverse=True) if number < stage[0])]
    stretches = [(workers, each) for workers, rates in stages for each in _stretches(rates)]
    for time, (workers, each) in enumerate(stretches, start=1):
        done, taken = each if isinstance(each, tuple) else (each, QUIET)
        stretch = Sample(*trial, workers, time, 1, round(done), 0, 1, 0, 0.1, replace(READING, **reading), taken)
        yield replace(stretch, noisy=taken != QUIET, **sample)
    yield Checks(*trial, 100, 24, "mlp 8-2", 3e-3, 1e-2, 0)
    yield Controls(*trial, **CEILINGS | controls)


def _stretches(rates):
    return rates if isinstance(rates, list) else [0.98 * rates, 1.02 * rates] * 5
