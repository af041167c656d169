"""nn.py, nn.cpp and nn_tensor.cu for one network. The sizes that it has are only the programs' defaults."""

import functools
import json
import re
import textwrap
from typing import Any

import jinja2

from handgrad.bench.check.case_files import file_stems
from handgrad.compiler.codegen.infix import number
from handgrad.compiler.export.cpp import cpu_members, gpu_members, listed
from handgrad.compiler.export.python import python_bodies
from handgrad.compiler.export.statements import Statements, function_name, size_text
from handgrad.compiler.export.step import Step, step_of
from handgrad.model import FUNCTIONS, Network, Symbol, is_whole
from handgrad.report.derivation.hard_steps import hard_step
from handgrad.report.description import describe
from handgrad.report.language import Text
from handgrad.system.words import printable

EPOCHS = 5
_WIDTH = 120
# Over the sum of the fan-ins, these gave a stable learning rate for every variant, down to a batch of one row.
_LR_FACTORS = {"values": 4, "labels": 20, "input": 0.5}
CELL = re.compile(r"^# %% (\w+)\n", re.MULTILINE)
_TITLES = {"variant": Text("Variant {name}", "Вариант {name}"), "mlp": Text("A perceptron", "Перцептрон")}
_NOTATION = Text(
    "x is [batch, n], with one sample in each row. In the code, dw is the gradient of the loss by w.",
    "Матрица x имеет размер [batch, n], по примеру в строке. В коде dw — градиент функции ошибок по w.",
)
_MESSAGES = {
    "verdict": Text("error %.1e, bound %.0e%s", "погрешность %.1e, допуск %.0e%s"),
    "mismatch": Text("  MISMATCH", "  ОШИБКА"),
    "diverges": Text("The training diverges. Try a smaller --lr.", "Обучение расходится. Уменьшите --lr."),
    "no_memory": Text("These sizes do not fit in memory.", "Для таких размеров не хватает памяти."),
}


@functools.cache
def templates(language: str) -> jinja2.Environment:
    """The templates make source code. Only a user's docstring and file name are foreign, and filters keep them text."""

    class InLanguage(jinja2.PackageLoader):
        def get_source(self, environment: jinja2.Environment, template: str) -> Any:
            source, *rest = super().get_source(environment, template)
            source = re.sub(rf"(?m)^( *(?://|#)){language} ", r"\1 ", source)
            return re.sub(r"(?m)^ *(?://|#)(en|ru) .*\n", "", source), *rest

    options: Any = dict.fromkeys(("trim_blocks", "lstrip_blocks", "keep_trailing_newline"), True)
    found = jinja2.Environment(loader=InLanguage(__package__), undefined=jinja2.StrictUndefined, **options)
    found.filters |= {
        "in_comment": lambda line: re.sub(r"(\\|\?\?/)$", r"\1 //", line),  # or the next line would join this one
        "in_docstring": lambda line: line.replace("\\", "\\\\").replace('"""', r"\"\"\""),
        "number": number,
    }
    found.globals |= {name: text(language) for name, text in _MESSAGES.items()}
    found.globals |= {
        "language": language,
        "t": lambda english, russian: russian if language == "ru" else english,
        "rule": lambda title: f"// ---- {title} ".ljust(_WIDTH, "-"),
        "size": functools.partial(number, cpp=True),
        "literal": functools.partial(json.dumps, ensure_ascii=False),
    }
    return found


def title_of(net: Network, language: str) -> str:
    return _TITLES[net.family](language, {"name": net.name}) if net.family in _TITLES else str(net.name)


def exported_step(net: Network, batch: int) -> Step:
    return step_of(net, batch, file_stems(net).values())


def programs(net: Network, batch: int, language: str = "en") -> dict[str, str]:
    """Returns each file's text, by its name."""
    step = exported_step(net, batch)
    about = _about(net, step, language)
    cpp = functools.partial(templates(language).get_template("nn.cpp.jinja").render, about | _for_cpp(step))
    python = "".join(python_cells(net, step, language).values())
    return {"nn.py": python, "nn.cpp": cpp(cuda=False), "nn_tensor.cu": cpp(cuda=True)}


def python_cells(net: Network, step: Step, language: str) -> dict[str, str]:
    """Returns the parts of nn.py by their names. The notebook shows them as cells."""
    template = templates(language).get_template("nn.py.jinja")
    opening, *rest = CELL.split(template.render(_about(net, step, language) | _for_python(step)))
    return {"opening": opening} | dict(zip(rest[::2], rest[1::2], strict=True))


