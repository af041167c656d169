"""Finds the C++ compiler, and builds a shared library for this CPU with it."""

import ctypes
import functools
import os
import shlex
import shutil

from handgrad_native.cache import BuildError, build, run_tool

_CODE_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno"]
_LIBRARY_FLAGS = ["-fPIC", "-shared", "-pthread", "-fvisibility=hidden"]
_REMEDY = "install g++ or clang++ (on Debian and Ubuntu: apt install g++), or set CXX to a C++17 compiler"


@functools.cache
def _for_this_cpu(compiler: tuple[str, ...]) -> tuple[list[str], str]:
    """The command, and the macros that it predefines: those name the compiler's version and the CPU's features."""
    for native in ("-march=native", "-mcpu=native"):
        try:
            macros = run_tool([*compiler, native, "-x", "c++", "-E", "-dM", os.devnull])
            return [*compiler, native, *_CODE_FLAGS, *_LIBRARY_FLAGS], "\n".join(sorted(macros.splitlines()))
        except BuildError as error:
            failure = error
    raise BuildError(f"{failure}; {_REMEDY}")


def find_compiler() -> tuple[list[str], str]:
    chosen = os.environ.get("CXX", "")  # a path, which may hold spaces, or a command such as "ccache g++"
    compiler = [chosen] if shutil.which(chosen) else shlex.split(chosen)
    compiler = compiler or [name for name in ("g++", "clang++", "c++") if shutil.which(name)][:1]
    if not compiler:
        raise BuildError(f"no C++ compiler was found; {_REMEDY}")
    return _for_this_cpu(tuple(compiler))


def load(source: str, *flags: str) -> ctypes.CDLL:
    command, identity = find_compiler()
    library = build([*command, *flags], identity, source, (".cpp", ".so"))
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:  # the disk is mounted noexec, or the compiler's runtime is not this process's
        remedy = "set HANDGRAD_CACHE to a new folder whose programs may run, or CXX to another compiler"
        raise BuildError(f"the compiled C++ cannot be loaded ({error}); {remedy}") from None
