"""The step that `fit` takes for a Keras 3 model on JAX. The model is left as it is."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

from handgrad.errors import HandgradError
from handgrad.vram.footprint import MOMENTS, Footprint
from handgrad.vram.jax_loop import XlaModel
from handgrad.vram.jaxpr_bound import nbytes
from handgrad.vram.loop import Input, Loop, required_arguments, untraceable

_POLICIES = {"fp16": "mixed_float16", "bf16": "mixed_bfloat16"}
_PREFETCHED = 2  # batches that `fit` copies to the GPU ahead of the step


class KerasModel(XlaModel):
    backend, way = "jax", "Keras on JAX"

    def __init__(
        self, name: str, model: Any, inputs: Sequence[Input], loss: str | Callable[..., Any] | None, batch: int
    ) -> None:
        if (backend := keras.backend.backend()) != "jax":
            raise HandgradError(f"Keras is running on {backend}; set KERAS_BACKEND=jax before Python imports it")
        super().__init__(name, batch)
        self.model, self.inputs = model, _inputs(name, model, inputs)
        self._loss = loss or getattr(model, "loss", None) or "cross_entropy"
        try:  # a call on symbols builds a model that has no weights yet
            outputs = model(_one([keras.KerasTensor((batch, *shape), kind) for shape, kind in self.inputs]))
        except Exception as error:
            raise untraceable(name, error, None, [(batch, *shape) for shape, _ in self.inputs]) from None
        self._outputs = [tuple(output.shape[1:]) for output in keras.tree.flatten(outputs)]
        if not model.trainable_variables:
            raise HandgradError(f"{name} has no parameter to train")
        self.parameters = model.count_params()
        policies = {layer.dtype_policy.name for layer in model._flatten_layers()}
        self.precision = next((own for own, policy in _POLICIES.items() if policy in policies), "fp32")
        optimizer = getattr(model, "optimizer", None)
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        kind = "momentum" if getattr(optimizer, "momentum", 0) else type(optimizer).__name__.lower()
        self.optimizer = kind if kind in MOMENTS else "adam"

    def _criterion(self) -> tuple[Callable[..., Any], bool]:
        """The loss of (targets, outputs), and whether those targets are labels."""
        ours = {"cross_entropy": "sparse_categorical_crossentropy", "squared": "mean_squared_error"}
        first = keras.tree.flatten(self._loss)[0]
        loss = keras.losses.get(ours.get(first, first) if isinstance(first, str) else first)
        if required_arguments(loss) == 1:
            return lambda _, outputs: loss(outputs), True
        return loss, "sparse" in getattr(loss, "__name__", type(loss).__name__).lower()

    def _batch(self, rows: int) -> tuple[list[Any], list[Any]]:
        takes_labels = self._criterion()[1]
        x = [jax.ShapeDtypeStruct((rows, *shape), jax.dtypes.canonicalize_dtype(kind)) for shape, kind in self.inputs]
        targets = [((rows, *s[:-1]), jnp.int32) if takes_labels else ((rows, *s), jnp.float32) for s in self._outputs]
        return x, [jax.ShapeDtypeStruct(*form) for form in targets]

    def step(self, loop: Loop) -> tuple[Any, Sequence[Any]]:
        criterion, rate = self._criterion()[0], 1e-6
        rule = optax.adam(rate) if MOMENTS[loop.optimizer] == 2 else optax.sgd(rate, MOMENTS[loop.optimizer] or None)

        def loss_of(weights: Any, others: Any, x: Any, y: Any) -> Any:
            with self._in_precision(loop.precision.name):
                outputs, others, penalties = self.model.stateless_call(
                    weights, others, _one(x), training=True, return_losses=True
                )
            pairs = zip(y, keras.tree.flatten(outputs), strict=True)
            return sum(criterion(own, out.astype(jnp.float32)).mean() for own, out in pairs) + sum(penalties), others

        @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
        def step(weights: Any, others: Any, moments: Any, x: Any, y: Any) -> Any:
            (loss, others), grads = jax.value_and_grad(loss_of, has_aux=True)(weights, others, x, y)
            updates, moments = rule.update(grads, moments, weights)
            return optax.apply_updates(weights, updates), others, moments, loss

        weights, others = self._variables()
        return step, (weights, others, jax.eval_shape(rule.init, weights), *self._batch(loop.rows))

    def train(self, loop: Loop, steps: int) -> None:
        x, y = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), self._batch(steps * loop.rows))
        moments = MOMENTS[loop.optimizer]
        optimizer = keras.optimizers.Adam() if moments == 2 else keras.optimizers.SGD(1e-6, momentum=0.9 * moments)
        with self._in_precision(loop.precision.name):
            self.model.compile(optimizer, _one([self._criterion()[0]] * len(y)))
            self.model.fit(_one(x), _one(y), loop.rows, verbose=0)

    def _variables(self) -> list[list[Any]]:
        groups = self.model.trainable_variables, self.model.non_trainable_variables
        return [[jax.ShapeDtypeStruct(tuple(each.shape), each.dtype) for each in group] for group in groups]

    def held(self, loop: Loop) -> Footprint:
        trained, others = (sum(map(nbytes, group)) for group in self._variables())
        batch = sum(math.prod(a.shape) * a.dtype.itemsize for part in self._batch(loop.rows) for a in part)
        return Footprint(
            weights=trained + others,
            gradients=trained * bool(loop.micro_batch),
            optimizer=MOMENTS[loop.optimizer] * trained,
            batch=batch,
            reserve=_PREFETCHED * batch,
        )

    @contextlib.contextmanager
    def _in_precision(self, precision: str) -> Iterator[None]:
        is_own = _POLICIES.get(precision) == _POLICIES.get(self.precision)
        before = [(layer, layer.dtype_policy) for layer in self.model._flatten_layers() if not is_own]
        try:
            for layer, policy in before:
                if policy.name in ("float32", *_POLICIES.values()):
                    layer.dtype_policy = _POLICIES.get(precision, "float32")
            yield
        finally:
            for layer, policy in before:
                layer.dtype_policy = policy


def _one(inputs: list[Any]) -> Any:
    return inputs[0] if len(inputs) == 1 else inputs


def _inputs(name: str, model: Any, given: Sequence[Input]) -> list[Input]:
    """A model that starts with `keras.Input` knows its own."""
    own = [(tuple(each.shape[1:]), each.dtype) for each in getattr(model, "inputs", None) or []]
    if not given and (not own or any(None in shape for shape, _ in own)):
        raise HandgradError(
            f"{name} does not fix the shape of its input; give that of one sample, as in --input 28x28x1"
        )
    kinds = [kind for _, kind in own] + ["float32"] * len(given)
    return [(shape, kind or usual) for (shape, kind), usual in zip(given, kinds, strict=False)] or own
