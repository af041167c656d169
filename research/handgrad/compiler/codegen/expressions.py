"""What the generators share: arithmetic as infix text, and the slots of a call."""

from collections.abc import Mapping
from typing import Any

from handgrad.compiler.gpu.plan import Buffer, Plan, Tensor
from handgrad.model.ir import Value
from handgrad.model.precision import ITEMSIZES
from handgrad_native.words import Slot


def arithmetic(value: Value, names: Mapping[Value, str], functions: Mapping[str, str]) -> str:
    """`functions` gives each op that is not an operator as a format string."""
    args = [names[arg] for arg in value.args]
    if value.op in ("+", "-", "*", "/"):
        return f" {value.op} ".join(args)
    return f"-{args[0]}" if value.op == "negate" else functions[value.op].format(*args)


class Slots:
    """A call's values, in order: the arena, the results, each input, then the dropout keys or their address."""

    def __init__(self, plan: Plan[Any]) -> None:
        self._homes = ["arena", "results", *plan.inputs]
        self.keys_in_memory = plan.keys_in_memory

    def address(self, buffer: Buffer, offset: int = 0) -> Slot:
        return Slot(self._homes.index(buffer.home), buffer.offset + offset)

    def start(self, tensor: Tensor) -> Slot:
        return self.address(tensor.buffer, tensor.offset * ITEMSIZES[tensor.buffer.dtype])

    def key(self, site: int) -> Slot:
        return Slot(len(self._homes), 8 * site) if self.keys_in_memory else Slot(len(self._homes) + site)
