"""Runs a network's plain formula on stand-ins that spell out what is done to them, as PyTorch code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from handgrad.compiler.codegen.equations import take_name
from handgrad.compiler.codegen.infix import Text, binary, call, negated, number
from handgrad.compiler.cpu.general import General, Variables
from handgrad.model import dropout
from handgrad.model.networks.plain import Plain

_Spelling = Callable[..., Text]


def _operator(op: str, reflected: bool = False) -> Callable[[_Traced, Any], _Traced]:
    return lambda self, other: self.plain.trace(
        lambda a, b: binary(op, b, a) if reflected else binary(op, a, b), self, other
    )


class _Traced:
    """A tensor: `spell` makes its formula from those of `args`."""

    def __init__(self, plain: _TracingPlain, spell: _Spelling, args: tuple[Any, ...], name: str = "") -> None:
        self.plain, self.spell, self.args, self.name = plain, spell, args, name

    __add__, __sub__, __mul__, __truediv__, __mod__, __matmul__ = map(_operator, "+-*/%@")
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(op, reflected=True) for op in "+-*/")

    def __neg__(self) -> _Traced:
        return self.plain.trace(negated, self)

    @property
    def T(self) -> _Traced:
        return self.plain.trace(lambda a: Text(f"{a.within()}.T"), self)

    def __getitem__(self, index: Any) -> _Traced:
        return self.plain.trace(lambda a, i: Text(f"{a.within()}[{i}]"), self, index)

    def __getattr__(self, method: str) -> Callable[..., _Traced]:
        return lambda *args: self.plain.trace(lambda a, *rest: call(f"{a.within()}.{method}", *rest), self, *args)

    def formula(self) -> Text:
        return self.spell(*map(_text, self.args))


def _text(thing: Any) -> Text:
    match thing:
        case _Traced():
            return Text(thing.name) if thing.name else thing.formula()
        case tuple():
            return Text(", ".join(str(_text(part)) for part in thing))
        case slice():
            bounds = ("" if bound is None else str(number(bound)) for bound in (thing.start, thing.stop, thing.step))
            return Text(":".join(bounds).removesuffix(":"))
    return Text("None") if thing is None else number(thing)


class _TracingPlain(Plain):
    def __init__(self, variables: Variables) -> None:
        super().__init__()
        self._variables = variables
        self.traced: list[_Traced] = []
        self.wishes: list[tuple[str, Any]] = []

    def trace(self, spell: _Spelling, *args: Any) -> _Traced:
        self._variables.look()
        self.traced.append(_Traced(self, spell, args))
        return self.traced[-1]

    def _spelt(self, pattern: str, *args: Any) -> _Traced:
        return self.trace(lambda *texts: Text(pattern.format(*texts)), *args)

    def suggest_name(self, a: Any, name: str) -> None:
        self.wishes.append((name, a))

    def exp(self, z: Any) -> Any:
        return z.exp()

    def log(self, z: Any) -> Any:
        return z.log()

    def abs(self, z: Any) -> Any:
        return z.abs()

    def if_positive(self, test: Any, then: Any, otherwise: Any) -> Any:
        first = self._spelt("torch.tensor({}, dtype=x.dtype)", then) if isinstance(then, float) else then
        return self._spelt("torch.where({} > 0, {}, {})", test, first, otherwise)

    def row_max(self, a: Any) -> Any:
        return a.amax(1)[:, None]

    def sigmoid(self, z: Any) -> Any:
        return self._spelt("torch.sigmoid({})", z)

    def tanh(self, z: Any) -> Any:
        return self._spelt("torch.tanh({})", z)

    def relu(self, z: Any) -> Any:
        return self._spelt("torch.relu({})", z)

    def softsign(self, z: Any) -> Any:
        return self._spelt("functional.softsign({})", z)

    def join(self, *pieces: Any) -> Any:
        return self._spelt("torch.cat([{}], dim=1)", pieces)

    def reverse_rows(self, a: Any) -> Any:
        return a.flip(0)

    def pad_columns(self, a: Any, zeros: int) -> Any:
        return self._spelt("functional.pad({}, (0, {}))", a, zeros)

    def arange(self, count: int) -> Any:
        return self._spelt("torch.arange({})", count)

    def dropout(self, a: Any, site: int, rate: float) -> Any:
        return self._spelt(f"dropout({{}}, keys[{site}], {dropout.threshold(rate):#x}, {rate})", a)

    def mean_squares(self, a: Any) -> Any:
        return self.mean_sum(a.square())

    def mean_sum(self, a: Any) -> Any:
        return self.trace(lambda total: binary("/", total, Text("batch")), a.sum())

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        return self._spelt("functional.cross_entropy({}, {})", logits, labels)


def torch_loss(general: General) -> list[str]:
    """The lines of a function's body, in which x, y and each parameter are variables."""
    net = general.net
    variables = Variables(net.predict, net.loss)
    plain = _TracingPlain(variables)
    inputs = {name: _Traced(plain, Text, (), name) for name in ("x", "y", *net.shapes)}
    loss = net.loss(plain, inputs, inputs["x"], inputs["y"])
    taken = {*inputs, *general.sizes, *(size.name for size in general.derived_sizes), "keys", "sizes", "p"}
    for wish, thing in (*plain.wishes, *variables.take()):
        if isinstance(thing, _Traced) and not thing.name:
            thing.name = take_name(wish, taken)
    return [*(f"{traced.name} = {traced.formula()}" for traced in plain.traced if traced.name), f"return {_text(loss)}"]
