"""Times fp16 steps whose scales fit beside the same steps with no check of their range, and prints JSON lines.

    python experiments/scripts/time_loss_scaling.py [BACKENDS [SHAPES [NET ...]]]

BACKENDS and SHAPES are lists with commas. The defaults are triton,wmma,cublas,jax on a GPU and jax without one,
small,tall,wide, and the 18 variants. Each step is timed in four ways: as `bench` times it, as a call on arrays that
are ready, under `jax.jit`, and as that call in a CUDA graph. The checked and the unchecked step take turns.
"""

import functools
import json
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax

from handgrad.backends import Backend, open_backend
from handgrad.backends.baselines.torch import capture
from handgrad.backends.inside_jax import passes
from handgrad.backends.jax import JaxBackend
from handgrad.backends.step import step_on
from handgrad.bench.check.schedule import Subject
from handgrad.bench.suite.entries import cases
from handgrad.bench.timing.clock import take_samples
from handgrad.compiler.lowering import step_program
from handgrad.system.hardware import summary
from handgrad.system.hardware.gpu import find_gpu

TURNS = 9
Timed = tuple[Callable[[], Any], Callable[[Any], object]]  # a call, and how to wait for it


class UncheckedKernels:
    """Gives a compiled back end one fixed loss scale, and so no sums of squares and no second try."""

    queued_tries = "both"

    def plan(self: Any, batch: int, split: bool, tries: str = "first") -> Any:
        return self.plan_program(step_program(self.net, batch, self.precision), split)

    def _settled(self: Any, inputs: Any, seed: int) -> Any:
        return None, self.read(*self._launched(inputs, seed, "first"))


class UncheckedJax(JaxBackend):
    def pure_step(self, params: Any, x: Any, y: Any, keys: Any) -> Any:
        return self.with_keys(keys).step(params, x, y)


def unchecked(engine: Backend) -> Backend:
    kind = UncheckedJax if isinstance(engine, JaxBackend) else type("Unchecked", (UncheckedKernels, type(engine)), {})
    return kind(engine.net, engine.precision, engine.device)


def ways(engine: Backend, subject: Subject) -> dict[str, Timed]:
    net = subject.net
    params, (x, y) = net.init(), net.sample(subject.batch)
    inputs = engine.place(params, x, y)
    phases = engine.phases(inputs, 0)
    targets = engine.convert(y, "labels", x) if net.target == "labels" else inputs.y
    keys = engine.dropout_keys(0) if net.dropout_sites else None
    in_jax = jax.device_put((params, x, y, keys), jax.devices(engine.device)[0])
    call = functools.partial(step_on(engine), inputs.params, inputs.x, targets)
    return {
        "step": (phases.step, phases.wait),
        "call": (call, phases.wait),
        "jit": (functools.partial(jax.jit(passes(engine)[1]), *in_jax), jax.block_until_ready),
        **({"graph": (capture(call), phases.wait)} if engine.replays_graphs else {}),
    }


def in_turns(contenders: dict[str, Timed]) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for call, wait in contenders.values():
        wait(call())
    for name, timed in TURNS * list(contenders.items()):
        samples[name] += take_samples(*timed, 1)[0]
    return samples


def main() -> None:
    device, arguments = "gpu" if find_gpu() else "cpu", sys.argv[1:]
    backends = arguments[0] if arguments else "triton,wmma,cublas,jax" if device == "gpu" else "jax"
    shapes = arguments[1] if len(arguments) > 1 else "small,tall,wide"
    for subject in cases(arguments[2:], shapes.split(","), device)[0]:
        for backend in backends.split(","):
            engine = open_backend(backend, subject.net, "fp16", device)
            checked, plain = ways(engine, subject), ways(unchecked(engine), subject)
            for way in checked:
                samples = in_turns({"checked": checked[way], "unchecked": plain[way]})
                case = {"network": subject.net.name, "shape": subject.size, "backend": backend, "way": way}
                machine = {"hardware": summary.hardware(), "versions": summary.versions()}
                print(json.dumps({"format_version": 1, **case, "ms": samples, **machine}), flush=True)
                low, middle, high = statistics.quantiles([a / b for a, b in zip(*samples.values(), strict=True)])
                ratio = f"{middle:.3f} times as long (quartiles {low:.3f} and {high:.3f})"
                print(f"{subject.net}, {subject.size}, {backend}, {way}: {ratio}", file=sys.stderr)


if __name__ == "__main__":
    main()
