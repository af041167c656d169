"""What a compute capability tells of a GPU. A capability is a whole number here: 86 for 8.6."""

import re

# The first capability whose tensor cores multiply each type.
TENSOR_TYPES = {"fp16": 70, "int8": 75, "bf16": 80, "tf32": 80, "fp8": 89, "fp4": 100}
_WITH_FP64_TENSOR_CORES = (80, 90, 100)
# Turing's TU116 and TU117 chips report 7.5 and have no tensor cores.
_SMALL_TURING = re.compile(r"GTX 16\d\d|MX ?[45]50|\bT\d{3,4}\b|CMP 30HX")
_FIRST_OF = {"Fermi": 20, "Kepler": 30, "Maxwell": 50, "Pascal": 60, "Volta": 70, "Turing": 75, "Ampere": 80}
_FIRST_OF |= {"Ada": 89, "Hopper": 90, "Blackwell": 100}
_NEWEST_KNOWN = 121


def dotted(capability: int) -> str:
    return f"{capability // 10}.{capability % 10}"


def generation(capability: int) -> str | None:
    reached = [name for name, first in _FIRST_OF.items() if first <= capability <= _NEWEST_KNOWN]
    return reached[-1] if reached else None


def tensor_types(name: str, capability: int) -> list[str]:
    if capability == 75 and _SMALL_TURING.search(name):
        return []
    types = [kind for kind, first in TENSOR_TYPES.items() if capability >= first]
    return types + ["fp64"] * (capability in _WITH_FP64_TENSOR_CORES)


def fp32_cores(capability: int) -> int:
    """The fp32 cores in one multiprocessor (SM), from Kepler on."""
    return 192 if capability < 50 else 64 if capability in (60, 70, 75, 80) else 128
