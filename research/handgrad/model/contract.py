"""Calls a network's methods on placeholders, and checks what they return. A mistake is told with its file and line."""

import contextlib
import inspect
import random
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from handgrad.errors import HandgradError
from handgrad.model.ir import Program, Value, needed, shown
from handgrad.model.ops import Matrices, Matrix, Ops
from handgrad.model.primitives import VIEWS, Shape, matrix_shape
from handgrad.model.sizes import SAMPLES, Symbol, SymbolTable, checked_size
from handgrad.model.tracer import Trace, take_names

Shapes = dict[str, tuple[int, ...]]
MOST_CLASSES = 2**24  # labels reach the kernels as fp32
_OURS = ("x", "y", "loss", "arena", "results", "__metadata__")  # these share a dict or a file with the parameters


class LineError(HandgradError):
    """A mistake that shows only after its line has run."""

    def __init__(self, words: str, line: int | None) -> None:
        super().__init__(words)
        self.line = line


@contextlib.contextmanager
def users_code(file: str, line: int | None = None, suffix: str = "") -> Iterator[None]:
    """What goes wrong is told by the innermost line of `file` that was running, or else by `line`."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # only results may go to standard output
            yield
    except (Exception, SystemExit) as error:
        running = [at for frame, at in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
        line, words = running[-1] if running else line, str(error).strip().partition("\n")[0][:300]
        if isinstance(error, SyntaxError) and not running:
            line, words = error.lineno, error.msg
        elif isinstance(error, LineError):
            line = error.line or line
        if not isinstance(error, HandgradError):
            words = ": ".join(filter(None, (type(error).__name__, words)))
        raise HandgradError(f"{file}{f', line {line}' if line else ''}: {words}{suffix}") from None


class _Parameters(dict[str, Matrix]):
    def __missing__(self, name: Any) -> NoReturn:
        raise HandgradError(f"there is no parameter {name!r}; shapes gives {', '.join(self)}")


@dataclass(frozen=True)
class Traced:
    """A network's methods as they are written. The batch is a symbol in all three programs."""

    shapes: Shapes
    predict: Program  # gives "out"
    loss: Program | None = None  # gives "loss". A run's folder keeps neither this nor the derivation
    derivation: Program | None = None  # gives each row's "loss", each parameter's gradient, and maybe that of "x"
    # Only a layer has these two.
    passes: Program | None = None  # takes "dout" too, and gives "out", the gradient of "x", and the parameters'
    frozen: tuple[str, ...] = ()


def batch_symbol(table: SymbolTable | None = None) -> Symbol:
    return (table or SymbolTable()).free("batch", random.Random(1).sample(range(10_000, 20_000), SAMPLES))


def trace_program(function: Callable[..., Matrices], shapes: Mapping[str, Shape], **types: Any) -> Program:
    """Traces `function(ops, **inputs)`, which returns its outputs by name. `types` are Program's dtypes and aliases."""
    trace = Trace(batch_symbol())
    inputs = {name: trace.call("input", (), name, shape) for name, shape in shapes.items()}
    results = function(Ops(trace), **{name: Matrix(trace, value) for name, value in inputs.items()})
    outputs = {name: trace.matrix(name, result) for name, result in results.items()}
    program = Program(tuple(trace.graph.values), inputs, outputs, **types)
    for output, name in program.aliases.items():
        if outputs[output].shape != inputs[name].shape or list(program.aliases.values()).count(name) > 1:
            raise HandgradError(f"the output {output} cannot take over the memory of the input {name}")
    return program


