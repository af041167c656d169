"""One thing that the check has learnt about a derivation. It is a stored format."""

from dataclasses import dataclass, field

FLAWS = ("overflow", "tie", "never-positive", "always-positive")  # the kinds that concern an op, and no one tensor


@dataclass(frozen=True)
class Finding:
    """Within `rows` and `columns`, or everywhere, got = factor × Bᵖᵒʷᵉʳ × what `kind` names."""

    tensor: str  # "loss" or a layer's "out", a parameter or "x"
    kind: str  # right, multiple, transpose, swap (with `other`), unknown, not-finite, undefined, or one of FLAWS
    error: float | None = None
    factor: float = 1.0
    power: int = 0
    other: str = ""
    rows: str = ""  # as Python's slices; a vector has only columns
    columns: str = ""
    lines: list[int] = field(default_factory=list)  # of the network's file, one of which has the mistake
    variable: str = ""  # the mistake shows only while this lies in one of the `ranges`
    ranges: list[tuple[float | None, float | None]] = field(default_factory=list)
    op: str = ""  # of a flaw
    at: float | None = None  # the argument at which the op overflows
