"""Records a derivation once for all its sizes, and notes what the derivation calls each value."""

import inspect
import itertools
import random
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from handgrad.compiler.patterns import untransposed
from handgrad.model.networks.base import Network
from handgrad.model.precision import Precision
from handgrad.model.recorder import Recorder, Recording, Shape, Value, record
from handgrad.model.sizes import Symbol, free_symbols

_SAMPLES = 12


class Cut(NamedTuple):
    """The indices first, first + step, …, which are `length` in all."""

    first: Any
    length: Any
    step: int = 1


def _cut(size: Any, part: slice) -> Cut:
    step = part.step or 1
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def place(index: Any, default: Any) -> Any:
        return default if index is None else min(max(index + size if index < 0 else index, low), high)

    first, end = place(part.start, low if step > 0 else high), place(part.stop, high if step > 0 else low)
    span = end - first if step > 0 else first - end
    return Cut(first, (span + (abs(step) - 1)) // abs(step), step)


class Variables:
    """The local variables of some methods, gathered while those run."""

    def __init__(self, *methods: Any) -> None:
        self._codes = {method.__code__ for method in methods}
        self._frames: dict[FrameType, None] = {}
        self._seen: list[tuple[str, Any]] = []

    def look(self) -> None:
        """To be called often from within the methods, since a loop binds one name to many values."""
        frame = inspect.currentframe()
        while frame:
            if frame.f_code in self._codes:
                self._frames[frame] = None
                self._seen += frame.f_locals.items()
            frame = frame.f_back

    def take(self) -> list[tuple[str, Any]]:
        """Each (name, value). It lets go of the frames, which would keep every caller's arrays alive."""
        found = [*self._seen, *(item for frame in self._frames for item in frame.f_locals.items())]
        self._frames, self._seen = {}, []
        return found


class _GeneralRecorder(Recorder):
    def __init__(self, variables: Variables) -> None:
        super().__init__()
        self._variables = variables
        self.wishes: list[tuple[str, Any]] = []

    def suggest_name(self, a: Value, name: str) -> None:
        self.wishes.append((name, a))

    def call(self, op: str, args: tuple[Value, ...], shape: Shape, detail: Hashable = None) -> Value:
        self._variables.look()
        return super().call(op, args, shape, detail)

    def cut(self, a: Value, slices: tuple[slice, slice]) -> Value:
        rows, columns = map(_cut, a.shape, slices)
        return self.call("slice", (a,), (rows.length, columns.length), (rows, columns))

    def matmuls(self, *pairs: tuple[Value, Value]) -> tuple[Value, ...]:
        return tuple(Recorder.matmuls(self, pair)[0] for pair in pairs)

    def relu(self, a: Value) -> Value:
        return self.elementwise("relu", a)


@dataclass(frozen=True)
class General:
    net: Network  # with symbols for sizes
    sizes: dict[str, Symbol]  # the batch, and then the network's free sizes
    recording: Recording
    names: dict[Value, str]  # as in the derivation; two values may have the same

    @property
    def batch(self) -> Any:
        return self.sizes["batch"]

    @property
    def derived_sizes(self) -> list[Symbol]:
        """Those that have a name, each after the ones that it is made of."""
        return [symbol for symbol in self.batch.table.values() if symbol.op and symbol.name]

    def sizes_in(self, code: Iterable[str]) -> list[Symbol]:
        """The named sizes that some lines of code use."""
        words = {word for line in code for word in re.findall(r"(?<![.\w])\w+", line)}
        return [size for size in (*self.sizes.values(), *self.derived_sizes) if size.name in words]


def _legal_sizes(net: Network) -> Iterator[dict[str, int]]:
    """Large enough that no layer has a single unit, which would look like broadcasting."""
    draw = random.Random(0).randrange
    while True:
        sizes = {name: draw(3, 99) if index else draw(1000, 9000) for index, name in enumerate(net.free_sizes)}
        if all(net.resized(sizes).size_conditions().values()):
            yield {"batch": draw(10_000, 20_000), **sizes}


def record_for_all_sizes(net: Network, precision: Precision) -> General:
    choices = list(itertools.islice(_legal_sizes(net), _SAMPLES))
    sizes = free_symbols({name: tuple(choice[name] for choice in choices) for name in choices[0]})
    net = net.for_printing().resized({name: sizes[name] for name in net.free_sizes})
    variables = Variables(net.forward, net.backward)
    recorder = _GeneralRecorder(variables)
    recording = record(net, sizes["batch"], precision, recorder)

    names = {value: name for name, value in recording.inputs.items()}
    outputs = {"loss": recording.loss, **{f"d{name}": grad for name, grad in recording.grads.items()}}
    if precision.operand == "fp16":  # then each gradient is a weighted one, divided by the weight
        for name, grad in recording.grads.items():
            weighted = grad.args[0]
            outputs[f"weighted_d{name}" + "_T" * (weighted.op == "transpose")] = untransposed(weighted)
    attributes = {name: getattr(net, name, None) for name in ("hidden", "g", "outputs")}
    saved = [(name, value) for value, name in recording.saved.items()]
    for name, thing in (*outputs.items(), *attributes.items(), *recorder.wishes, *saved, *variables.take()):
        if isinstance(thing, Value):
            names.setdefault(thing, name)
        elif isinstance(thing, Symbol) and thing.is_whole and all(name != other.name for other in thing.table.values()):
            thing.name = thing.name or name
    names.setdefault(recording.loss.args[0].args[0], "row_loss")
    return General(net, sizes, recording, names)
