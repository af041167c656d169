"""A run's folder.

A checkpoint is weights.safetensors and the optimizer's file that it names. That file is written first, under a new
name, so replacing the weights is the one act that moves the run on. All else is there before the first weights.
Where the weights are the best epoch's, the optimizer's file also holds the latest, from which training goes on.
"""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from handgrad import __version__
from handgrad.errors import HandgradError
from handgrad.model import Network, Shapes
from handgrad.system.folders import replace_file, replacing
from handgrad.system.storage import as_json, parse_record
from handgrad.training.data import Schema
from handgrad.training.history import History
from handgrad.training.scaling import Scaling, scaling_shapes
from handgrad.training.settings import Settings
from handgrad.vram.plan import MemoryPlan

DESCRIPTION, WEIGHTS, SCALING = "run.json", "weights.safetensors", "preprocessing.safetensors"
TABLE, PICTURE = "curve.csv", "curve.png"
_OPTIMIZER = r"optimizer-[0-9]+\.safetensors"
_LATEST = "latest."  # before a parameter's name


@dataclass(frozen=True, kw_only=True)
class RunDescription(Settings):
    schedule: str = "constant"  # a run of format 1 names none
    schema: dict[str, Any]
    fingerprint: str
    network_digest: str | None = None  # these two are of a user's network
    formula: dict[str, Any] | None = None
    plan: MemoryPlan = field(default_factory=MemoryPlan)
    handgrad_version: str = __version__


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def files(self) -> list[str]:
        """Lists the files of the run. The description is last, so that no weights are ever without it."""
        names = [WEIGHTS, *self._optimizer_files(), SCALING, TABLE, PICTURE, DESCRIPTION]
        return [name for name in names if (self.path / name).exists()]

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / WEIGHTS).exists()

    def _optimizer_files(self) -> list[str]:
        return [file.name for file in self.path.glob("optimizer-*") if re.fullmatch(_OPTIMIZER, file.name)]

    # Writing

    def describe(self, description: RunDescription, scaling: Scaling) -> None:
        text = json.dumps(as_json(description), indent=1, ensure_ascii=False) + "\n"
        replace_file(self.path / DESCRIPTION, text.encode(errors="backslashreplace"))  # a path may be no Unicode
        self._write(SCALING, scaling._asdict())

    def save(self, params: Mapping[str, Any], moments: Any, history: History, best: Mapping[str, Any] | None) -> None:
        name = f"optimizer-{history.steps + len(history.epochs)}.safetensors"
        latest = {_LATEST + key: values for key, values in params.items()} if best else {}
        self._write(name, named_moments(moments) | latest, {"history": json.dumps(as_json(history))})
        try:
            self._write(WEIGHTS, best or params, {"optimizer": name})
        finally:
            self.tidy()
        if history.epochs:
            replace_file(self.path / TABLE, history.as_csv())

    def tidy(self) -> None:
        """Removes what no checkpoint uses, which a run that was killed may have left."""
        used = self._metadata(WEIGHTS, "optimizer") if self.has_checkpoint else None
        for name in self._optimizer_files():
            if name != used:
                (self.path / name).unlink()
        for unfinished in self.path.glob(".*.safetensors.unfinished"):
            shutil.rmtree(unfinished, ignore_errors=True)

    def _write(self, name: str, arrays: Mapping[str, Any], metadata: dict[str, str] | None = None) -> None:
        on_host = {key: np.require(np.asarray(array), requirements="C") for key, array in arrays.items()}
        with replacing(self.path / name) as unfinished:
            try:
                save_file(on_host, unfinished, metadata)
            except SafetensorError as error:
                raise OSError(str(error)) from None

    # Reading

    def description(self) -> tuple[RunDescription, Schema]:
        path = self.path / DESCRIPTION
        try:
            description = parse_record(path.read_bytes(), RunDescription, str(path))
        except OSError as error:
            raise HandgradError(f"cannot read {path}: {error.strerror}; name the --out folder of train") from None
        return description, Schema.from_json(description.schema)

    def weights(self, net: Network) -> dict[str, np.ndarray]:
        return self._arrays(WEIGHTS, net.shapes)

    def best_weights(self, net: Network) -> dict[str, np.ndarray] | None:
        """None if the run does not keep them, or has not ended an epoch."""
        return self.weights(net) if self._has_best() else None

    def latest_weights(self, net: Network) -> dict[str, np.ndarray]:
        if not self._has_best():
            return self.weights(net)
        found = self._arrays(self._optimizer_file(), {_LATEST + name: shape for name, shape in net.shapes.items()})
        return dict(zip(net.shapes, found.values(), strict=True))

    def _has_best(self) -> bool:
        return bool((history := self.history()).plateau and history.epochs)

    def scaling(self, net: Network) -> Scaling:
        return Scaling(**self._arrays(SCALING, scaling_shapes(net)))

    def moments(self, like: Any) -> Any:
        """The optimizer's state. `like` gives its form."""
        wanted = named_moments(like)
        found = self._arrays(self._optimizer_file(), {name: leaf.shape for name, leaf in wanted.items()})
        return jax.tree.unflatten(jax.tree.structure(like), found.values())

    def history(self) -> History:
        name = self._optimizer_file()
        return parse_record(self._metadata(name, "history").encode(), History, f"the history in {self.path / name}")

    def _optimizer_file(self) -> str:
        if not re.fullmatch(_OPTIMIZER, name := self._metadata(WEIGHTS, "optimizer")):
            raise HandgradError(f"{self.path / WEIGHTS} names {name!r}, which is no optimizer's file")
        return name

    def _metadata(self, name: str, key: str) -> str:
        with self._opened(name) as file:
            if key not in (metadata := file.metadata() or {}):
                raise HandgradError(f"{self.path / name} was not written by train, since it has no {key}")
            return metadata[key]

    def _arrays(self, name: str, shapes: Shapes) -> dict[str, np.ndarray]:
        with self._opened(name) as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
            for key, shape in shapes.items():
                kind = "I32" if key == "count" else "F32"
                if key not in slices or (slices[key].get_dtype(), tuple(slices[key].get_shape())) != (kind, shape):
                    raise HandgradError(f"{self.path / name} lacks {key} as {kind} {list(shape)}, which this run needs")
            return {key: file.get_tensor(key) for key in shapes}

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        try:
            with safe_open(self.path / name, "numpy") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise HandgradError(f"cannot read {self.path / name}: {error}") from None


def named_moments(state: Any) -> dict[str, Any]:
    """Names the arrays like `count` and `mu.w1`, without their places in optax's chains, which vary by version."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        words = [key for key in path if not isinstance(key, jax.tree_util.SequenceKey)]
        named[jax.tree_util.keystr(tuple(words), simple=True, separator=".")] = leaf
    return named
