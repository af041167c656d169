"""Training on real data: the handwritten digits that come with scikit-learn."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import handgrad
from support import default_runners, runners, step_of

BATCH = 128
# Triton's interpreter would take a minute, to repeat one step that other tests compare with float64.
RUNNERS = [each for each in default_runners() if each.id != "triton-cpu-fp32"]


@pytest.mark.parametrize("runner", RUNNERS + runners("triton", "wmma", device="gpu", precision="bf16"))
@pytest.mark.exhaustive
def test_a_perceptron_reaches_95_percent_on_held_out_digits(runner, record_property):
    pixels, labels = load_digits(return_X_y=True)
    x, held_x, y, held_y = train_test_split((pixels / 8 - 0.6).astype(np.float32), labels, random_state=0)
    net, random = handgrad.mlp([64, 64, 10]), np.random.default_rng(0)
    step, params = step_of(net, runner), net.init()
    velocity = dict.fromkeys(params, 0.0)
    for _ in range(100):
        rows = random.choice(len(x), BATCH, replace=False)
        _, grads = step(params, x[rows], y[rows])
        velocity = {name: 0.9 * velocity[name] + grads[name] for name in params}
        params = {name: params[name] - 0.15 * velocity[name] for name in params}
    scores = np.maximum(held_x @ params["w1"] + params["b1"], 0) @ params["w2"] + params["b2"]
    accuracy = float((scores.argmax(1) == held_y).mean())
    record_property("accuracy", accuracy)
    assert accuracy >= 0.95
