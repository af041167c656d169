"""Short runs of `train` under a memory plan that the test chooses."""

import numpy as np
import pytest

import handgrad
from handgrad.training import budget, start
from handgrad.vram.plan import KINDS, UNCUT, MemoryPlan

ALL_AWAY = list(KINDS)
PLANS = {
    "micro-batches": MemoryPlan(micro_batch=7),
    "resident micro-batches": MemoryPlan(False, 7),
    "layers": MemoryPlan(block_columns=UNCUT),
    "recomputed": MemoryPlan(block_columns=UNCUT, recomputes=True),
    "blocks": MemoryPlan(False, block_columns=4),
    "moments away": MemoryPlan(micro_batch=8, block_columns=4, on_host=["optimizer"]),
    "weights away": MemoryPlan(micro_batch=8, block_columns=UNCUT, on_host=["optimizer", "weights"]),
    "all": MemoryPlan(micro_batch=7, block_columns=4, recomputes=True, on_host=ALL_AWAY),
}
# SGD, since Adam would hide a gradient of the wrong size. 44 rows train, so each epoch ends in a smaller batch.
OPTIONS = {"samples": 55, "batch": 16, "epochs": 2, "optimizer": "sgd", "lr": 0.02, "quiet": True}


def train_with(net, plan=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("handgrad.training.curve.curve_picture", lambda *_: b"")  # it takes as long as the run
        if plan:
            patch.setattr(start, "fitted", lambda *_: budget.Fit(plan))
        return handgrad.train(net, **OPTIONS | options)


def assert_same_run(net, got, expected, bound):
    for name, first in net.init(0).items():
        error, moved = (np.linalg.norm(params[name] - expected.params[name]) for params in (got.params, {name: first}))
        assert error <= bound * moved, name
    for ours, theirs in zip(got.history, expected.history, strict=True):
        for key in ("training_loss", "loss", "accuracy", "rmse"):
            assert (ours[key] or 0) == pytest.approx(theirs[key] or 0, rel=bound), key
