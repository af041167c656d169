"""Reads a network's file or class, and traces it at given sizes. The built-in networks are read like a user's."""

import ast
import contextlib
import difflib
import functools
import inspect
import io
import os
import re
import sys
import tokenize
import types
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from handgrad.errors import HandgradError, checked_rate, finite_number, one_of, whole_number
from handgrad.model.contract import LayerTracer, LineError, MethodTracer, batch_symbol, users_code
from handgrad.model.layer import Layer
from handgrad.model.network import TARGETS, Network
from handgrad.model.sizes import Symbol

DEFAULT_N = 1024
_METHODS = ("shapes", "predict", "loss", "forward", "backward", "init")
_MOST_CHARACTERS = 2**20
_MODULE = "handgrad_own_network"
_SEARCHED = 1024  # how far from a size that does not work the nearest ones are looked for
Sizes = Mapping[str, Any]  # n, and then the keywords of `shapes`


def is_file_name(text: str) -> bool:
    return text.strip().lower().endswith(".py")


class _Found(NamedTuple):
    kind: type[Network]
    line: int | None
    derivation: str


class NetworkSource(str):
    """A network's name, which also carries its file's text as it was read, and the networks that have been traced.

    So wherever a name travels by pickle, as in a sweep's cell or a run's options, the network is there with no file.
    A name that is read back from a record is a plain str, and runs nothing.
    """

    file: str
    text: str  # empty for a class
    derivation: str
    target: Any
    only_n: int | None
    defaults: dict[str, Any]  # of the sizes besides n. With None, the code chooses, as from n
    takes_any_size: bool
    is_derived: bool
    has_init: bool
    has_loss: bool
    is_layer = False
    family = "own"  # or "variant", "mlp" or "layer", if it is built in
    _networks: dict[tuple[Any, ...], Network]

    @classmethod
    def of(cls, name: str, file: str, text: str, found: _Found) -> Self:
        source, kind = cls(name), found.kind
        source.file, source.text, source._found, source._networks = file, text, found, {}
        source.derivation, source.target, source.only_n = found.derivation, kind.target, kind.n
        ours = _base_of(kind)
        source.is_derived, source.has_init = kind.backward is not ours.backward, kind.init is not ours.init
        source.has_loss, source.is_layer = kind.loss is not ours.loss, ours is Layer
        keywords = _arguments(kind, "shapes")[1:]
        kinds = (int, float, type(None))
        source.defaults = {each.name: each.default for each in keywords if type(each.default) in kinds}
        source.takes_any_size = any(each.kind == each.VAR_KEYWORD for each in keywords)
        return source

    @functools.cached_property
    def _found(self) -> _Found:
        return _run(self.file, self.text)

    def __reduce__(self) -> tuple[Any, ...]:
        """A network's class stays behind. A worker only measures its memory, so any weights will do.

        A layer is pickled with the user's model, so it takes its class along if it needs that for `init`.
        """
        keeps_class = self.is_layer and self.has_init and not self.text
        state = {name: value for name, value in vars(self).items() if keeps_class or name != "_found"}
        return NetworkSource, (str(self),), state | {"has_init": keeps_class or (self.has_init and bool(self.text))}

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def at(self, n: int | None = None, given: Sizes | None = None) -> Network:
        """Returns the network at these sizes, with its defaults for those that are not given."""
        if self.family != "own":
            return _built_in(self, self.target, *self._checked(n, given).items())
        if (key := tuple(self._checked(n, given).items())) not in self._networks:
            self._networks[key] = self.traced_at(dict(key))
        return self._networks[key]

    def _checked(self, n: int | None, given: Sizes | None) -> dict[str, Any]:
        sizes = {"n": whole_number("n", self.only_n or DEFAULT_N if n is None else n), **self.defaults}
        if sizes["n"] != (self.only_n or sizes["n"]):
            raise HandgradError(f"n = {n} contradicts {self}, which has n = {self.only_n}")
        for name, size in (given or {}).items():
            if name not in self.defaults and not self.takes_any_size:
                raise HandgradError(f"{self.title()} has no size {name!r}; its sizes are {', '.join(sizes)}")
            if size is None and self.defaults.get(name, 1) is None:
                continue
            if name == "dropout":
                sizes[name] = checked_rate(size)
            elif isinstance(default := self.defaults.get(name, 1), float):
                sizes[name] = finite_number(name, size)
            else:
                sizes[name] = whole_number(name, size, least=1 if default is None else min(default, 1))
        return {name: size for name, size in sizes.items() if size is not None}

    def _built_in_name(self, sizes: Sizes) -> str:
        widths = (size for name, size in sizes.items() if name != "dropout")
        return "-".join(map(str, widths)) if self.family == "mlp" else str(self)

    def title(self, sizes: Sizes | None = None) -> str:
        if self.family == "mlp":
            notes = ["squared loss"] * (self.target != "labels")
            notes += [f"dropout {sizes['dropout']:g}"] if sizes and "dropout" in sizes else []
            return f"mlp {self._built_in_name(sizes or {})}".strip() + f" ({', '.join(notes)})" * bool(notes)
        return "variant " * (self.family == "variant") + self + (f" ({_listed(sizes)})" if sizes else "")

    def traced_at(self, sizes: Sizes) -> Network:
        try:
            with self.running(sizes):
                traced = self.tracer(sizes, batch_symbol()).run(self.is_derived)
        except HandgradError as error:
            raise HandgradError(f"{error}{'' if self.allows(sizes) else self._nearest(sizes)}") from None
        name = self if self.family == "own" else self._built_in_name(sizes)
        return (Layer if self.is_layer else Network).of(name, sizes, traced, self)

    @contextlib.contextmanager
    def running(self, sizes: Sizes) -> Iterator[None]:
        """A user is told the line of a mistake. In a built-in network, the only mistakes are sizes that do not work."""
        if self.family == "own":
            with users_code(self.file, self._found.line, f" (with {_listed(sizes)})"):
                yield
            return
        try:
            yield
        except HandgradError as error:
            raise HandgradError(f"{self.title(sizes)}: {error}") from None

    def instance(self, sizes: Sizes) -> Any:
        """Returns an instance of the class, with each size as an attribute unless a method has that name."""
        instance, sizes = self._found.kind(), {**self.defaults, **sizes}
        for name, size in sizes.items():
            held = getattr(instance, name, None)
            if isinstance(held, int | float) and held != self.defaults.get(name, size):
                raise HandgradError(f"self.{name} is set to {held}, but it is the size {name}; rename that attribute")
        vars(instance).update({k: size for k, size in sizes.items() if not callable(getattr(instance, k, None))})
        vars(instance)["target"] = self.target
        return instance

    def tracer(self, sizes: Sizes, batch: Symbol) -> MethodTracer:
        return (LayerTracer if self.is_layer else MethodTracer)(self.instance(sizes), {self.file}, sizes, batch)

    def allows(self, sizes: Sizes) -> bool:
        """Whether `shapes` takes these sizes."""
        with contextlib.suppress(Exception, SystemExit), contextlib.redirect_stdout(io.StringIO()):
            return bool(self.tracer(sizes, batch_symbol()).shapes())
        return False

    def _nearest(self, sizes: Sizes) -> str:
        found = {}
        for name, size in sizes.items():
            if isinstance(size, int) and not (name == "n" and self.only_n):
                sides = range(size - 1, max(0, size - _SEARCHED), -1), range(size + 1, size + _SEARCHED)
                nearest = (next((v for v in side if self.allows({**sizes, name: v})), None) for side in sides)
                found[name] = " or ".join(str(v) for v in nearest if v)
        choices = ", or ".join(f"{name} = {values}" for name, values in found.items() if values)
        verb = "sizes that work are" if " or " in choices else "size that works is"
        return choices and f"; the nearest {verb} {choices}"

    def near(self, n: int, net: Network, given: Sizes | None = None) -> Network:
        """Returns `net` with `given` sizes at the first width that works: from `n` up, and then powers of two."""
        others = {name: (given or {}).get(name, size) for name, size in net.sizes.items() if name != "n"}
        for width in (*range(n, n + 64), *(2**k for k in range(n.bit_length(), net.n.bit_length()))):
            with contextlib.suppress(HandgradError):
                if self.allows({"n": width, **others}):
                    return self.at(width, others)
        return net


