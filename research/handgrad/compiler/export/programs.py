"""nn.py, nn.cpp and nn_tensor.cu for one network. The sizes that it has are only the programs' defaults."""

import functools
import re
from typing import Any

import jinja2

from handgrad import __version__
from handgrad.compiler.codegen.cpp.cpu_model import cpu_headers, generate_cpu_model
from handgrad.compiler.codegen.cpp.gpu_model import generate_gpu_model, gpu_headers
from handgrad.compiler.codegen.cpp.shapes import functions_used, generate_sizes, shape_members, size_copies
from handgrad.compiler.codegen.equations import Names, assignments
from handgrad.compiler.codegen.infix import number
from handgrad.compiler.cpu.general import General, general_step, generalised, value_names
from handgrad.compiler.cpu.listing import list_phases
from handgrad.compiler.export.single_file import joined, without_unused
from handgrad.model import Network, Value, needed, roles
from handgrad.model.variants import formula_of
from handgrad.system.words import printable

_PASSES = ("forward", "backward")


@functools.cache
def _templates() -> jinja2.Environment:
    """The templates make source code. Only a derivation is foreign to them, and the filters keep it as text."""
    loader = jinja2.PackageLoader("handgrad.compiler.export")
    options: Any = dict.fromkeys(("trim_blocks", "lstrip_blocks", "keep_trailing_newline"), True)
    templates = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **options)
    templates.filters |= {
        "in_comment": lambda line: re.sub(r"(\\|\?\?/)$", r"\1 //", line),  # or the next line would join this one
        "in_docstring": lambda line: line.replace("\\", "\\\\").replace('"""', r"\"\"\""),
    }
    return templates


def _includes(headers: list[str]) -> str:
    return "\n".join(f'#include "{header}"' for header in headers)


def programs(net: Network, batch: int) -> dict[str, str]:
    """Returns each file's text, by its name."""
    title = {"variant": f"Variant {net.name}", "mlp": "A perceptron"}.get(net.family, str(net))
    net, free_sizes = generalised(net)
    general, source = general_step(net), net.source
    assert source is not None
    conditions = general.batch.table.conditions()
    about = {
        "title": title,
        "net": net,
        "formula": formula_of(net),
        "derivation": printable(source.derivation).splitlines(),
        "defaults": {"batch": batch, **free_sizes},
        "free_sizes": list(free_sizes),
        "rules": {str(number(rule, expand=True)): number(rule, cpp=True, expand=True) for rule in conditions},
        "functions": functions_used(general),
        "version": __version__,
    }

    def render(template: str, **more: Any) -> str:
        return _templates().get_template(f"{template}.jinja").render(about | more)

    listings, kinks = list_phases(general, _PASSES), _kinks(net, general)
    shapes, model = generate_sizes(general, shape_members(net)), generate_cpu_model(general, listings)
    on_cpu = [
        _includes(cpu_headers(listings)),
        render("network.hpp", shapes=shapes, model=model, kinks=kinks),
        render("reference.hpp", lines=_reference(general, list(kinks.values()))),
    ]
    narrow = general_step(net, is_fp16=True)
    narrow_listings = list_phases(narrow, _PASSES)
    on_gpu = [
        _includes(["export/trials.hpp"]),
        render("gpu_opening.cuh"),
        _includes(gpu_headers(narrow_listings)),
        render("gpu_network.cuh", model=generate_gpu_model(narrow, narrow_listings)),
        _includes(["export/on_gpu.cuh"]),
        "} // namespace gpu",
    ]
    files = {
        "nn.py": render("nn.py", **_python(net, general)),
        "nn.cpp": render("opening.hpp", cuda=False) + joined([*on_cpu, _includes(["export/main.cpp"])]),
        "nn_tensor.cu": render("opening.hpp", cuda=True) + joined([*on_cpu, *on_gpu, _includes(["export/main.cu"])]),
    }
    return {name: without_unused(text, name.endswith(".py")) for name, text in files.items()}


