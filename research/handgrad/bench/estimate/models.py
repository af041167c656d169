"""Turns what a user names into a `Model`: one of our networks, an example, a module, a Keras model or a JAX step."""

import contextlib
import os
import re
import runpy
import sys
import tokenize
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from handgrad.bench.estimate.guard import only_building
from handgrad.errors import HandgradError, one_of, unknown, whole_number
from handgrad.model import Network, open_network
from handgrad.model.contract import users_code
from handgrad.system.hardware.gpu import find_gpu
from handgrad.vram import xla_absent
from handgrad.vram.feeding import DataSize
from handgrad.vram.loop import Input, Model, OwnNetwork

BATCH = 256
PERCEPTRONS = {"mnist": ("784-256-10", 70_000), "cifar10": ("3072-1024-256-10", 60_000)}  # a pixel is one byte
CONVNETS = {
    "mnist-cnn": (1, 28, 28),
    "cifar10-cnn": (3, 32, 32),
    "resnet18": (3, 224, 224),
    "resnet50": (3, 224, 224),
}
_TYPES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "uint8", "bool")
_MODULE = "handgrad_model"
_IN_FILE = re.compile(r"(.+\.py):(\w+)", re.IGNORECASE)


def is_named_model(text: str) -> bool:
    """Whether the text names a model that has no sizes to choose."""
    return text.strip().lower() in (*PERCEPTRONS, *CONVNETS) or bool(_IN_FILE.fullmatch(text.strip()))


@dataclass(frozen=True)
class Request:
    """What `memory` was given. A worker opens it again to measure it."""

    model: Any
    batch: int | None = None
    backend: str | None = None
    input_shape: Any = None
    input_dtype: str | None = None
    args: Sequence[Any] | None = None
    loss: str | Callable[..., Any] | None = None
    samples: int | None = None

    @property
    def example(self) -> str:
        return self.model.strip().lower() if isinstance(self.model, str) else ""

    def open(self, with_values: bool = False) -> Model:
        """Without values, a module that is built here takes no memory, and an example's pixels are bytes."""
        model, name, args, inputs = self.model, "", self.args, self._inputs()
        loss = self.loss
        if isinstance(loss, str):
            loss = one_of("loss", loss.replace("-", "_"), ("cross_entropy", "squared"))
        elif loss is not None and not callable(loss):
            raise HandgradError(f"loss must be a function, cross_entropy or squared, not {loss!r}")
        if self.example in CONVNETS:
            from handgrad.bench.estimate import examples

            name, inputs = self.example, inputs or [(CONVNETS[self.example], "")]
            model = _built(getattr(examples, name.replace("-", "_")), with_values)
        elif isinstance(model, str) and (found := _IN_FILE.fullmatch(model.strip())):
            name, model = os.path.basename(found[0]), _from_file(found[1], found[2], with_values)
            if isinstance(model, tuple) and len(model) == 2:
                model, args = model
            elif not _framework_of(model):
                raise HandgradError(
                    f"{name} must be a torch.nn.Module, a Keras model, or a JAX step and its arguments as a pair, or a "
                    f"function that returns one of those; it gives {type(model).__name__}"
                )
        framework = _framework_of(model) or ("jax" if args is not None else None)
        if framework is None:
            return self._own_network(inputs, loss, with_values)
        name = name or getattr(model, "__name__", type(model).__name__)
        if self.backend not in (None, runs_on := "torch" if framework == "torch" else "jax"):
            raise HandgradError(f"{name} runs on {runs_on}, so it takes no other back end")
        if framework == "jax":
            from handgrad.vram.jax_loop import JaxStep

            if not callable(model) or not isinstance(args, tuple | list) or inputs or loss:
                raise HandgradError(
                    "a JAX step is a function with a tuple of its arguments, and takes no input or loss"
                )
            return JaxStep(name, model, args, self.batch and self.rows)
        if args is not None:
            raise HandgradError(f"args is for a JAX step; give {name} an input_shape")
        if framework == "keras":
            from handgrad.vram.keras_loop import KerasModel

            return KerasModel(name, model, inputs, loss, self.rows)
        from handgrad.vram.torch_loop import TorchModel

        if not inputs:
            raise HandgradError(f"{name} needs the shape of one sample, as in --input 3x224x224 or input_shape=(512,)")
        return TorchModel(name, model, inputs, loss, self.rows)

    @property
    def rows(self) -> int:
        """The batch, which is at most the data set."""
        batch = BATCH if self.batch is None else whole_number("batch", self.batch)
        return min(batch, self._samples() or batch)

    def _samples(self) -> int | None:
        usual = PERCEPTRONS[self.example][1] if self.example in PERCEPTRONS else None
        return usual if self.samples is None else whole_number("samples", self.samples, most=2**48)

    def _own_network(self, inputs: list[Input], loss: Any, with_values: bool) -> Model:
        named = PERCEPTRONS[self.example][0] if self.example in PERCEPTRONS else self.model
        if callable(named) and not isinstance(named, type | Network):
            raise HandgradError("a JAX step needs example arguments, as in args=(params, state, x, y)")
        if inputs:
            raise HandgradError("only a PyTorch or Keras model takes an input's shape; name one as in model.py:build")
        if callable(loss) or (loss and type(named) is Network):
            raise HandgradError("a handgrad network has its own loss")
        close = [name for name in (*CONVNETS, *PERCEPTRONS) if name[:5] == self.example[:5]]
        if close and self.example not in close and not self.example.endswith(".py"):
            raise HandgradError(unknown("example", named, close))
        net = named if type(named) is Network else open_network(named, loss=loss)
        itemsize = 1 if self.example in PERCEPTRONS and not with_values else 4
        data = DataSize.of(net, self._samples(), itemsize)
        if self.backend == "torch":
            from handgrad.bench.estimate.torch_plain import network_as_module
            from handgrad.vram.torch_loop import TorchModel

            module, inputs, loss = _built(lambda: network_as_module(net), with_values)
            model: Model = TorchModel(str(net), module, inputs, loss, self.rows)
        else:
            model = OwnNetwork(net, self.backend or "jax", data)
        model.net, model.data = net, data
        return model

    def _inputs(self) -> list[Input]:
        """A type that is not given is left empty."""
        given = self.input_shape
        if given is None:
            if self.input_dtype is not None:
                raise HandgradError("input_dtype needs an input_shape")
            return []
        is_several = isinstance(given, tuple | list) and given and all(isinstance(s, tuple | list | str) for s in given)
        return [_input(shape, self.input_dtype) for shape in (given if is_several else [given])]