@functools.lru_cache(256)
def _built_in(source: NetworkSource, _target: str, *sizes: tuple[str, Any]) -> Network:
    """A built-in source does not keep its networks, since all of them would then travel with each one."""
    return source.traced_at(dict(sizes))


def _listed(sizes: Sizes) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items() if name != "dropout")


def _arguments(kind: type[Network], method: str) -> list[inspect.Parameter]:
    """Returns the method's parameters after `self`."""
    bound = inspect.getattr_static(kind, method).__get__(kind, kind)
    return list(inspect.signature(bound).parameters.values())


def _base_of(kind: type[Network]) -> type[Network]:
    return Layer if issubclass(kind, Layer) else Network


def _check_class(kind: type[Network]) -> None:
    base = _base_of(kind)
    one_of("target", kind.target, TARGETS[:2] if base is Layer else TARGETS)
    if base is Layer and kind.loss is not Layer.loss and kind.target != "labels":
        raise HandgradError('a layer has a loss only if its target is "labels"')
    if kind.n is not None:
        whole_number("n", kind.n)
    own_names = {name for each in kind.__mro__ if each not in (Network, Layer) for name in vars(each)}
    is_derived = any(difflib.get_close_matches(name, own_names, cutoff=0.85) for name in ("forward", "backward"))
    for name in _METHODS:
        method, ours = getattr(kind, name), getattr(base, name)
        wanted = list(inspect.signature(ours).parameters)
        wanted += ["y"] * ((base, name, kind.target) == (Layer, "forward", "labels"))
        form = f"def {name}({', '.join(wanted)})"
        is_needed = name in ("shapes", "predict") or (is_derived and name in ("forward", "backward"))
        if not inspect.isfunction(method) or (method is ours and is_needed):
            close = difflib.get_close_matches(name, set(vars(kind)) - set(_METHODS), n=1)
            raise HandgradError(f"{kind.__name__} needs `{form}`" + (f" (it has {close[0]})" if close else ""))
        try:
            inspect.Signature(_arguments(kind, name)).bind(*wanted[1:])
        except (TypeError, ValueError):
            more = ", and any other size needs a default, as in hidden=64" * (name == "shapes")
            raise LineError(f"{name} must be `{form}`{more}", method.__code__.co_firstlineno) from None


