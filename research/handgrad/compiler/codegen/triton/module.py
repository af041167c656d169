"""The module that is generated for one launch: its callbacks, its parameters, and their loads and stores as text."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from handgrad.compiler.gpu.plan import Buffer, Slots, Tensor
from handgrad.compiler.identifiers import take_name
from handgrad_kernels.source import Parameter, Window
from handgrad_native.words import Slot

TYPES = {"fp32": "tl.float32", "fp16": "tl.float16", "bf16": "tl.bfloat16"}
_PARTIALS_IN_FLIGHT = 4096  # elements; the most that a CTA loads at once when it adds up partial sums
_GLUON_ORIGIN = "gl.full((1, 1), 0, tl.int32, rows.type.layout)"  # there every tile must name its layout
_VECTOR = 8  # elements; a mask that cuts a vector makes Triton move every element on its own


@dataclass(frozen=True)
class Axis:
    """This is a tile of indices that a callback is given or computes."""

    name: str
    tile: int  # how many it holds at once
    mask: str | None = None  # which of them are inside the matrix, if not all are

    @staticmethod
    def over(name: str, size: int, tile: int, block: int) -> "Axis":
        return Axis(name, tile, f"({name} < {size})" if size % block else None)


Terms = Sequence[tuple[Axis, int]]  # the offsets Σ index × step
ORIGIN = Axis("origin", 1)


def mask_of(axes: Iterable[Axis]) -> str | None:
    return " & ".join(dict.fromkeys(axis.mask for axis in axes if axis.mask)) or None


def with_padding(columns: Axis, tensor: Tensor) -> Axis:
    """Lets `columns` reach into the padding at the end of each row, if `tensor` has some. That holds garbage."""
    width = tensor.shape[1]
    if not columns.mask or width == 1 or (tensor.buffer.width, tensor.strides[1], tensor.offset) != (width, 1, 0):
        return columns
    return replace(columns, mask=f"({columns.name} < {-(-width // _VECTOR) * _VECTOR})")


class UniqueNames(dict[Hashable, str]):
    def of(self, thing: Hashable, stem: str) -> str:
        """Returns the name of `thing`: `stem`, with a number after it if another thing has that name."""
        return self.setdefault(thing, take_name(stem, set(self.values())))


class KernelModule:
    def __init__(self, slots: Slots, in_gluon: bool = False) -> None:
        self._slots, self._names, self._in_gluon = slots, UniqueNames(), in_gluon
        self.parameters: dict[Parameter, Slot] = {}
        self.functions: dict[str, str] = {}  # the source of each callback

    def function(self, stem: str, parameters: str, lines: Sequence[str]) -> str:
        """Adds a callback, unless an equal one is there, and returns its name."""
        if any(re.search(r"\borigin\b", line) for line in lines):
            lines = [f"origin = {_GLUON_ORIGIN if self._in_gluon else 'tl.zeros((1, 1), tl.int32)'}", *lines]
        name = self._names.of((parameters, *lines), stem)
        signature = f"args, {parameters}" if parameters else "args"
        self.functions[name] = "\n    ".join([f"@triton.jit\ndef {name}({signature}):", *lines])
        return name

    def _argument(self, thing: Hashable, stem: str, kind: str, slot: Slot, window: Window | None = None) -> str:
        name = self._names.of(thing, stem)
        self.parameters[Parameter(name, kind, window)] = slot
        return f"args.{name}"

    def key(self, site: int) -> str:
        in_memory = self._slots.keys_in_memory
        key = self._argument(site, f"key_{site}", "*u64" if in_memory else "u64", self._slots.key(site))
        return f"tl.load({key})" if in_memory else key

    def descriptor(self, tensor: Tensor, box: tuple[int, int]) -> str:
        """Returns the TMA descriptor that moves `tensor`, which must be its own window, in tiles of shape `box`."""
        buffer, window = tensor.buffer, Window(tensor.shape, tensor.strides[0], box)
        thing = buffer, tensor.offset, window
        return self._argument(thing, f"{buffer.name}_desc", f"*{buffer.dtype}", self._slots.start(tensor), window)

    def _start(self, buffer: Buffer) -> str:
        """An output shares the pointer of the input that it overwrites."""
        thing = buffer if buffer.home in ("arena", "results") else (buffer.home, buffer.offset, buffer.dtype)
        return self._argument(thing, f"{buffer.name}_ptr", f"*{buffer.dtype}", self._slots.address(buffer))

    def load_number(self, tensor: Tensor) -> str:
        return f"tl.load({self._start(tensor.buffer)} + {tensor.offset})"

    def _pointer(self, tensor: Tensor, terms: Terms) -> str:
        pointer = self._start(tensor.buffer)
        offsets = [axis.name if step == 1 else f"{axis.name} * {step}" for axis, step in terms or [(ORIGIN, 1)]]
        offset = " + ".join([*offsets, str(tensor.offset)] if tensor.offset else offsets)
        return f"{pointer} + {offset if offset.isidentifier() else f'({offset})'}"

    def load(self, tensor: Tensor, terms: Terms) -> str:
        pointer, mask = self._pointer(tensor, terms), mask_of(axis for axis, _ in terms)
        loaded = f"tl.load({pointer}, {mask}, 0.0)" if mask else f"tl.load({pointer})"
        return f"narrow({loaded}, {TYPES[tensor.buffer.rounded_to]})" if tensor.buffer.rounded_to else loaded

    def load_value(self, tensor: Tensor, terms: Terms, elements: int) -> str:
        """Loads a tile of at most `elements` in fp32, and combines its partial results."""
        if tensor.partials == 1:
            return f"{self.load(tensor, terms)}.to(tl.float32)"
        at_once = min(1 << (tensor.partials - 1).bit_length(), max(1, _PARTIALS_IN_FLIGHT // elements))
        pointer, mask = self._pointer(tensor, terms), mask_of(axis for axis, _ in terms) or "origin == 0"
        arguments = f"{mask}, {tensor.partials}, {tensor.partial_stride}, {at_once}"
        if tensor.maxima:
            return f"exp_partials({pointer}, {self._pointer(tensor.maxima, terms)}, {arguments})"
        return f"{tensor.combine}_partials({pointer}, {arguments})"

    def store(self, tensor: Tensor, terms: Terms, pid: str, text: str) -> str:
        """`pid` is the variable that says which of the tensor's partial results this CTA writes."""
        terms = [*(terms or [(ORIGIN, 1)]), *[(Axis(pid, 1), tensor.partial_stride)] * (tensor.partials > 1)]
        if tensor.buffer.dtype != "fp32":
            text = f"narrow({text}, {TYPES[tensor.buffer.dtype]})"
        arguments = [self._pointer(tensor, terms), text, mask_of(axis for axis, _ in terms)]
        return f"tl.store({', '.join(filter(None, arguments))})"