class MethodTracer:
    """Traces one instance of a network's class, whose `sizes` may be symbols of the same table as `batch`."""

    _taken: tuple[str, ...] = _OURS
    _least_parameters = 1
    _frozen: tuple[str, ...] = ()

    def __init__(self, instance: Any, files: Collection[str], sizes: Mapping[str, Any], batch: Symbol) -> None:
        self._net, self._files, self._sizes, self._batch = instance, files, sizes, batch
        self._line: int | None = None  # where the last method returned

    def shapes(self) -> Shapes:
        others = {name: size for name, size in self._sizes.items() if name != "n"}
        shapes = self._called("shapes", Trace(self._batch, self._files), self._sizes["n"], **others)
        if not isinstance(shapes, Mapping) or len(shapes) < self._least_parameters:
            self._refuse('shapes must return a dict such as {"w": (n, 1), "b": (1,)}')
        checked: Shapes = {}
        for name, shape in shapes.items():
            if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 100):
                self._refuse(f"a parameter's name must be one short line of text, not {name!r:.50}")
            if name in self._taken:
                self._refuse(f"the name {name} is taken; call that parameter something else")
            if not isinstance(shape, tuple | list) or len(shape) not in (1, 2):
                self._refuse(f"the shape of {name} must be (rows, columns) or (length,), not {shape!r:.50}")
            try:
                checked[name] = tuple(checked_size(f"each size of {name}", size) for size in shape)
            except HandgradError as error:
                self._refuse(str(error))
        return checked

    def run(self, is_derived: bool) -> Traced:
        self._shapes, self._reshaped = self.shapes(), dict[str, Shape]()
        trace, p, x = self._inputs(plain=True)
        out = self._result(trace, "predict", self._called("predict", trace, Ops(trace), p, x))
        self._check_outputs(trace, out)
        predict = self._program(trace, {"out": out}).pruned()

        trace, p, x = self._inputs(plain=True)
        y = self._targets(trace, out)
        loss = self._result(trace, "loss", self._called("loss", trace, Ops(trace), p, x, y))
        self._check_loss(trace, loss)
        plain = self._program(trace, {"loss": loss}).pruned()
        return Traced(self._shapes, predict, plain, self._derivation(out) if is_derived else None)

    def _derivation(self, out: Value) -> Program:
        trace, p, x = self._inputs(plain=False)
        y = self._targets(trace, out)
        row_losses, saved = self._forward(trace, self._called("forward", trace, Ops(trace), p, x, y))
        held = _held(trace)
        dloss = Matrix(trace, trace.call("dloss", (), "dloss"))
        grads = self._grads(trace, self._called("backward", trace, Ops(trace), p, x, saved, dloss))
        return self._program(trace, {"loss": row_losses, **grads}, saved=_taken_from(held, trace, grads))

    def _program(self, trace: Trace, outputs: dict[str, Value], saved: tuple[Value, ...] = ()) -> Program:
        inputs = {value.detail: value for value in trace.graph.values if value.op == "input"}
        ordered = {name: inputs[name] for name in ("x", "y", *self._shapes) if name in inputs}
        self._note_reshapes(needed(trace.graph.values, outputs.values()))
        return Program(tuple(trace.graph.values), ordered, outputs, {"y": "fp32"}, saved=saved)

    def _note_reshapes(self, values: list[Value]) -> None:
        """A kernel sees each parameter in one shape."""
        for value in values:
            for name in (arg.detail for arg in value.args if arg.op == "input" and arg.detail in self._shapes):
                shape = value.shape if value.op == "reshape" else matrix_shape(self._shapes[name])
                if (first := self._reshaped.setdefault(name, shape)) != shape:
                    self._refuse(f"{name} is used as {shown(first)} and as {shown(shape)}; reshape it alike", value)

    def _refuse(self, words: str, value: Value | None = None) -> NoReturn:
        raise LineError(words, (value and value.line) or self._line)

    def _called(self, name: str, trace: Trace, *arguments: Any, **keywords: Any) -> Any:
        method, trace.graph.scope, table = getattr(self._net, name), name, self._batch.table
        table.observe, table.is_network_running = trace.look, trace.is_network_running
        try:
            result = method(*arguments, **keywords)
        finally:
            table.observe = table.is_network_running = bool
        code = inspect.unwrap(method).__code__
        self._line = code.co_firstlineno if code.co_filename in self._files else None
        for frame in trace.frames:
            take_names(frame)
            self._line = frame.f_lineno if frame.f_code is code else self._line
        trace.frames.clear()
        return result

    def _inputs(self, plain: bool) -> tuple[Trace, _Parameters, Matrix]:
        """The plain formula is given a vector as the frameworks hold it, and makes a row of it."""
        trace, p = Trace(self._batch, self._files), _Parameters()
        for name, shape in self._shapes.items():
            value = trace.call("input", (), name, matrix_shape(shape))
            p[name] = Matrix(trace, trace.call("row", (value,)) if plain and len(shape) == 1 else value)
        return trace, p, Matrix(trace, trace.call("input", (), "x", (self._batch, self._sizes["n"])))

    def _targets(self, trace: Trace, out: Value) -> Matrix | None:
        if self._net.target == "input":
            return None
        y = trace.call("input", (), "y", out.shape if self._net.target == "values" else (self._batch, 1))
        trace.labels = y if self._net.target == "labels" else None
        return Matrix(trace, y)

    def _result(self, trace: Trace, what: str, thing: Any) -> Value:
        if not isinstance(thing, Matrix):
            self._refuse(f"{what} gives {'nothing' if thing is None else type(thing).__name__}, and not a matrix")
        return trace.operand(thing)

    def _check_outputs(self, trace: Trace, out: Value) -> None:
        columns = self._sizes["n"] if self._net.target == "input" else "outputs"
        if out.shape[:1] != (self._batch,) or columns not in ("outputs", out.shape[1]):
            self._refuse(f"predict must return [B, {columns}], not {trace.described(out)}")
        if self._net.target == "labels" and not 2 <= out.shape[1] <= MOST_CLASSES:
            self._refuse(f"predict must give a score for each of 2 to {MOST_CLASSES:,} classes, not {shown(out.shape)}")

    def _check_loss(self, trace: Trace, loss: Value) -> None:
        if loss.shape != ():
            remedy = "end it in f.mean_sum, f.mean_squares or f.cross_entropy"
            self._refuse(f"loss returns {trace.described(loss)}; {remedy}")
        reached = {loss}
        for value in reversed(trace.graph.values):
            if value in reached:
                reached.update(value.args[value.op == "if_positive" :])  # no slope passes through a test
        used = {value.detail for value in reached if value.op == "input"}
        if unused := [name for name in self._shapes if name not in used]:
            self._line = self._net.predict.__code__.co_firstlineno
            self._refuse(f"the plain loss has no slope in {', '.join(unused)}")

    def _forward(self, trace: Trace, result: Any) -> tuple[Value, Any]:
        if not isinstance(result, tuple) or len(result) != 2:
            self._refuse("forward must return two things: each row's loss, and what backward needs")
        if (losses := self._result(trace, "forward", result[0])).shape != (self._batch, 1):
            self._refuse(f"forward must return each row's loss as [B, 1], not {trace.described(losses)}; use row_sum")
        return losses, _named(trace, result[1])

    def _grads(self, trace: Trace, grads: Any) -> dict[str, Value]:
        if not isinstance(grads, Mapping):
            self._refuse("backward must return a dict, with each parameter's gradient under that parameter's name")
        shapes = {name: self._reshaped[name] for name in self._shapes if name not in self._frozen}
        shapes |= {"x": (self._batch, self._sizes["n"])} if "x" in grads else {}
        if faults := _key_faults(shapes, grads):
            self._refuse(f"backward gives {faults}")
        values = {name: self._result(trace, f"for {name}, backward", grads[name]) for name in shapes}
        for name, grad in values.items():
            if grad.shape != (wanted := shapes[name]) or not trace.is_matrix(grad):
                hint = {wanted[::-1]: "; it is transposed", (self._batch, wanted[1]): "; sum it with column_sum"}
                words = f"the gradient of {name} is {trace.described(grad)}, and must be {shown(wanted)}"
                self._refuse(words + hint.get(grad.shape, "") * trace.is_matrix(grad), grad)
            if (power := trace.facts[grad].power) not in (1, None):
                factor, role = trace.factor, ", in place of 1/B" * (trace.factor == "dloss")
                fault = f"lacks the factor {factor}" if power == 0 else f"has {factor} to the power {power}"
                self._refuse(f"the gradient of {name} {fault}; it needs it once{role}", grad)
        return values


