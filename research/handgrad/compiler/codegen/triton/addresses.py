"""A stage's loads and stores as text, and the kernel parameters that they use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from handgrad.compiler.codegen.expressions import Slots
from handgrad.compiler.gpu.plan import Tensor
from handgrad_kernels.source import Parameter, Window
from handgrad_native.words import Slot

TYPES = {"fp32": "tl.float32", "fp16": "tl.float16", "bf16": "tl.bfloat16"}
_PARTIALS_IN_FLIGHT = 4096  # elements; the most that a block loads at once when it adds up parts
_VECTOR = 8  # elements; a mask that cuts a vector makes Triton move every element on its own


@dataclass(frozen=True)
class Axis:
    """A tile of indices in a template."""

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
    """`columns`, reaching into the padding at the end of each row if `tensor` has some. That holds garbage."""
    width = tensor.shape[1]
    if not columns.mask or width == 1 or (tensor.buffer.width, tensor.strides[1], tensor.offset) != (width, 1, 0):
        return columns
    return replace(columns, mask=f"({columns.name} < {-(-width // _VECTOR) * _VECTOR})")


class Addresses:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self.parameters: dict[Parameter, Slot] = {}
        self.descriptors: list[str] = []  # lines for the top of the kernel

    def key(self, site: int) -> str:
        in_memory = self._slots.keys_in_memory
        self.parameters[Parameter(f"key_{site}", "*u64" if in_memory else "u64")] = self._slots.key(site)
        return f"tl.load(key_{site})" if in_memory else f"key_{site}"

    def descriptor(self, tensor: Tensor, box: tuple[int, int]) -> str:
        """Of a tensor that is its own window, to be moved in tiles of shape `box`."""
        buffer, sizes = tensor.buffer, [str(size) for size in (*tensor.shape, tensor.strides[0], *box)]
        name = f"{buffer.name}_{tensor.offset}_{'x'.join(sizes)}"
        parameter = Parameter(name, f"*{buffer.dtype}", Window(tensor.shape, tensor.strides[0], box))
        if parameter not in self.parameters:
            self.parameters[parameter] = self._slots.start(tensor)
            self.descriptors.append(f"{name} = described({name}, {', '.join(sizes)})")
        return name

    def _pointer(self, tensor: Tensor, terms: Terms) -> str:
        buffer = tensor.buffer
        self.parameters[Parameter(f"{buffer.name}_", f"*{buffer.dtype}")] = self._slots.address(buffer)
        offsets = [axis.name if step == 1 else f"{axis.name} * {step}" for axis, step in terms or [(ORIGIN, 1)]]
        return f"{buffer.name}_ + ({' + '.join([*offsets, str(tensor.offset)] if tensor.offset else offsets)})"

    def load(self, tensor: Tensor, terms: Terms) -> str:
        pointer, mask = self._pointer(tensor, terms), mask_of(axis for axis, _ in terms)
        return f"tl.load({pointer}, {mask}, 0.0)" if mask else f"tl.load({pointer})"

    def load_value(self, tensor: Tensor, terms: Terms, elements: int) -> str:
        """In fp32, with its parts combined. The tile has at most `elements`."""
        if tensor.partials == 1:
            return f"{self.load(tensor, terms)}.to(tl.float32)"
        at_once = min(1 << (tensor.partials - 1).bit_length(), max(1, _PARTIALS_IN_FLIGHT // elements))
        pointer, mask = self._pointer(tensor, terms), mask_of(axis for axis, _ in terms) or "origin == 0"
        return f"{tensor.combine}_partials({pointer}, {mask}, {tensor.partials}, {tensor.partial_stride}, {at_once})"

    def store(self, tensor: Tensor, terms: Terms, part: str, text: str) -> str:
        """`part` is the variable that says which of the tensor's parts this block writes."""
        terms = [*(terms or [(ORIGIN, 1)]), *[(Axis(part, 1), tensor.partial_stride)] * (tensor.partials > 1)]
        if tensor.buffer.dtype != "fp32":
            text = f"narrow({text}, {TYPES[tensor.buffer.dtype]})"
        return f"tl.store({self._pointer(tensor, terms)}, {text}, {mask_of(axis for axis, _ in terms)})"