def _about(net: Network, step: Step, language: str) -> dict[str, Any]:
    assert net.source is not None
    title, inputs = title_of(net, language), step.derivation.program.inputs
    if net.family == "own":
        notes = printable(net.source.derivation).splitlines()
    else:
        title, notes = f"{title}: out = {describe(net, language).formula}", [hard_step(net, language)]
    return {
        "net": step.net,
        "title": _wrapped([title, _NOTATION(language)]),
        "notes": _wrapped(notes),
        "defaults": step.defaults,
        "fixed": {name: size for name, size in step.net.sizes.items() if isinstance(size, int | float)},
        "flags": " ".join(f"--{name} {size}" for name, size in step.defaults.items()),
        "epochs": EPOCHS,
        "lr_factor": _LR_FACTORS[net.target],
        "starts": _starts(net),
        "masks": step.masks,
        "data": {name: value.shape for name, value in inputs.items() if name not in step.net.shapes},
        "rules": {str(number(rule, expand=True)): number(rule, cpp=True, expand=True) for rule in step.rules},
    }


def _starts(net: Network) -> list[tuple[str, str]]:
    """Each parameter's mean under the network's own `init`, and its spread as a share of the usual one."""
    if not (net.source and net.source.has_init):
        return []
    starts = []
    for own, usual in zip(net.init().values(), net.random_parameters(0).values(), strict=True):
        is_centred = abs(own.mean()) < 4 * own.std() / own.size**0.5  # as far as a sample can show
        mean, share = 0 if is_centred else own.mean(), own.std() / (usual.std() or 1)
        starts.append(("0", "1") if (own == usual).all() else (f"{mean:.3g}", f"{share:.3g}"))
    return starts


def _wrapped(paragraphs: list[str]) -> list[str]:
    """No line ends within an index."""
    whole = (re.sub(r"\[[^][]{0,20}]", lambda index: index[0].replace(" ", "\0"), each) for each in paragraphs)
    return [line.replace("\0", " ") for paragraph in whole for line in textwrap.wrap(paragraph, _WIDTH - 3) or [""]]


def _derived_sizes(step: Step, code: list[str]) -> list[Symbol]:
    """Returns the named sizes that the code uses, and those that they are made of."""
    sizes: list[Symbol] = []
    for size in reversed(step.derivation.derived_sizes):
        if is_whole(size) and size in step.derivation.sizes_in([*code, *(str(number(s, define=True)) for s in sizes)]):
            sizes.insert(0, size)
    return sizes


def _for_cpp(step: Step) -> dict[str, Any]:
    code = Statements(step)
    on_cpu, on_gpu = cpu_members(code), gpu_members(code)
    statements = [each for each in code.forward + code.backward if not isinstance(each, str)]
    used = {each.function for each in statements}
    ops = {value.op for value in step.derivation.program.values}
    own = [name for name in FUNCTIONS if name in ops and not function_name(name).startswith("std::")]
    lines = [line for part in on_cpu.values() for line in part if not line.startswith("//")]
    sizes = _derived_sizes(step, [*lines, size_text(step.net.outputs) * (step.net.target == "labels")])
    options = {name: str(size) for name, size in step.defaults.items()} | {"epochs": EPOCHS, "lr": "auto", "case": ""}
    counts, pairs = [*step.defaults, "epochs"], [f'{{"--{name}", "{value}"}}' for name, value in options.items()]
    matmuls = [each for each in statements if each.function == "matmul"]
    widths = [code.matrices[matmul.out][1] for matmul in matmuls]
    return {
        "is_narrow": widths and all(isinstance(width, int) and width <= 8 for width in widths),
        "on_cpu": on_cpu,
        "on_gpu": on_gpu,
        "used": used,
        "has_tensor_cores": bool(used & {"matmul", "group_dot", "group_outer"}),
        "functions": {function_name(name): FUNCTIONS[name].c.format("z") for name in own},
        "derived": listed("int ", (f"{size.name} = {number(size, cpp=True, define=True)}" for size in sizes), ";"),
        "size_options": listed("const int ", (f'{name} = int(number("--{name}"))' for name in counts), ";"),
        "default_options": listed(
            "std::map<std::string, std::string> options{", [*pairs, '{"--threads", std::to_string(threads)}'], "};"
        ),
        "small": step.small_sizes(),
    }


def _for_python(step: Step) -> dict[str, Any]:
    bodies, net = python_bodies(step), step.net
    ops = set(re.findall(r"(?<![.\w])(\w+)\(", "\n".join(bodies["forward"] + bodies["backward"])))
    functions = [row for name, row in FUNCTIONS.items() if name in ops]
    classes = re.sub(r"\b[a-z]\w*", r"sizes.\g<0>", number(net.outputs).within())
    return {
        "python": bodies,
        "ops": ops,
        "numpy_functions": functions,
        "uses_math": any("math." in row.numpy for row in functions),
        "is_guarded": any(value.op == "if_positive" for value in step.plain.program.values),
        "keywords": ", ".join(f"{name}={size}" for name, size in step.defaults.items()),
        "derived_in_python": {size.name: number(size, define=True) for size in step.derivation.derived_sizes},
        "classes": classes,
        "renamed": step.files if any(name != file for name, file in step.files.items()) else {},
    }
