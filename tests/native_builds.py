"""Builds C++ with each of the toolchains."""

import platform
import re
import shutil
import subprocess

import pytest

from handgrad.backends.cpp import listed_step

GXX = ["g++", "-O2", "-march=native", "-pthread", "-Wall", "-Werror"]
# Builds several times sooner, since a helper is then compiled once, and not again at each of its calls.
UNOPTIMIZED = ["-O0", "-Dalways_inline=unused"]
SANITIZED = ["g++", *UNOPTIMIZED, "-g1", "-pthread", "-fno-sanitize-recover=all"]
TOOLCHAINS = {
    "address-undefined-native": [*SANITIZED, "-fsanitize=address,undefined", "-march=native"],
    "address-undefined-portable": [*SANITIZED, "-fsanitize=address,undefined"],
    "thread": [*SANITIZED, "-fsanitize=thread", "-march=native"],
    "avx2": [*GXX, "-march=x86-64-v3"],
    "neon": ["aarch64-linux-gnu-g++", "-O2", "-pthread", "-Wall", "-Werror", "-static"],
    "clang": ["clang++", "-std=c++17", *GXX[1:]],
}
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 targets, and emulates Arm")


def in_namespaces(sources):
    """One translation unit, with each source in a namespace: part0, part1 and so on. Headers are compiled once."""
    include = re.compile(r"^#include .*\n", re.MULTILINE)
    headers = dict.fromkeys(line for source in sources for line in include.findall(source))
    parts = (f"namespace part{index} {{\n{include.sub('', source)}}}\n" for index, source in enumerate(sources))
    return "".join([*headers, *parts])


def written(folder, file, text):
    (folder / file).write_text(text, encoding="utf-8")
    return folder / file


def compiled(folder, command, file, text):
    written(folder, file, text)
    done = subprocess.run([*command, file], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return [folder / "a.out"]


def built_with(toolchain, folder, text, *flags):
    """The command that runs the program."""
    assert shutil.which(TOOLCHAINS[toolchain][0]), "see .ci/run for the packages to install"
    program = compiled(folder, [*TOOLCHAINS[toolchain], *flags], "nn.cpp", text)
    # Without address randomisation, since ThreadSanitizer cannot map its memory under newer kernels' layouts.
    return {"neon": ["qemu-aarch64"], "thread": ["setarch", "-R"]}.get(toolchain, []) + program


def run(program, arguments="", **options):
    return subprocess.run([*program, *arguments.split()], capture_output=True, text=True, timeout=600, **options)


def source_of(net):
    """The C++ that the cpp back end builds."""
    return listed_step(net).source
