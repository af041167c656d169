"""Reads a user's file. Its code runs only through a Source, and only a name that the user gave becomes one."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import os
import re
import sys
import types
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from handgrad.errors import HandgradError, whole_number
from handgrad.model.networks.base import Network
from handgrad.model.networks.own import definition
from handgrad.model.networks.own.contract import METHODS, Definition, Tracer, check_class, users_code
from handgrad.model.networks.own.network import OwnNetwork

_MOST_BYTES = 2**20
_MODULE = "handgrad_own_network"


def is_file_name(text: str) -> bool:
    return text.strip().lower().endswith(".py")


class _Found(NamedTuple):
    kind: Definition
    line: int | None
    derivation: str


class Source(str):
    """A network's name, which also carries its file's text as it was read, and the widths that have been built.

    So wherever a name travels by pickle, as in a sweep's cell or a run's options, the network is there with no file.
    A name that is read back from a record is a plain str, and builds nothing.
    """

    file: str
    text: str
    derivation: str
    target: Any
    only_n: int | None
    _networks: dict[int, OwnNetwork]

    @classmethod
    def _of(cls, name: str, file: str, text: str, found: _Found) -> Self:
        source = cls(name)
        source.file, source.text, source._found, source._networks = file, text, found, {}
        source.derivation, source.target, source.only_n = found.derivation, found.kind.target, found.kind.n
        return source

    @functools.cached_property
    def _found(self) -> _Found:
        return _run(self.file, self.text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (str(self),), {name: value for name, value in vars(self).items() if name != "_found"}

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def at(self, n: int) -> OwnNetwork:
        if (n := whole_number("n", n)) != (self.only_n or n):
            raise HandgradError(f"n = {n} contradicts {self}, which has n = {self.only_n}")
        if n not in self._networks:
            kind, line, _ = self._found
            with users_code(self.file, line, f" (with n = {n})"):
                traced = Tracer(kind, self.file, n).run()
            self._networks[n] = OwnNetwork(self, n, self.target, kind.loss is definition.Network.loss, traced)
        return self._networks[n]

    def near(self, n: int, otherwise: Network) -> Network:
        """At the first width that works, of the few from `n` up and then the powers of two."""
        for width in (*range(n, n + 16), *(2**k for k in range(n.bit_length(), otherwise.n.bit_length()))):
            with contextlib.suppress(HandgradError):
                return self.at(width)
        return otherwise


def _name(stem: str) -> str:
    """It goes into figures, tables and source code, so it keeps no sign that means something in any of those."""
    return re.sub(r"[^\w .()+-]|^[_+-]", "~", unicodedata.normalize("NFC", stem))


def read_source(path: str) -> Source:
    file = os.path.expanduser(path.strip())
    try:
        with open(file, "rb") as opened:
            content = opened.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise HandgradError(f"cannot read {file}: {getattr(error, 'strerror', error)}") from None
    if len(content) > _MOST_BYTES:
        raise HandgradError(f"{file} is larger than {_MOST_BYTES // 2**20} MiB, the limit for a network's file")
    try:
        text = importlib.util.decode_source(content)
    except (SyntaxError, ValueError, LookupError):
        raise HandgradError(f"{file} is not in UTF-8, which Python needs; save it in that encoding") from None
    if "\0" in text:
        raise HandgradError(f"{file} is not text in UTF-8, which Python needs; save it in that encoding")
    return Source._of(_name(os.path.basename(file)[:-3]) + ".py", file, text, _run(file, text))


def source_of_class(kind: Definition) -> Source:
    codes = [method.__code__ for name in METHODS if inspect.isfunction(method := getattr(kind, name))]
    file = next((code.co_filename for code in codes if code.co_filename != definition.__file__), kind.__name__)
    with users_code(file):
        check_class(kind)
    return Source._of(_name(kind.__name__), file, "", _Found(kind, None, inspect.cleandoc(kind.__doc__ or "")))


def require_distinct(names: Iterable[str]) -> None:
    """Records and tables know a file by its name alone."""
    seen: dict[str, Source] = {}
    for source in (name for name in names if isinstance(name, Source)):
        if (other := seen.setdefault(source, source)).text != source.text:
            raise HandgradError(f"{other.file} and {source.file} have one name; rename one, or take them in turn")


def _run(file: str, text: str) -> _Found:
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)  # a dataclass looks its module up
    module.__file__ = file
    with users_code(file):
        tree = ast.parse(text, file)
        exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
    classes = (thing for thing in vars(module).values() if isinstance(thing, type) and thing.__module__ == _MODULE)
    kinds = list(dict.fromkeys(kind for kind in classes if issubclass(kind, definition.Network)))
    kinds = [kind for kind in kinds if not any(kind in other.__mro__[1:] for other in kinds)]
    lines = {node.name: node.lineno for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    if not kinds:
        raise HandgradError(f"{file} has no network; write one as `class Mine(handgrad.Network):`")
    kind = kinds[-1]
    with users_code(file, lines.get(kind.__name__)):
        if len(kinds) > 1:
            raise HandgradError(f"{kind.__name__} is a second network, after {kinds[-2].__name__}; keep one in a file")
        check_class(kind)
    return _Found(kind, lines.get(kind.__name__), inspect.cleandoc(str(kind.__doc__ or module.__doc__ or "")))
