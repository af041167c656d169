"""The step that `fit` takes for a Keras 3 model on JAX. The model's weights and state are left as they are."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import keras
import numpy as np

from handgrad.errors import HandgradError
from handgrad.vram.footprint import Footprint
from handgrad.vram.jax_loop import XlaModel
from handgrad.vram.jaxpr_bound import nbytes
from handgrad.vram.loop import Input, Loop, required_arguments, untraceable

_POLICIES = {"fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


class _Wrapper(keras.Model):
    """It is compiled in place of the user's model, whose weights it shares."""

    def __init__(self, model: Any) -> None:
        super().__init__(autocast=False)
        self.model, self.built = model, True

    def call(self, x: Any, training: bool = False) -> Any:
        """The inputs and the outputs are lists, where the model may have dicts."""
        inputs, form = keras.tree.flatten(x), getattr(self.model, "_inputs_struct", None)
        packed = _one(inputs) if form is None else keras.tree.pack_sequence_as(form, inputs)
        return _one(keras.tree.flatten(self.model(packed, training=training)))


class KerasModel(XlaModel):
    backend, way = "jax", "Keras on JAX"

    def __init__(
        self, name: str, model: Any, inputs: Sequence[Input], loss: str | Callable[..., Any] | None, batch: int
    ) -> None:
        if (backend := keras.backend.backend()) != "jax":
            raise HandgradError(f"Keras is running on {backend}; set KERAS_BACKEND=jax before Python imports it")
        super().__init__(name, batch)
        self.inputs, self._loss = _inputs(name, model, inputs), loss or getattr(model, "loss", None) or "cross_entropy"
        own = getattr(model, "optimizer", None) or keras.optimizers.Adam()
        self._metrics = getattr(getattr(model, "_compile_metrics", None), "_user_metrics", None)
        self.model = model = _to_build(model)
        try:  # a call on symbols builds a model that has no weights yet
            with warnings.catch_warnings(action="ignore"):
                outputs = _Wrapper(model).call([keras.KerasTensor((batch, *s), kind) for s, kind in self.inputs])
        except Exception as error:
            raise untraceable(name, error, None, [(batch, *shape) for shape, _ in self.inputs]) from None
        self._outputs = [tuple(output.shape[1:]) for output in keras.tree.flatten(outputs)]
        if not model.trainable_variables:
            raise HandgradError(f"{name} has no parameter to train")
        self.parameters = model.count_params()
        policies = {layer.dtype_policy.name for layer in model._flatten_layers()}
        self.precision = next((own for own, policy in _POLICIES.items() if policy in policies), "fp32")
        self._own_optimizer = own = getattr(own, "inner_optimizer", own)
        kind = type(own).__name__.lower()
        self.optimizer = "momentum" if kind == "sgd" and own.momentum else kind
        self._abstract = functools.cache(self._without_values)

    def _compiled(self, optimizer_name: str, precision: str) -> Any:
        if optimizer_name == self.optimizer:
            with mock.patch.dict(vars(self._own_optimizer), _learning_rate=None):  # a schedule may have no config
                optimizer = type(self._own_optimizer).from_config(self._own_optimizer.get_config())
        elif optimizer_name == "momentum":
            optimizer = keras.optimizers.SGD(momentum=0.9)
        else:
            optimizer = keras.optimizers.get(optimizer_name)
        trainer = _Wrapper(self.model)
        trainer.compile(
            keras.optimizers.LossScaleOptimizer(optimizer) if precision == "fp16" else optimizer,
            _one([self._criterion()] * len(self._outputs)),
            metrics=self._metrics if len(self._outputs) == 1 else None,
            auto_scale_loss=False,
        )
        return trainer

    def _without_values(self, optimizer_name: str, precision: str) -> tuple[Any, tuple[Any, ...]]:
        """The step, and the shapes of its state. The optimizer's is made within a trace, and so takes no memory."""
        try:
            trainer = self._compiled(optimizer_name, precision)
            jax.eval_shape(lambda: trainer.optimizer.build(trainer.trainable_variables))
            trainer._symbolic_build(data_batch=self._batch(self.batch))
        except Exception as error:
            raise untraceable(self.name, error, None, [(self.batch, *shape) for shape, _ in self.inputs]) from None
        weights = trainer.trainable_variables, trainer.non_trainable_variables
        groups = *weights, trainer.optimizer.variables, trainer.metrics_variables
        return trainer.train_step, tuple([jax.ShapeDtypeStruct(v.shape, v.dtype) for v in group] for group in groups)

    def _criterion(self) -> Callable[..., Any]:
        """The loss of (targets, outputs)."""
        ours = {"cross_entropy": "sparse_categorical_crossentropy", "squared": "mean_squared_error"}
        first = keras.tree.flatten(self._loss)[0]
        loss = keras.losses.get(ours.get(first, first) if isinstance(first, str) else first)
        return (lambda _, outputs: loss(outputs)) if required_arguments(loss) == 1 else loss

    @functools.cached_property
    def _takes_labels(self) -> bool:
        """A loss that takes labels refuses targets like the outputs. The rows are as many as no axis broadcasts to."""
        if callable(self._loss) and required_arguments(self._loss) == 1:
            return True  # they are the smallest targets
        like = jax.ShapeDtypeStruct((sum(self._outputs[0]) + 2, *self._outputs[0]), jnp.float32)
        try:
            jax.eval_shape(self._criterion(), like, like)
        except Exception:
            return True
        return False

    def _batch(self, rows: int) -> tuple[Any, Any]:
        takes_labels = self._takes_labels
        x = [jax.ShapeDtypeStruct((rows, *shape), jax.dtypes.canonicalize_dtype(kind)) for shape, kind in self.inputs]
        targets = [((rows, *s[:-1]), jnp.int32) if takes_labels else ((rows, *s), jnp.float32) for s in self._outputs]
        return _one(x), _one([jax.ShapeDtypeStruct(*form) for form in targets])

    def step(self, loop: Loop) -> tuple[Any, Sequence[Any]]:
        train_step, state = self._abstract(loop.optimizer, loop.precision.name)

        def step(state: Any, batch: Any) -> Any:
            with self._in_precision(loop.precision.name):
                return train_step(state, batch)

        return jax.jit(step, donate_argnums=0), (state, self._batch(loop.rows))

    def train(self, loop: Loop, steps: int) -> None:
        x, y = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), self._batch(steps * loop.rows))
        with self._in_precision(loop.precision.name):
            self._compiled(loop.optimizer, loop.precision.name).fit(x, y, loop.rows, verbose=0)

    def held(self, loop: Loop) -> Footprint:
        state = self._abstract(loop.optimizer, loop.precision.name)[1]
        trained, others, moments, _ = (sum(map(nbytes, group)) for group in state)
        batch = sum(map(nbytes, jax.tree.leaves(self._batch(loop.rows))))
        return Footprint(
            weights=trained + others,
            gradients=trained * bool(loop.micro_batch),
            optimizer=moments,
            batch=2 * batch,  # `fit` copies one ahead
            reserve=batch,  # and another may arrive before the step has ended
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


def _to_build(model: Any) -> Any:
    """A Sequential model that has no shapes yet is copied, so that it may still get others. A subclass cannot be."""

    def copied(layer: Any) -> Any:
        return layer if layer.built else type(layer).from_config(layer.get_config())

    if type(model) is keras.Sequential and not model.built:
        with contextlib.suppress(NotImplementedError, TypeError):  # a layer of the user's may have no config
            return keras.Sequential([copied(layer) for layer in model.layers])
    return model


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
