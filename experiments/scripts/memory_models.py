"""The models that measure_models.py measures, each as `handgrad memory` takes it. This file is no script.

The libraries are imported by name, since each model needs only one of them and none is a dependency of handgrad.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

WORDS = 20_000


def lenet() -> Any:
    from torch import nn

    features = [layer for pair in ((1, 6), (6, 16)) for layer in (nn.Conv2d(*pair, 5), nn.Tanh(), nn.AvgPool2d(2))]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(400, 120), nn.Tanh(), nn.Linear(120, 10))


def small_unet() -> Any:
    import torch
    from torch import nn

    class Level(nn.Module):
        def __init__(self, width: int, depth: int) -> None:
            super().__init__()
            down = nn.MaxPool2d(2), nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU()
            deeper = [Level(2 * width, depth - 1)] if depth else []
            self.below = nn.Sequential(*down, *deeper, nn.ConvTranspose2d(2 * width, width, 2, 2))
            self.join = nn.Conv2d(2 * width, width, 3, padding=1)

        def forward(self, x: Any) -> Any:
            return self.join(torch.cat([x, self.below(x)], 1)).relu()

    return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), Level(32, 2), nn.Conv2d(32, 4, 1))


def mobilenet() -> Any:
    return import_module("torchvision.models").mobilenet_v2()


def vgg() -> Any:
    return import_module("torchvision.models").vgg16()


def convnext() -> Any:
    return import_module("timm").create_model("convnext_tiny")


def vit() -> Any:
    return import_module("timm").create_model("vit_small_patch16_224")


def gpt2() -> Any:
    library = import_module("transformers")
    return library.GPT2LMHeadModel(library.GPT2Config(n_layer=6, use_cache=False))


def bert() -> Any:
    library = import_module("transformers")
    return library.BertForSequenceClassification(library.BertConfig(num_hidden_layers=6))


def encoder() -> Any:
    from torch import nn

    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 4)
    return nn.Sequential(nn.Embedding(WORDS, 512), layers, nn.Linear(512, WORDS))


def lstm() -> Any:
    from torch import nn

    return nn.LSTM(256, 512, 2, batch_first=True)


def gru() -> Any:
    from torch import nn

    return nn.GRU(128, 384, 3, bidirectional=True, batch_first=True)


def embeddings() -> Any:
    from torch import nn

    return nn.Sequential(
        nn.Embedding(1_000_000, 64), nn.Flatten(), nn.Linear(26 * 64, 512), nn.ReLU(), nn.Linear(512, 2)
    )


def keras_convnet() -> Any:
    keras = import_module("keras")
    layers = [keras.Input((32, 32, 3))]
    for width in (32, 64, 128):
        layers += [keras.layers.Conv2D(width, 3, padding="same"), keras.layers.BatchNormalization()]
        layers += [keras.layers.ReLU(), keras.layers.MaxPooling2D()]
    return keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(10, activation="softmax")])


def _keras_text(body: Callable[[Any, Any], Any]) -> Any:
    keras = import_module("keras")
    words = keras.Input((256,), dtype="int32")
    hidden = body(keras.layers, keras.layers.Embedding(WORDS, 256)(words))
    return keras.Model(words, keras.layers.Dense(2, activation="softmax")(hidden))


def keras_attention() -> Any:
    def body(layers: Any, x: Any) -> Any:
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
            x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, activation="gelu")(x)))
        return layers.GlobalAveragePooling1D()(x)

    return _keras_text(body)


def keras_lstm() -> Any:
    return _keras_text(lambda layers, x: layers.LSTM(256)(x))


def keras_bidirectional() -> Any:
    return _keras_text(lambda layers, x: layers.Bidirectional(layers.LSTM(128))(x))


def keras_gru() -> Any:
    return _keras_text(lambda layers, x: layers.GRU(256)(x))


def _flax_step(make: Callable[[Any, Any], list[Any]], shape: tuple[int, ...], kind: str, precision: str) -> Any:
    import jax
    import jax.numpy as jnp
    import optax
    from flax import linen

    model, rule = linen.Sequential(make(linen, precision)), optax.adam(1e-3)
    x, y = jnp.zeros(shape, kind), jnp.zeros(shape[0], "int32")

    def step(params: Any, moments: Any, x: Any, y: Any) -> Any:
        def loss(params: Any) -> Any:
            return optax.softmax_cross_entropy_with_integer_labels(jnp.float32(model.apply(params, x)), y).mean()

        value, grads = jax.value_and_grad(loss)(params)
        updates, moments = rule.update(grads, moments)
        return optax.apply_updates(params, updates), moments, value

    params = model.init(jax.random.key(0), x)
    return jax.jit(step, donate_argnums=(0, 1)), (params, rule.init(params), x, y)


def _convnet(nn: Any, dtype: str) -> list[Any]:
    stages = [layer for width in (64, 128, 256) for layer in (nn.Conv(width, (3, 3), 2, dtype=dtype), nn.relu)]
    return [*stages, lambda x: x.mean((1, 2)), nn.Dense(100, dtype=dtype)]


def _attention(nn: Any, dtype: str) -> list[Any]:
    def block() -> list[Any]:
        return [nn.MultiHeadDotProductAttention(4, dtype=dtype), nn.LayerNorm(dtype=dtype), nn.Dense(256, dtype=dtype)]

    return [nn.Embed(WORDS, 256, dtype=dtype), *block(), *block(), lambda x: x.mean(1), nn.Dense(2, dtype=dtype)]


def jax_convnet() -> Any:
    return _flax_step(_convnet, (2, 128, 128, 3), "float32", "float32")


def jax_convnet_bf16() -> Any:
    return _flax_step(_convnet, (2, 128, 128, 3), "float32", "bfloat16")


def jax_attention() -> Any:
    return _flax_step(_attention, (2, 512), "int32", "float32")


def jax_attention_bf16() -> Any:
    return _flax_step(_attention, (2, 512), "int32", "bfloat16")


def jax_gru() -> Any:
    def layers(nn: Any, dtype: str) -> list[Any]:
        return [nn.RNN(nn.GRUCell(512, dtype=dtype)), lambda x: x[:, -1], nn.Dense(10, dtype=dtype)]

    return _flax_step(layers, (2, 200, 128), "float32", "float32")
