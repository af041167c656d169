"""Every small mistake that one operation of a backward pass could hold."""

from dataclasses import replace

from handgrad.model import FUNCTIONS, Network, Value

NEIGHBOURS = {"exp": "tanh", "sin": "cos", "cos": "sin", "sqrt": "rsqrt", "rsqrt": "sqrt", "abs": "relu"}


def changes(value):
    """Yields a description, and the new values, of which the last stands in for `value`."""
    op, args = value.op, value.args
    negated = Value("negate", (same := replace(value),), value.shape)
    yield "sign", [same, negated]
    for place, arg in enumerate(args):
        if arg.op == "number":
            other = replace(arg, detail=arg.detail * 1.001 or 1e-3)
            yield f"constant {place}", [other, replace(value, args=(*args[:place], other, *args[place + 1 :]))]
    if op in ("-", "/") or (op == "join" and args[0].shape == args[1].shape):
        yield "swapped operands", [replace(value, args=(args[1], args[0], *args[2:]))]
    if op in ("+", "-", "*"):
        for place in (place for place in (0, 1) if args[place].op != "dloss"):  # the tracer refuses that one
            nothing = Value("number", (), (1, 1), float(op == "*"))
            zeros = Value("*", (args[place], zero := replace(nothing, detail=0.0)), args[place].shape)
            neutral = Value("+", (zeros, nothing), zeros.shape)
            kept = (neutral, args[1]) if place == 0 else (args[0], neutral)
            yield f"dropped term {place}", [nothing, zero, zeros, neutral, replace(value, args=kept)]
    if op == "if_positive":
        yield "swapped branches", [replace(value, args=(args[0], args[2], args[1]))]
    if op in FUNCTIONS:
        yield "another function", [replace(value, op=NEIGHBOURS.get(op, "sin"))]
    if op.startswith("dropout"):
        yield "another mask", [replace(value, detail=(value.detail[0] + 1, value.detail[1]))]
    if op in ("shift", "roll"):
        yield "the other way", [replace(value, detail=-value.detail or 1)]


def mutants(net):
    """Yields a description of each mutant, and its network. Values that only backward needs count as its own."""
    program = net.traced.derivation.pruned()
    of_loss = set(replace(program, outputs={"loss": program.outputs["loss"]}).pruned().values)
    for place, target in enumerate(value for value in program.values if value.args and value not in of_loss):
        for words, added in changes(target):
            new, values = {}, []
            for value in program.values:
                if value is target:
                    values += added
                    new[value] = added[-1]
                else:
                    args = tuple(new[arg] for arg in value.args)
                    values.append(new.setdefault(value, value if args == value.args else replace(value, args=args)))
            outputs = {name: new[value] for name, value in program.outputs.items()}
            derivation = replace(program, values=tuple(values), outputs=outputs, saved=())
            traced = replace(net.traced, derivation=derivation)
            yield (
                f"value {place}, {target.op} on line {target.line}: {words}",
                Network.of(net.name, net.sizes, traced, net.source),
            )