def _name(stem: str) -> str:
    """A name goes into figures, tables and source code, so it keeps no sign that means something there."""
    return re.sub(r"[^\w .()+-]|^[_+-]", "~", unicodedata.normalize("NFC", stem))


def read_source(path: str, name: str = "") -> NetworkSource:
    file = os.path.expanduser(path.strip())
    try:
        with tokenize.open(file) as opened:
            text = opened.read(_MOST_CHARACTERS + 1)
    except (SyntaxError, UnicodeError):
        text = "\0"
    except (OSError, ValueError) as error:
        raise HandgradError(f"cannot read {file}: {getattr(error, 'strerror', error)}") from None
    if len(text) > _MOST_CHARACTERS:
        raise HandgradError(f"{file} is larger than {_MOST_CHARACTERS // 2**20} MiB, the limit for a network's file")
    if "\0" in text:
        raise HandgradError(f"{file} is not text in UTF-8, which Python needs; save it in that encoding")
    return NetworkSource.of(name or _name(os.path.basename(file)[:-3]) + ".py", file, text, _run(file, text))


def source_of_class(kind: type[Network]) -> NetworkSource:
    codes = [method.__code__ for name in _METHODS if inspect.isfunction(method := getattr(kind, name))]
    ours = (inspect.getfile(Network), inspect.getfile(Layer))
    file = next((code.co_filename for code in codes if code.co_filename not in ours), kind.__name__)
    with users_code(file):
        _check_class(kind)
    return NetworkSource.of(_name(kind.__name__), file, "", _Found(kind, None, inspect.cleandoc(kind.__doc__ or "")))


def require_distinct(names: Iterable[str]) -> None:
    """Records and tables know a file by its name alone."""
    seen: dict[str, NetworkSource] = {}
    for source in (name for name in names if isinstance(name, NetworkSource)):
        if (other := seen.setdefault(source, source)).text != source.text:
            raise HandgradError(f"{other.file} and {source.file} have one name; rename one, or take them in turn")


def _run(file: str, text: str) -> _Found:
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)  # a dataclass looks its module up
    module.__file__ = file
    with users_code(file):
        tree = ast.parse(text, file)
        exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
    classes = (thing for thing in vars(module).values() if isinstance(thing, type) and thing.__module__ == _MODULE)
    kinds = list(dict.fromkeys(kind for kind in classes if issubclass(kind, Network)))
    kinds = [kind for kind in kinds if not any(kind in other.__mro__[1:] for other in kinds)]
    lines = {node.name: node.lineno for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    if not kinds:
        raise HandgradError(f"{file} has no network; write one as `class Mine(handgrad.Network):`, or a Layer")
    kind = kinds[-1]
    with users_code(file, lines.get(kind.__name__)):
        if len(kinds) > 1:
            raise HandgradError(f"{kind.__name__} is a second network, after {kinds[-2].__name__}; keep one in a file")
        _check_class(kind)
    return _Found(kind, lines.get(kind.__name__), inspect.cleandoc(str(kind.__doc__ or module.__doc__ or "")))
