"""Builds and runs exported programs, many to one build. The CUDA programs run on the stand-in of tests/cuda_on_cpu."""

import contextlib
import io
import re
import subprocess
import sys
from unittest import mock

from native_builds import compiled, in_namespaces
from project import TESTS

STRICT = ["g++", "-std=c++17", "-pedantic-errors", "-Wall", "-Wextra", "-Werror", "-pthread", "-D_GLIBCXX_ASSERTIONS"]
ON_STAND_IN = ["g++", "-std=c++17", "-march=native", "-pthread", "-D_GLIBCXX_ASSERTIONS", "-U_FORTIFY_SOURCE"]
ON_STAND_IN += ["-I", TESTS / "cuda_on_cpu", "-include", "cuda_fp16.h"]


def brief(text):
    """Two batches in an epoch and in the timing, and no warm-up."""
    text, changes = re.subn(r"(kBatches|BATCHES) = 10|(now\(\)|perf_counter\(\)) \+ (?:50|0\.05)", _briefer, text)
    assert changes == 2
    return text


def _briefer(found):
    return f"{found[1]} = 2" if found[1] else found[2]


def for_stand_in(text):
    text = re.sub(r"(\w+(?:<A, B>)?)<<<(.+)>>>\(", r"run_on_fibers(\1, \2, 0, ", text)
    return text.replace("__shared__", "static")


def built_together(folder, texts, command=STRICT):
    """Returns the command that runs each program."""
    folder.mkdir(exist_ok=True)
    mains = ", ".join(f"part{index}::main" for index in range(len(texts)))
    chooser = "int main(int n, char** words) { return mains[atoi(words[1])](n - 1, words + 1); }\n"
    program = compiled(
        folder, command, "all.cpp", f"{in_namespaces(texts)}int (*mains[])(int, char**) = {{{mains}}};\n{chooser}"
    )
    return [[*program, str(index)] for index in range(len(texts))]


def built_for_stand_in(folder, texts):
    return built_together(folder, [for_stand_in(text) for text in texts], [*ON_STAND_IN, "-fno-strict-aliasing"])


def python_names(text):
    names = {"__name__": "nn"}
    exec(text, names)
    return names


def run_python(text, arguments=""):
    """As a new process would, less the seconds that importing PyTorch takes."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["nn.py", *arguments.split()]),
        mock.patch("numpy.seterr"),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            exec(text, {"__name__": "__main__"})
        except SystemExit as ending:
            status = ending.code
    if isinstance(status, str):
        return subprocess.CompletedProcess(arguments, 1, stdout.getvalue(), status)
    return subprocess.CompletedProcess(arguments, status or 0, stdout.getvalue(), stderr.getvalue())


def losses_of(done):
    """Requires a run in which all is well."""
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    errors = re.findall(r": \w+ (\S+), \w+ (\d+e-\d+)$", done.stdout, re.MULTILINE)
    assert errors and all(float(error) <= float(bound) for error, bound in errors)
    return [float(loss) for loss in re.findall(r"(?:epoch|эпоха) \d+: .* (\S+)", done.stdout)]
