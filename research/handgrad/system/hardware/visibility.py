"""Faults in CUDA_VISIBLE_DEVICES, which CUDA passes over in silence."""

import re
from collections.abc import Sequence

from handgrad.system.hardware.inventory import ListedGpu


def fault_in(setting: str, gpus: Sequence[ListedGpu]) -> str | None:
    """An entry is a number, or as much of a UUID as tells one GPU from the rest."""
    if not setting.strip():
        return "it is empty, which hides every GPU"
    for entry in map(str.strip, setting.split(",")):
        if number := re.match(r"\+?([0-9]{1,9})", entry):
            names_one = int(number[1]) < len(gpus)
        else:
            owners = sum((gpu.uuid or "").startswith(entry) for gpu in gpus)
            names_one = entry.startswith("MIG-") or (entry.startswith("GPU-") and owners == 1)
        if not names_one:
            return f"{entry!r} does not name one GPU, so CUDA ignores it and all that follows"
    return None