def _input(shape: Any, kind: object) -> Input:
    """From sizes, or from text such as 3x224x224 or 512:int64."""
    if isinstance(shape, str):
        if not (found := re.fullmatch(r"([0-9]{1,10}(?:[x×,][0-9]{1,10})*)(?::(\w+))?", shape.strip().lower())):
            raise HandgradError(f"an input is the sizes of one sample, such as 3x224x224 or 512:int64, not {shape!r}")
        shape, kind = [int(size) for size in re.split("[x×,]", found[1])], found[2] or kind
    sizes = tuple(
        whole_number("an input's size", size) for size in (shape if isinstance(shape, tuple | list) else [shape])
    )
    return sizes, "" if kind is None else one_of("input type", str(kind).removeprefix("torch."), _TYPES)


def _framework_of(model: Any) -> str | None:
    """Keras comes first, since on PyTorch its models are modules too."""
    keras, torch = sys.modules.get("keras"), sys.modules.get("torch")
    if keras and isinstance(model, keras.Model):
        return "keras"
    return "torch" if torch and isinstance(model, torch.nn.Module) else None


def _built(build: Callable[[], Any], with_values: bool) -> Any:
    """A module's weights take no memory, unless its code needs their values. Code that names a GPU needs none."""

    from handgrad.vram.torch_kernels import CudaAsCpu, WithoutWeights

    if not with_values:
        with contextlib.suppress(Exception), WithoutWeights(), CudaAsCpu():
            return build()
    with CudaAsCpu():
        return build()


def _project_of(folder: Path) -> Path:
    """Where `python -m` would be run for a file in the folder: above its package, or else here."""
    root = next(each for each in (folder, *folder.parents) if not (each / "__init__.py").exists())
    return Path.cwd() if root == folder and folder.is_relative_to(Path.cwd()) else root


@contextlib.contextmanager
def _as_script(file: str) -> Iterator[str]:
    """Yields the name to run it under. It sees no arguments, and Keras runs on JAX, which does not take the GPU."""
    root = _project_of(folder := Path(os.path.abspath(file)).parent)
    arguments, sys.argv = sys.argv, [file]
    sys.path[:0] = folders = [*dict.fromkeys(map(str, (folder, root)))]
    os.environ["KERAS_BACKEND"] = "jax"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if xla_absent.has_plugin() and not find_gpu():  # or the plug-in would print its failure to start
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    try:
        with users_code(file):
            yield ".".join([*folder.relative_to(root).parts, _MODULE])
    finally:
        sys.argv = arguments
        for each in folders:  # they stay last, since the model may import from them when it is called
            sys.path.remove(each)
            sys.path += [each] * (each not in sys.path)


def _from_file(path: str, attribute: str, with_values: bool) -> Any:
    file = os.path.expanduser(path)
    try:
        with tokenize.open(file) as opened:
            names_torch = "torch" in opened.read()
    except (OSError, ValueError, SyntaxError) as error:
        raise HandgradError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None

    def opened_model() -> Any:
        names = runpy.run_path(file, run_name=run_name)
        if attribute not in names:
            models = [name for name, value in names.items() if _framework_of(value) or _is_defined_there(value)]
            raise HandgradError(f"it defines no {attribute}" + f", only {', '.join(models)}" * bool(models))
        value = names[attribute]
        if _framework_of(value) or not callable(value):
            return value
        return _built(value, with_values) if "torch" in sys.modules and not names_torch else value()

    with _as_script(file) as run_name, only_building():
        return _built(opened_model, with_values) if names_torch else opened_model()


def _is_defined_there(value: Any) -> bool:
    return callable(value) and str(getattr(value, "__module__", "")).endswith(_MODULE)
