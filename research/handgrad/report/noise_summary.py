"""Ratios with their intervals, and other programs' load, in words."""

from handgrad.bench.timing.noise import Ratio
from handgrad.report.language import Text, digits
from handgrad.system.hardware.contention import Contention
from handgrad.system.words import figure

NOISY = Text("noisy", "шум")
RATIO_KEY = Text(
    "A ratio's 95% confidence interval is in brackets. “≈ 1” means that the interval includes 1. “noisy” means that "
    "no ratio can be given, because the samples spread too far or other programs were running.",
    "В скобках указан 95%-й доверительный интервал. «≈ 1» — различие незначимо (интервал содержит 1); «шум» — оценить "
    "отношение нельзя, так как разброс замеров слишком велик или им мешали другие программы.",
)
_TAKERS = {
    "programs": Text(
        "other programs took {share} of the cores", "другие программы занимали {share} процессорного времени"
    ),
    "stolen": Text(
        "other virtual machines took {share} of the cores",
        "другие виртуальные машины занимали {share} процессорного времени",
    ),
    "throttled": Text(
        "a CPU quota paused {share} of the cores' time", "из-за квоты процессор простаивал {share} времени"
    ),
    "gpu": Text("other programs took {share} of the GPU", "другие программы занимали {share} времени GPU"),
}


def interval(ratio: Ratio, language: str = "en") -> str:
    return digits(f"{figure(ratio.low)}–{figure(ratio.high)}", language)


def ratio_cell(ratio: Ratio, language: str = "en") -> str:
    """Such as "2.49× (2.41–2.60)", "≈ 1 (0.970–1.04)" or "noisy". `RATIO_KEY` explains them."""
    if not ratio.is_known:
        return NOISY(language)
    value = digits(f"{figure(ratio.value)}×", language) if ratio.has_winner else "≈ 1"
    return f"{value} ({interval(ratio, language)})"


def contention_clause(contention: Contention, language: str = "en") -> str:
    """Such as "other programs took 48% of the cores". It leaves out what is under a fifth of the largest share."""
    shares = {name: (getattr(contention, name) or 0) / (1 if name == "gpu" else contention.cores) for name in _TAKERS}
    named = {name: share for name, share in shares.items() if share > max(shares.values()) / 5}
    clauses = (_TAKERS[name](language, {"share": f"{min(1, share):.0%}"}) for name, share in named.items())
    return Text(", and ", " и ")(language).join(clauses)
