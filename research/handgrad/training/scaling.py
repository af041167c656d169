"""Preprocessing: missing numbers are filled in, and columns are standardised."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from handgrad.errors import HandgradError
from handgrad.model import roles
from handgrad.model.network import Network
from handgrad.model.precision import DTYPES, Precision
from handgrad.training.data import Schema
from handgrad.training.survey import Survey

_TANH_REACH = 0.9  # where the targets' extremes go, so that the slope there is not yet 0
_LEAST_SCALE = 1e-30  # a device may take anything much smaller for 0


class Scaling(NamedTuple):
    """The network sees (x − x_shift) / x_scale, and learns (y − y_shift) / y_scale. All are float32 vectors."""

    x_fill: Any  # stands in for a missing number
    x_shift: Any
    x_scale: Any
    y_shift: Any
    y_scale: Any

    def inputs(self, x: Any) -> Any:
        x = x.astype(jnp.float32)
        return (jnp.where(jnp.isnan(x), self.x_fill[None], x) - self.x_shift[None]) * (1 / self.x_scale)[None]

    def targets(self, net: Network, y: Any) -> Any:
        if net.target == "values":
            return (y - self.y_shift[None]) / self.y_scale[None]
        return y[:, 0] if net.target == "labels" else None

    def in_users_units(self, outputs: Any) -> Any:
        return outputs * self.y_scale[None] + self.y_shift[None]


def scaling_shapes(net: Network) -> dict[str, tuple[int, ...]]:
    return {name: (net.n if name.startswith("x") else net.outputs,) for name in Scaling._fields}


def fit_scaling(net: Network, schema: Schema, x: Survey, y: Survey | None, standardize: bool) -> Scaling:
    """One-hot columns stay 0 or 1, and a constant column is only shifted."""
    is_number = np.repeat([f.categories is None for f in schema.features], [f.width for f in schema.features])
    of_x = _where(is_number & standardize, x.mean, x.deviation)
    out = roles.fitted_by_squares(net.traced.loss) if net.traced.loss else None
    if y is None:
        of_y = of_x if net.target == "input" else (np.zeros(net.outputs), np.ones(net.outputs))
    elif out and out.op == "tanh":
        of_y = _where(standardize, y.most / 2 + y.least / 2, (y.most / 2 - y.least / 2) / _TANH_REACH)
    else:
        takes_any_value = out is not None and out.op not in ("sigmoid", "relu", "exp", "abs", "sqrt", "rsqrt")
        of_y = _where(standardize and takes_any_value, y.mean, y.deviation)
    return Scaling(*(vector.astype(np.float32) for vector in (x.mean, *of_x, *of_y)))


def _where(wanted: Any, shift: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.where(wanted, shift, 0), np.where(wanted & (scale > _LEAST_SCALE), scale, 1)


def require_in_range(x: Survey, scaling: Scaling, schema: Schema, precision: Precision) -> None:
    limit = float(ml_dtypes.finfo(DTYPES[precision.operand]).max)
    for extremes in (x.least, x.most):
        scaled = np.where(x.count > 0, (extremes.astype(np.float64) - scaling.x_shift) / scaling.x_scale, 0)
        if abs(scaled[column := int(abs(scaled).argmax())]) > limit:
            raise HandgradError(
                f"the feature {schema.feature_at(column).name!r} reaches {extremes[column]:,g}, and {precision.name} "
                f"goes up to only {limit:,g}; add --standardize, or train in bf16 or fp32"
            )
