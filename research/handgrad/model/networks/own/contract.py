"""Calls a user's methods on placeholders, and checks what they return. A mistake is told with its file and line."""

import contextlib
import difflib
import inspect
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from handgrad.errors import HandgradError, one_of, whole_number
from handgrad.model.networks.base import Shapes
from handgrad.model.networks.own import definition
from handgrad.model.networks.own.placeholders import Derivation, Formula, Matrix, leaf
from handgrad.model.networks.own.routine import needed
from handgrad.model.networks.own.tracing import BATCH, NUMBER, Call, Trace, shown, take_names
from handgrad.model.networks.perceptron import MOST_CLASSES

Definition = type[definition.Network]
METHODS = ("shapes", "predict", "loss", "forward", "backward")
TARGETS = ("values", "labels", "input")
_OURS = ("x", "y", "loss", "arena", "results", "__metadata__")  # these share a dict or a file with the parameters


class _PlacedError(HandgradError):
    """A mistake that shows only after its line has run."""

    def __init__(self, words: str, line: int | None) -> None:
        super().__init__(words)
        self.line = line


@contextlib.contextmanager
def users_code(file: str, line: int | None = None, ending: str = "") -> Iterator[None]:
    """What goes wrong is told by the innermost line of `file` that was running, or else by `line`."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # only results may go to standard output
            yield
    except (Exception, SystemExit) as error:
        running = [at for frame, at in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
        line, words = running[-1] if running else line, str(error).strip().partition("\n")[0][:300]
        if isinstance(error, SyntaxError) and not running:
            line, words = error.lineno, error.msg
        elif isinstance(error, _PlacedError):
            line = error.line or line
        if not isinstance(error, HandgradError):
            words = ": ".join(filter(None, (type(error).__name__, words)))
        raise HandgradError(f"{file}{f', line {line}' if line else ''}: {words}{ending}") from None


class _Parameters(dict[str, Matrix]):
    def __missing__(self, name: Any) -> NoReturn:
        raise HandgradError(f"there is no parameter {name!r}; shapes gives {', '.join(self)}")


@dataclass(frozen=True)
class Traced:
    shapes: Shapes
    formula: list[Call]  # of predict
    out: Call
    plain: list[Call]  # of loss
    loss: Call
    derivation: list[Call]  # of forward and backward
    row_losses: Call
    grads: dict[str, Call]


def check_class(kind: Definition) -> None:
    one_of("target", kind.target, TARGETS)
    if kind.n is not None:
        whole_number("n", kind.n)
    for name in METHODS:
        method, ours = getattr(kind, name), getattr(definition.Network, name)
        wanted = list(inspect.signature(ours).parameters)
        form = f"def {name}({', '.join(wanted)})"
        if not inspect.isfunction(method) or (method is ours and name != "loss"):
            close = difflib.get_close_matches(name, set(vars(kind)) - set(METHODS), n=1)
            raise HandgradError(f"{kind.__name__} needs `{form}`" + (f" (it has {close[0]})" if close else ""))
        try:
            inspect.signature(method).bind(*wanted[isinstance(inspect.getattr_static(kind, name), staticmethod) :])
        except TypeError:
            raise _PlacedError(f"{name} must be `{form}`", method.__code__.co_firstlineno) from None


class Tracer:
    def __init__(self, kind: Definition, file: str, n: int) -> None:
        self._net, self._files, self._n = kind(), {file}, n
        self._line: int | None = None  # where the last method returned

    def run(self) -> Traced:
        self._shapes = self._checked_shapes(self._called("shapes", Trace(self._files), self._n))
        formula, p, x = self._inputs(plain=True)
        out = self._result(formula, "predict", self._called("predict", formula, Formula(formula), p, x))
        self._check_outputs(out)
        plain, p, x = self._inputs(plain=True)
        y = self._targets(plain, out)
        loss = self._result(plain, "loss", self._called("loss", plain, Formula(plain), p, x, y))
        self._check_loss(plain, loss)
        trace, p, x = self._inputs(plain=False)
        ops = Derivation(trace)
        row_losses, saved = self._forward(trace, self._called("forward", trace, ops, p, x, self._targets(trace, out)))
        grads = self._called("backward", trace, ops, p, x, saved, leaf(trace, "dloss", "dloss", NUMBER))
        calls = needed(formula.calls, [out])
        return Traced(self._shapes, calls, out, plain.calls, loss, trace.calls, row_losses, self._grads(trace, grads))

    def _refuse(self, words: str, call: Call | None = None) -> NoReturn:
        raise _PlacedError(words, (call and call.line) or self._line)

    def _called(self, name: str, trace: Trace, *arguments: Any) -> Any:
        method, trace.method = getattr(self._net, name), name
        result = method(*arguments)
        self._line = method.__code__.co_firstlineno if method.__code__.co_filename in self._files else None
        for frame in trace.frames:
            take_names(frame)
            self._line = frame.f_lineno if frame.f_code is method.__code__ else self._line
        trace.frames.clear()
        return result

    def _checked_shapes(self, shapes: Any) -> Shapes:
        if not isinstance(shapes, Mapping) or not shapes:
            self._refuse('shapes must return a dict such as {"w": (n, 1), "b": (1,)}')
        checked: Shapes = {}
        for name, shape in shapes.items():
            if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 100):
                self._refuse(f"a parameter's name must be one short line of text, not {name!r:.50}")
            if name in _OURS:
                self._refuse(f"the name {name} is taken; call that parameter something else")
            if not isinstance(shape, tuple | list) or len(shape) not in (1, 2):
                self._refuse(f"the shape of {name} must be (rows, columns) or (length,), not {shape!r:.50}")
            try:
                checked[name] = tuple(whole_number(f"each size of {name}", size) for size in shape)
            except HandgradError as error:
                self._refuse(str(error))
        return checked

    def _inputs(self, plain: bool) -> tuple[Trace, _Parameters, Matrix]:
        trace, p = Trace(self._files), _Parameters()
        for name, shape in self._shapes.items():
            call = trace.call("parameter", (), (1, *shape)[-2:], name)
            p[name] = Matrix(trace, trace.call("row", (call,), call.shape) if plain and len(shape) == 1 else call)
        return trace, p, leaf(trace, "input", "x", (BATCH, self._n))

    def _targets(self, trace: Trace, out: Call) -> Matrix | None:
        if self._net.target == "labels":
            return leaf(trace, "labels", "y", (BATCH, 1))
        return leaf(trace, "input", "y", out.shape) if self._net.target == "values" else None

    def _result(self, trace: Trace, what: str, thing: Any) -> Call:
        if not isinstance(thing, Matrix):
            self._refuse(f"{what} gives {'nothing' if thing is None else type(thing).__name__}, and not a matrix")
        return trace.operand(thing)

    def _check_outputs(self, out: Call) -> None:
        columns = self._n if self._net.target == "input" else "outputs"
        if out.shape[:1] != (BATCH,) or columns not in ("outputs", out.shape[1]):
            self._refuse(f"predict must return [B, {columns}], not {shown(out.shape)}")
        if self._net.target == "labels" and not 2 <= out.shape[1] <= MOST_CLASSES:
            self._refuse(f"predict must give a score for each of 2 to {MOST_CLASSES:,} classes, not {shown(out.shape)}")

    def _check_loss(self, trace: Trace, loss: Call) -> None:
        if loss.shape != ():
            self._refuse(f"loss returns {shown(loss.shape)}; end it in f.mean_sum, f.mean_squares or f.cross_entropy")
        reached = {loss}
        for call in reversed(trace.calls):
            if call in reached:
                reached.update(call.args[call.op == "if_positive" :])  # no slope passes through a test
        used = {call.detail for call in reached if call.op == "parameter"}
        if unused := [name for name in self._shapes if name not in used]:
            self._line = self._net.predict.__code__.co_firstlineno
            self._refuse(f"the plain loss has no slope in {', '.join(unused)}")

    def _forward(self, trace: Trace, result: Any) -> tuple[Call, Any]:
        if not isinstance(result, tuple) or len(result) != 2:
            self._refuse("forward must return two things: each row's loss, and what backward needs")
        if (row_losses := self._result(trace, "forward", result[0])).shape != (BATCH, 1):
            self._refuse(f"forward must return each row's loss as [B, 1], not {shown(row_losses.shape)}; use row_sum")
        for key, thing in result[1].items() if isinstance(result[1], Mapping) else ():
            if isinstance(thing, Matrix) and isinstance(key, str):
                trace.operand(thing).name = trace.operand(thing).name or key
        return row_losses, result[1]

    def _grads(self, trace: Trace, grads: Any) -> dict[str, Call]:
        if not isinstance(grads, Mapping):
            self._refuse("backward must return a dict, with each parameter's gradient under that parameter's name")
        if faults := _key_faults(self._shapes, grads):
            self._refuse(f"backward gives {faults}")
        calls = {name: self._result(trace, f"for {name}, backward", grads[name]) for name in self._shapes}
        for name, grad in calls.items():
            if grad.shape != (wanted := (1, *self._shapes[name])[-2:]):
                hint = {wanted[::-1]: "; it is transposed", (BATCH, wanted[1]): "; sum it with column_sum"}
                words = f"the gradient of {name} is {shown(grad.shape)}, and must be {shown(wanted)}"
                self._refuse(words + hint.get(grad.shape, ""), grad)
            if grad.power not in (1, None):
                fault = "lacks the factor dloss" if grad.power == 0 else f"has dloss to the power {grad.power}"
                self._refuse(f"the gradient of {name} {fault}; it needs it once, in place of 1/B", grad)
        return calls


def _key_faults(wanted: Collection[str], given: Collection[Any]) -> str:
    missing, extra = [name for name in wanted if name not in given], [repr(key) for key in given if key not in wanted]
    faults = [f"no gradient of {', '.join(missing)}"] * bool(missing)
    return ", and ".join(faults + [f"a gradient of {', '.join(extra)}, which shapes does not name"] * bool(extra))