class LayerTracer(MethodTracer):
    """Traces a layer as the network whose loss is Σ out ⊙ y / B, and then cuts its passes out of that derivation."""

    _taken = (*_OURS, "out", "dout")
    _least_parameters = 0
    _passes: Program | None = None

    def shapes(self) -> Shapes:
        shapes, frozen = super().shapes(), self._net.frozen
        if not isinstance(frozen, tuple | list | set) or not all(name in list(shapes) for name in frozen):
            self._refuse(f'frozen must list names that shapes gives, as in ("w",), and not be {frozen!r:.50}')
        self._frozen = tuple(name for name in shapes if name in frozen)
        return shapes

    def run(self, is_derived: bool) -> Traced:
        traced = replace(super().run(is_derived), passes=self._passes, frozen=self._frozen)
        for value in (*traced.predict.values, *(self._passes.values if self._passes else ())):
            if value.op.startswith("dropout"):
                self._refuse("a layer takes no seed, so it has no dropout; use your framework's around it", value)
            if value.op == "batch":
                self._refuse("a layer may not use the number of rows, which may be split or padded", value)
        return traced

    def _derivation(self, predicted: Value) -> Program:
        trace, p, x = self._inputs(plain=False)
        y, is_loss, trace.factor = trace.operand(self._targets(trace, predicted)), bool(trace.labels), "dout"
        result = self._called("forward", trace, Ops(trace), p, x, *[Matrix(trace, y)] * is_loss)
        out, saved = self._forward(trace, result) if is_loss else self._outputs(trace, result, predicted)
        held = _held(trace)
        losses = out if is_loss else trace.call("row_sum", (trace.call("*", (out, y)),))
        trace.graph.scope = "dout"  # so that no value of the layer's own is taken for one of these
        weights = trace.call("if_positive", (y, trace.operand(1), trace.operand(1))) if is_loss else y
        dout = trace.call("*", (trace.call("dloss", (), "dloss"), weights))
        result = self._called("backward", trace, Ops(trace), p, x, saved, Matrix(trace, dout))
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
            self._refuse("backward must return two things: the gradient of x, and a dict of the parameters' gradients")
        if given := [name for name in result[1] if name in ("x", *self._frozen)]:
            reason = "comes first, and not in the dict" if given[0] == "x" else "is not wanted, since it is frozen"
            self._refuse(f"the gradient of {given[0]} {reason}")
        grads = self._grads(trace, {**result[1], "x": result[0]})
        derivation = self._program(trace, {"loss": losses, **grads}, saved=_taken_from(held, trace, grads))
        self._passes = _with_dout_as_input(replace(derivation, outputs={"out": out, **grads}), dout, is_loss)
        return derivation

    def _outputs(self, trace: Trace, result: Any, predicted: Value) -> tuple[Value, Any]:
        if not isinstance(result, tuple) or len(result) != 2:
            self._refuse("forward must return two things: the outputs, and what backward needs")
        if (out := self._result(trace, "forward", result[0])).shape != predicted.shape:
            self._refuse(f"forward must return {shown(predicted.shape)}, as predict does, not {trace.described(out)}")
        return out, _named(trace, result[1])


