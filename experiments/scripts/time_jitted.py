"""Times a jitted optax step through `handgrad.loss_fn` beside the same step through `jax.grad`, and prints JSON lines.

It uses `triton` in bf16 on a GPU, and `cpp` in fp32 otherwise. Name variants as arguments to time only those.
"""

import functools
import json
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax

import handgrad
from handgrad.backends import open_backend
from handgrad.backends.jax import JittedBackend
from handgrad.bench.check.schedule import Subject
from handgrad.bench.suite.entries import cases
from handgrad.bench.timing.clock import take_samples
from handgrad.system.hardware import summary
from handgrad.system.hardware.host import cpu_count

OPTIMIZER = optax.sgd(1e-3)


def jitted_update(value_and_grad: Callable[..., Any]) -> Callable[..., Any]:
    def update(params: Any, state: Any, x: Any, y: Any) -> Any:
        loss, grads = value_and_grad(params, x, y)
        updates, state = OPTIMIZER.update(grads, state)
        return loss, optax.apply_updates(params, updates), state

    return jax.jit(update)


def checked_calls(subject: Subject, ours: str, precision: str, device: str) -> dict[str, Callable[[], Any]]:
    net = subject.net
    baseline = open_backend("jax-autodiff", net, precision, device)
    assert isinstance(baseline, JittedBackend)
    inputs = baseline.place(net.init(), *net.sample(subject.batch))
    arguments = inputs.params, OPTIMIZER.init(inputs.params), inputs.x, inputs.y
    steps: dict[str, Callable[..., Any]] = {
        ours: jax.value_and_grad(handgrad.loss_fn(net, ours, precision, device)),
        "jax-autodiff": functools.partial(
            baseline.pure_step, keys=baseline.dropout_keys(0) if net.dropout_sites else None
        ),
    }
    calls: dict[str, Callable[[], Any]] = {
        name: functools.partial(jitted_update(step), *arguments) for name, step in steps.items()
    }
    our_loss, their_loss = (float(call()[0]) for call in calls.values())
    np.testing.assert_allclose(our_loss, their_loss, rtol=3e-2)
    return calls


def main() -> None:
    ours, device, precision = ("triton", "gpu", "bf16") if jax.default_backend() == "gpu" else ("cpp", "cpu", "fp32")
    machine = {"hardware": summary.hardware(), "versions": summary.versions()}
    subjects = cases(sys.argv[1:], ["tall", "wide"], device)[0]
    with ThreadPoolExecutor(cpu_count()) as pool:
        compiled = list(pool.map(lambda subject: checked_calls(subject, ours, precision, device), subjects))
    for subject, calls in zip(subjects, compiled, strict=True):
        net = subject.net
        samples = {name: take_samples(call, jax.block_until_ready)[0] for name, call in calls.items()}
        case = {"network": net.name, "shape": subject.size, "precision": precision}
        print(json.dumps({"format_version": 1, **case, "ms": samples, **machine}), flush=True)
        ratio = statistics.median(samples["jax-autodiff"]) / statistics.median(samples[ours])
        print(f"{net}, {subject.size}: {ours} is {ratio:.2f} times as fast", file=sys.stderr)


if __name__ == "__main__":
    main()
