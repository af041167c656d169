"""Cuts a layer's derivation into the programs that run. The number of rows stays a symbol in all of them.

A layer has a forward program, which gives "out" and the saved values, and a backward program, which takes those and
"dout". A layer that is a loss has one program for both passes, so that nothing has to be saved between them. It takes
a block of rows, with each row's weight as "dout". Each block after the first adds its terms to the totals so far.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from handgrad.compiler.gpu.chains import is_one_chain
from handgrad.compiler.gpu.plan import Target
from handgrad.compiler.gpu.store import rounded_saved
from handgrad.compiler.lowering import lowered
from handgrad.model import (
    ELEMENTWISE,
    FUNCTIONS,
    MATMULS,
    VIEWS,
    Layer,
    Precision,
    Program,
    Shape,
    Value,
    base,
    needed,
    walk,
)
from handgrad.model.ir import Graph
from handgrad_kernels.chain_tiles import LEAST_ROWS, WIDEST

# No parameter's name can have a tab.
SCALE = "\tscale"  # in fp16, dout is multiplied by this input, and the gradients are divided by it
SAVED = "\tsaved"  # the name of each saved value starts with this


def by_row(value: Value) -> bool:
    return not isinstance(value.shape[0], int)


def layer_programs(
    layer: Layer, precision: Precision, dtypes: Mapping[str, str], target: Target[Any] | None = None
) -> tuple[Program, Program | None]:
    """`dtypes` has the types of x and the parameters, which their gradients have too. "out" has that of x.

    Nothing is saved if the GPU's `target` can compute it all again in backward, without leaving the chip. Nor is
    a value that a weight gradient's prologue can compute.
    """
    passes = layer.traced.passes
    assert passes is not None
    out, grads = {"out": passes.outputs["out"]}, {name: passes.outputs[name] for name in layer.differentiable}
    if layer.is_loss:
        types = {**dtypes, "y": precision.sums, "dout": precision.sums}
        # fp16 could not hold this dx, since a caller's loss scale multiplies it only later.
        return _cut(layer, precision, out | grads, {}, types, {"x": dtypes["x"].replace("fp16", "fp32")}), None
    # What follows from the weights alone is computed again, so that all that is saved can be split by rows.
    saved = {f"{SAVED} {place}": value for place, value in enumerate(filter(by_row, passes.saved))}
    types = {**dtypes, "out": dtypes["x"], "dout": dtypes["x"]}
    if target and target.takes_chains:
        recomputing = _cut(layer, precision, grads, {}, types, types)
        if is_one_chain(recomputing.with_sizes({"batch": LEAST_ROWS}), precision.operand, target):
            return _cut(layer, precision, out, {}, types, types), recomputing
    if target and target.takes_side_sums:
        saved = {name: value for name, value in saved.items() if not _is_made_in_prologue(value, passes)}
    types |= {name: _saved_type(value, passes, precision) for name, value in saved.items()}
    forward = _cut(layer, precision, out | saved, {}, types, types)
    return forward, _cut(layer, precision, grads, saved, types, types)


def with_outputs(program: Program, names: Collection[str], keep: Collection[str] = ()) -> Program:
    """Returns it without the work and the inputs that these outputs do not need. The inputs to `keep` stay."""
    outputs = {name: value for name, value in program.outputs.items() if name in names}
    used = set(needed(program.values, outputs.values()))
    inputs = {name: value for name, value in program.inputs.items() if value in used or name in keep}
    return replace(program, inputs=inputs, outputs=outputs).pruned()


def with_totals(program: Program) -> Program:
    """Returns it with each sum over the rows added to an input, whose memory that output takes over."""
    values, inputs, outputs, aliases = list(program.values), dict(program.inputs), dict(program.outputs), {}
    for name, output in program.outputs.items():
        if not by_row(output):
            total = aliases[name] = f"\ttotal of {name}"
            inputs[total] = Value("input", (), output.shape, total)
            outputs[name] = Value("+", (inputs[total], output), output.shape)
            values += [inputs[total], outputs[name]]
    dtypes = {**program.dtypes, **{total: program.output_dtypes[name] for name, total in aliases.items()}}
    return replace(program, values=tuple(values), inputs=inputs, outputs=outputs, dtypes=dtypes, aliases=aliases)


def scaling_program(shape: Shape, dtype: str) -> Program:
    """Returns the program of "scaled" = "grad" × "dout", which is all that a loss leaves for its backward pass."""
    graph = Graph()
    inputs = {"grad": graph.add("input", (), "grad", shape), "dout": graph.add("input", (), "dout", (1, 1))}
    outputs = {"scaled": graph.add("*", tuple(inputs.values()))}
    return Program(tuple(graph.values), inputs, outputs, {"grad": "fp32", "dout": "fp32"}, {"scaled": dtype})


def _is_made_in_prologue(saved: Value, passes: Program) -> bool:
    """Whether it is only the h of narrow weight gradients hᵀ dz, whose kernels can compute it from what is saved."""

    def users(value: Value) -> list[Value]:
        return [user for user in passes.backward if value in user.args]

    def is_narrow_gradient(user: Value) -> bool:
        return all(each.op == "matmul" and each.args[0] is user and each.shape[1] <= WIDEST for each in users(user))

    others = set(passes.saved) - {saved}
    formula = walk([saved], lambda value: value in others or value.op not in ELEMENTWISE)
    # A function such as exp magnifies the rounding of what is saved, so it must be one that backward takes anyway.
    allowed = (ELEMENTWISE - FUNCTIONS.keys()) | {value.op for value in passes.backward if value.op in FUNCTIONS}
    follows = all(value in others or value.op in allowed for value in formula)
    return follows and all(user.op == "transpose" and is_narrow_gradient(user) for user in users(saved))


def _saved_type(saved: Value, passes: Program, precision: Precision) -> str:
    """A matmul would round it anyway."""
    users = (value for value in passes.backward if saved in map(base, value.args))
    is_rounded = saved in rounded_saved(passes) or all(user.op in MATMULS | VIEWS for user in users)
    return precision.operand if is_rounded else precision.sums


def _cut(
    layer: Layer,
    precision: Precision,
    results: Mapping[str, Value],
    given: Mapping[str, Value],
    input_types: Mapping[str, str],
    output_types: Mapping[str, str],
) -> Program:
    """Returns the program that computes `results` from the layer's inputs and the `given` values."""
    passes, graph = layer.traced.passes, Graph()
    assert passes is not None
    names = {value: name for name, value in (*passes.inputs.items(), *given.items())}
    shapes = {name: value.shape for value, name in names.items()} | layer.matrix_shapes
    shapes |= {SCALE: (1, 1)} if precision.name == "fp16" else {}
    inputs = {name: graph.add("input", (), name, shape) for name, shape in shapes.items()}
    new: dict[Value, Value] = {}
    for value in needed(passes.values, [*results.values(), passes.inputs["dout"]], names):
        if value not in names:
            made = graph.add(value.op, tuple(new[arg] for arg in value.args), value.detail, value.shape)
        elif names[value] == "dout" and SCALE in inputs:
            made = graph.add("*", (inputs["dout"], inputs[SCALE]))
        else:
            made = inputs[names[value]]
        new[value], made.name, made.line = made, made.name or value.name, made.line or value.line

    outputs = {}
    for name, result in results.items():
        output = new[result]
        if name in layer.differentiable and SCALE in inputs:
            output = graph.add("*", (output, graph.add("/", (graph.add("number", (), 1), inputs[SCALE]))))
        if layer.is_loss and name == "out":  # a row that is ignored may hold NaN, as padding does
            output = graph.add("if_positive", (inputs["dout"], output, graph.add("number", (), 0)))
            output = graph.add("column_sum", (graph.add("*", (output, inputs["dout"])),))
        outputs[name] = output
    if "out" not in results:  # the planner starts with the first output, and is to keep the derivation's order
        outputs = dict(sorted(outputs.items(), key=lambda item: passes.values.index(results[item[0]])))
    saved = tuple(new[value] for value in passes.saved if value in new and value not in names)
    dtypes = {name: input_types.get(name, precision.sums) for name in inputs}
    output_dtypes = {name: output_types.get(name, precision.sums) for name in outputs}
    return lowered(Program(tuple(graph.values), inputs, outputs, dtypes, output_dtypes, saved=saved))
