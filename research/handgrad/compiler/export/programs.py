"""nn.py, nn.cpp and nn_tensor.cu for one network. The sizes that it has are only the programs' defaults."""

import functools
import inspect
import re
from typing import Any

import jinja2

from handgrad import __version__
from handgrad.compiler.codegen.cpp.cpu_model import cpu_headers, generate_cpu_model
from handgrad.compiler.codegen.cpp.gpu_model import generate_gpu_model, gpu_headers
from handgrad.compiler.codegen.cpp.shapes import generate_shapes, size_copies
from handgrad.compiler.codegen.equations import Names
from handgrad.compiler.codegen.infix import number
from handgrad.compiler.cpu.general import General, record_for_all_sizes
from handgrad.compiler.cpu.listing import calls_needed, list_phases
from handgrad.compiler.export.single_file import joined, without_unused
from handgrad.compiler.export.statements import assignments
from handgrad.compiler.export.torch_loss import torch_loss
from handgrad.model.networks.base import Network
from handgrad.model.networks.own import roles
from handgrad.model.networks.variant import Variant
from handgrad.model.precision import PRECISIONS
from handgrad.model.recorder import Value
from handgrad.system.words import printable

_PASSES = ("forward", "backward")


@functools.cache
def _templates() -> jinja2.Environment:
    """They make source code. All that fills them is our own but for a derivation, which the filters keep as text."""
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
    """Each file's text."""
    general = record_for_all_sizes(net, PRECISIONS["fp32"])
    about = {
        "title": f"Variant {net.name}" if isinstance(net, Variant) else str(net) if net.digest else "A perceptron",
        "net": net,
        "derivation": printable(
            getattr(net.name, "derivation", inspect.cleandoc(type(net).__doc__ or ""))
        ).splitlines(),
        "defaults": {"batch": batch, **net.free_sizes},
        "version": __version__,
    }

    def render(template: str, **more: Any) -> str:
        return _templates().get_template(f"{template}.jinja").render(about | more)

    listings, kinks = list_phases(general, _PASSES), _kinks(general)
    on_cpu = [
        _includes(cpu_headers(listings)),
        render(
            "network.hpp", shapes=generate_shapes(general), model=generate_cpu_model(general, listings), kinks=kinks
        ),
        render("reference.hpp", lines=_reference(general, list(kinks.values()))),
    ]
    narrow = record_for_all_sizes(net, PRECISIONS["fp16"])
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
        "nn.py": render("nn.py", **_python(general)),
        "nn.cpp": render("opening.hpp", cuda=False) + joined([*on_cpu, _includes(["export/main.cpp"])]),
        "nn_tensor.cu": render("opening.hpp", cuda=True) + joined([*on_cpu, *on_gpu, _includes(["export/main.cu"])]),
    }
    return {name: without_unused(text, name.endswith(".py")) for name, text in files.items()}


def _kinks(general: General) -> dict[int, Value]:
    """The input of each ReLU or the like, by the place among the parameters of the bias that moves it."""
    recording, found = general.recording, {}
    tests = roles.kink_inputs(calls_needed(recording, [recording.loss], ()))
    for bias in general.net.relu_biases:
        if moved := [test for test in tests if recording.inputs[bias] in map(_first_columns, roles.terms(test))]:
            found[list(recording.grads).index(bias)] = moved[0]
    return found


def _first_columns(term: Value) -> Value:
    """A bias that leads a join moves the first columns, which are those that the programs then look at."""
    return term.args[0] if (term.op, term.detail) == ("join", 1) else term


def _reference(general: General, kinks: list[Value]) -> list[str]:
    recording, names = general.recording, Names(general)
    _, lines = assignments(recording, names, [recording.loss, *kinks], cpp=True)
    body = [f"const Matrix& {name} = parameters[{index}];" for index, name in enumerate(recording.grads)]
    body += [f"const Matrix {name} = {text};" for name, text in lines]
    body += [f"relu_inputs = {{{', '.join(names[kink] for kink in kinks)}}};"] * bool(kinks)
    return [*size_copies(general, body), *body]


def _python(general: General) -> dict[str, Any]:
    net, recording, names = general.net, general.recording, Names(general)
    saved = [value for value in recording.saved if value.op != "input" or value.detail == "y"]

    def shape(sizes: tuple[Any, ...]) -> str:
        return ", ".join(str(number(size)) for size in sizes)

    def with_sizes(lines: list[str]) -> list[str]:
        used = [size.name for size in general.sizes_in(lines)]
        return [f"{', '.join(used)} = {', '.join(f'sizes.{name}' for name in used)}", *lines] if used else lines

    def body(results: list[Any], given: list[Any], ending: str) -> list[str]:
        taken, lines = assignments(recording, names, results, given)
        opening = [f'{names[value]} = saved["{names[value]}"]' for value in taken if value in given]
        for name in (value.detail for value in taken if value.op == "input" and value.detail in net.shapes):
            is_matrix = net.shapes[name] == net.matrix_shapes[name]
            opening.append(
                f'{name} = p["{name}"]' + ("" if is_matrix else f".reshape({shape(net.matrix_shapes[name])})")
            )
        if net.target == "labels" and recording.inputs["y"] in taken and not given:
            opening.append("y = y.reshape(batch, 1)")
        return with_sizes([*opening, *(f"{name} = {text}" for name, text in lines), ending])

    to_save = ", ".join(f'"{names[value]}": {names[value]}' for value in saved)
    gradients = ", ".join(f'"{name}": {names[grad]}' for name, grad in recording.grads.items())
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
        "forward": body([recording.loss, *saved], [], f"return loss.item(), {{{to_save}}}"),
        "backward": body(list(recording.grads.values()), saved, f"return {{{gradients}}}"),
        "torch_loss": with_sizes([parameters, *torch_loss(general)]),
    }
