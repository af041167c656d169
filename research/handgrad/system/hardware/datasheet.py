"""A GPU's published figures, from its row of cards.csv, and the peak rates that follow from them. None is measured.

    fp32 rate   = multiprocessors × fp32 cores in each × 2 × boost clock      (a multiply-add is two operations)
    tensor rate = multiprocessors × `tensor_per_clock` × boost clock          (16-bit operands, fp32 sums, dense)

Where the row gives `tensor_tflops`, that is the tensor rate. An empty cell is unknown.
"""

from dataclasses import dataclass

from handgrad.system.hardware import catalogue
from handgrad.system.hardware.architecture import fp32_cores
from handgrad.system.hardware.gpu import Gpu

_SOURCES = {
    "TechPowerUp": "TechPowerUp's GPU database, December 2025",
    "TechPowerUp+NVIDIA": "TechPowerUp's GPU database, December 2025; the bandwidth is NVIDIA's, as others quote it",
    "": "none for the clock and the bandwidth, since several GPUs are sold under this name",
}
_TENSOR_SOURCES = {
    "quoted": "NVIDIA's figure, as others quote it",
    "design": "derived from NVIDIA's figure for a GPU of the same design, by multiprocessors and clock",
    "recalled": "recalled, and not checked against a source",
}


@dataclass(frozen=True)
class Datasheet:
    boost_mhz: float | None
    bandwidth_gb_s: float | None
    fp32_tflops: float | None
    tensor_tflops: float | None
    source: str
    tensor_source: str | None
    variant: str | None  # which of the GPUs of this name the figures describe


def datasheet_of(gpu: Gpu) -> Datasheet:
    """`gpu` must come from the catalogue."""
    row = catalogue.rows()[gpu]
    clock, bandwidth, tensor_tflops, tensor_per_clock = (
        float(row[name]) if row[name] else None
        for name in ("boost_mhz", "bandwidth_gb_s", "tensor_tflops", "tensor_per_clock")
    )

    def tflops(per_clock: float | None) -> float | None:
        return round(gpu.multiprocessors * per_clock * clock / 1e6, 2) if per_clock and clock else None

    is_laptop = row["model"].endswith("Laptop")
    return Datasheet(
        boost_mhz=clock,
        bandwidth_gb_s=bandwidth,
        fp32_tflops=tflops(2 * fp32_cores(gpu.capability)),
        tensor_tflops=tensor_tflops or tflops(tensor_per_clock),
        source=_SOURCES[row["source"]],
        tensor_source=_TENSOR_SOURCES[row["tensor_source"]] if row["tensor_source"] else None,
        variant="one power limit, and each laptop sets its own" if is_laptop else row["variant"] or None,
    )