def _with_dout_as_input(program: Program, dout: Value, takes_labels: bool) -> Program:
    new: dict[Value, Value] = {}
    for value in program.values:
        made = replace(value, args=tuple(new[arg] for arg in value.args))
        new[value] = replace(made, op="input", args=(), detail="dout") if value is dout else made
    inputs = {name: value for name, value in program.inputs.items() if name != "y" or takes_labels} | {"dout": dout}
    return replace(program, inputs=inputs).renewed(new).pruned()


def _named(trace: Trace, saved: Any) -> Any:
    for key, thing in saved.items() if isinstance(saved, Mapping) else ():
        if isinstance(thing, Matrix) and isinstance(key, str):
            trace.operand(thing).name = key
    return saved


def _held(trace: Trace) -> list[Value]:
    """Backward has parameters, x, numbers and views for nothing. It takes all else from forward."""
    held = [value for value in trace.graph.values if trace.is_matrix(value) and value.op not in (*VIEWS, "reshape")]
    return [value for value in held if value.op != "input" or value.detail == "y"]


def _taken_from(held: list[Value], trace: Trace, grads: Mapping[str, Value]) -> tuple[Value, ...]:
    return tuple(needed(held, needed(trace.graph.values, grads.values(), set(held)), held))


def _key_faults(wanted: Collection[str], given: Collection[Any]) -> str:
    missing, extra = [name for name in wanted if name not in given], [repr(key) for key in given if key not in wanted]
    faults = [f"no gradient of {', '.join(missing)}"] * bool(missing)
    return ", and ".join(faults + [f"a gradient of {', '.join(extra)}, which shapes does not name"] * bool(extra))