def _kinks(net: Network, general: General) -> dict[int, Value]:
    """Returns the input of each ReLU or the like, by the place among the parameters of the bias that moves it."""
    program, found = general.program, {}
    tests = roles.kink_inputs(needed(program.values, [program.outputs["loss"]]))
    for bias in roles.kinks(net.traced.predict)[0]:
        if moved := [test for test in tests if program.inputs[bias] in map(_first_columns, roles.terms(test))]:
            found[general.parameters.index(bias)] = moved[0]
    return found


def _first_columns(term: Value) -> Value:
    """A bias that leads a join moves the first columns, which are those that the programs then look at."""
    return term.args[0] if (term.op, term.detail) == ("join", 1) else term


def _reference(general: General, kinks: list[Value]) -> list[str]:
    program, names = general.program, Names(general)
    _, lines = assignments(program, names, [program.outputs["loss"], *kinks], language="cpp")
    body = [f"const Matrix& {name} = parameters[{index}];" for index, name in enumerate(general.parameters)]
    body += [f"const Matrix {name} = {text};" for name, text in lines]
    body += [f"relu_inputs = {{{', '.join(names[kink] for kink in kinks)}}};"] * bool(kinks)
    return [*size_copies(general, body), *body]


def _torch_loss(net: Network, general: General) -> list[str]:
    """Writes the plain formula as the body of a function in which x, y and each parameter are variables."""
    plain = net.traced.loss
    assert plain is not None
    names = Names(General(plain, general.sizes, value_names(plain)))
    _, lines = assignments(plain, names, [plain.outputs["loss"]], language="torch")
    return [*(f"{name} = {text}" for name, text in lines), "return loss"]


def _python(net: Network, general: General) -> dict[str, Any]:
    program, names = general.program, Names(general)
    saved = list(program.saved)

    def shape(sizes: tuple[Any, ...]) -> str:
        return ", ".join(str(number(size)) for size in sizes)

    def with_sizes(lines: list[str]) -> list[str]:
        used = [size.name for size in general.sizes_in(lines)]
        return [f"{', '.join(used)} = {', '.join(f'sizes.{name}' for name in used)}", *lines] if used else lines

    def body(results: list[Any], given: list[Any], last: str) -> list[str]:
        taken, lines = assignments(program, names, results, given)
        opening = [f'{names[value]} = saved["{names[value]}"]' for value in taken if value in given]
        for name in (value.detail for value in taken if value.op == "input" and value.detail in net.shapes):
            reshape = f".reshape({shape(net.matrix_shapes[name])})" * (net.shapes[name] != net.matrix_shapes[name])
            opening.append(f'{name} = p["{name}"]{reshape}')
        if net.target == "labels" and program.inputs["y"] in taken and not given:
            opening.append("y = y.reshape(batch, 1)")
        return with_sizes([*opening, *(f"{name} = {text}" for name, text in lines), last])

    to_save = ", ".join(f'"{names[value]}": {names[value]}' for value in saved)
    gradients = ", ".join(f'"{name}": {names[program.outputs[name]]}' for name in net.shapes)
    parameters = ", ".join(net.shapes) + " = " + ", ".join(f'p["{name}"]' for name in net.shapes)
    shapes = [
        f'"{name}": (({shape(sizes)}{"," * (len(sizes) == 1)}), {number(net.fan_in(name))}),'
        for name, sizes in net.shapes.items()
    ]
    return {
        "derived": {size.name: number(size, define=True) for size in general.derived_sizes},
        "shapes": shapes,
        "x_columns": number(net.n),
        "outputs": number(net.outputs),
        "forward": body([program.outputs["loss"], *saved], [], f"return loss.item(), {{{to_save}}}"),
        "backward": body(list(general.gradients.values()), saved, f"return {{{gradients}}}"),
        "torch_loss": with_sizes([parameters, *_torch_loss(net, general)]),
    }
