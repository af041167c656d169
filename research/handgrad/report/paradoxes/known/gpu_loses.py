"""The GPU is slower than the CPU at a small size."""

from handgrad.bench.sweep.record import SweepRecord
from handgrad.report.language import Text
from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.probes import timed
from handgrad.report.paradoxes.surprise import (
    TWO_STEPS,
    Control,
    Evidence,
    Paradox,
    Surprise,
    alike,
    between,
    slower_pairs,
    strongest,
)


def detect(evidence: Evidence) -> Surprise | None:
    groups = alike(evidence.records, "device")
    for case in alike(evidence.records, "backend", "device", "precision"):  # also the best of each device
        groups.append([min(on_one, key=SweepRecord.median) for on_one in alike(case, "backend", "precision")])
    pair = strongest(slower_pairs(groups, lambda slow, fast: (slow.device, fast.device) == ("gpu", "cpu")))
    if not pair:
        return None
    gpu, host = pair[0].cell, pair[1].cell
    batches = controls.batches_to_merge(pair[0])
    control = Control(controls.FIXED_COST, controls.merged(gpu, batches), timed(host), {"merged": batches})
    return between(pair, [control] if batches > 1 else [])


PARADOX = Paradox(
    "gpu-loses",
    Text("The GPU loses to the CPU", "GPU медленнее процессора"),
    TWO_STEPS,
    (Text("GPU", "GPU"), Text("CPU", "CPU")),
    [controls.FIXED_COST],
    detect,
)
