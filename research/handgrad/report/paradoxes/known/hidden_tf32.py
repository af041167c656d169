"""A matmul of fp32 arrays is faster in JAX than in PyTorch, since JAX does not keep to fp32 unless asked."""

from dataclasses import replace

from handgrad.report.language import Text
from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.surprise import Cause, Control, Evidence, Paradox, Surprise, strongest_record

_DEFAULT = Cause(
    "default-accuracy",
    Text("JAX's default accuracy, which allows TF32", "точность JAX по умолчанию, допускающая TF32"),
    Text(
        "ask JAX for the highest accuracy, as handgrad does in fp32",
        "потребовать от JAX наивысшей точности, как делает handgrad в fp32",
    ),
)


def detect(evidence: Evidence) -> Surprise | None:
    if not (record := strongest_record(filter(controls.has_tf32, evidence.records), lambda r: r.step_flops or 0)):
        return None
    cell, flops = replace(record.cell, precision="fp32"), record.step_flops or 1
    true = controls.matmul_time(cell, flops, "torch")
    control = Control(_DEFAULT, true, controls.matmul_time(cell, flops, "jax"))
    return evidence.probe(cell, true, controls.matmul_time(cell, flops, "jax", as_asked=False), [control])


PARADOX = Paradox(
    "hidden-tf32",
    Text("“fp32” is faster in JAX than in PyTorch", "«fp32» в JAX быстрее, чем в PyTorch"),
    Text(
        "At the rate of a plain a @ b on large fp32 arrays, this step's arithmetic takes {slow} ms in PyTorch, and "
        "{fast} ms in JAX.",
        "Со скоростью обычного a @ b на больших массивах fp32 арифметика этого шага занимает {slow} мс в PyTorch и "
        "{fast} мс в JAX.",
    ),
    (Text("PyTorch", "PyTorch"), Text("JAX", "JAX")),
    [_DEFAULT],
    detect,
)
