"""The declared dependencies against the source, and the help that a new user reads first."""

import ast
import shlex
import sys
from importlib import metadata

import pytest
import typer.main
from packaging.utils import canonicalize_name

import handgrad
from handgrad.cli.app import app
from project import DEPENDENCIES, PACKAGE_ROOTS, ROOT
from support import cli, python

COMMANDS = typer.main.get_command(app).commands
DECLARED = {canonicalize_name(requirement.name) for requirement in DEPENDENCIES}


def imported_modules():
    """Anywhere in the packages, even within a function."""
    for path in (path for root in PACKAGE_ROOTS for path in (ROOT / root).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def distributions_of(modules):
    """Without ours and the standard library. A module that nothing provides stands for itself."""
    providers, found = metadata.packages_distributions(), set()
    for top, *inner in (module.split(".") for module in modules):
        if top == "cuda":  # a namespace that several share
            found.add("-".join([top, *inner[:1]]))
        elif top not in sys.stdlib_module_names and not top.startswith("handgrad"):
            found.update(map(canonicalize_name, providers.get(top, [top])))
    return found


def test_what_is_declared_is_what_is_imported():
    assert distributions_of(imported_modules()) == DECLARED | {"ray", "keras"}  # an extra, and a user's own


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_other_systems_are_not_asked_for_the_gpu_packages(system):
    left_out = {
        need.name for need in DEPENDENCIES if need.marker and not need.marker.evaluate({"sys_platform": system})
    }
    assert left_out == {"cuda-bindings", "cuda-pathfinder", "triton"}


@pytest.mark.parametrize("arguments", ["--help", "--version", "train --help"])
def test_help_imports_no_library_but_the_command_lines(arguments):
    done = python("-X", "importtime", "-m", "handgrad", *arguments.split())
    modules = [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]
    assert done.returncode == 0
    typers_own = {"typer", "rich", "pydantic", "typing-extensions"}  # it converts the options' values with pydantic
    assert {"typer"} <= distributions_of(modules) & DECLARED <= typers_own


def test_the_version_is_printed():
    assert cli("--version").stdout == f"handgrad {handgrad.__version__}\n"


def test_the_list_of_commands_cuts_no_summary_short():
    listed = " ".join(cli("--help").stdout.split())
    for name, command in COMMANDS.items():
        assert f"{name} {command.callback.__doc__.splitlines()[0]}" in listed


@pytest.mark.parametrize("name", COMMANDS)
def test_every_commands_help_has_an_example_that_can_be_pasted(name, capsys):
    app([name, "--help"], prog_name="handgrad", standalone_mode=False, terminal_width=40)
    examples = [line.partition("Example: ")[2] for line in capsys.readouterr().out.splitlines() if "Example: " in line]
    assert examples
    for example in examples:
        assert f"Example: {example}\n" in COMMANDS[name].callback.__doc__
        program, command, *arguments = shlex.split(example)
        assert (program, command) == ("handgrad", name)
        COMMANDS[name].make_context(name, arguments)  # refuses an unknown option, a bad value or a missing argument
