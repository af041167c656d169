"""The rules by which `train` on `jax` arranges its matmuls and sums for a GPU. They run here on the CPU."""

import jax
import numpy as np
import pytest

import handgrad
from handgrad.backends.inside_jax import passes, training_pass
from handgrad.backends.jax import JaxBackend
from handgrad.model import PRECISIONS


@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-5), ("bf16", 2**-8), ("fp16", 1e-4)])
@pytest.mark.parametrize(("sizes", "batch"), [([96, 70, 10], 64), ([40, 130, 20], 1100)], ids=["split-k", "long-sums"])
def test_the_gradients_stay_as_they_are(sizes, batch, precision, bound, unoptimized_xla):
    net = handgrad.mlp(sizes)
    engine, arguments = JaxBackend(net, PRECISIONS[precision], "cpu"), (net.init(), *net.sample(batch), None)
    engine.device = "gpu"
    (loss, grads), (right_loss, right) = (jax.jit(f)(*arguments) for f in (training_pass(engine), passes(engine)[1]))
    assert float(loss) == pytest.approx(float(right_loss), rel=1e-5)
    for name, grad in grads.items():
        assert np.linalg.norm(np.float32(grad) - right[name]) <= bound * np.linalg.norm(right[name]), name
    _, summed = jax.eval_shape(training_pass(engine, is_summed=True), *arguments)
    assert (grads["w1"].dtype.itemsize, summed["w1"].dtype.itemsize) == (2 if precision == "bf16" else 4, 4)
