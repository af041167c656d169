"""Plain NumPy is faster than PyTorch on the CPU."""

from handgrad.report.language import Text
from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.surprise import TWO_STEPS, Evidence, Paradox, Surprise, between


def detect(evidence: Evidence) -> Surprise | None:
    pair = evidence.slower_pair("backend", lambda slow, fast: (slow.backend, fast.backend) == ("torch", "numpy"))
    return between(pair, controls.against_autodiff(*pair)) if pair else None


PARADOX = Paradox(
    "numpy-wins",
    Text("NumPy beats PyTorch", "NumPy быстрее PyTorch"),
    TWO_STEPS,
    (Text("PyTorch", "PyTorch"), Text("NumPy", "NumPy")),
    controls.AGAINST_AUTODIFF,
    detect,
)
