"""Trains a small transformer on the bytes of any text file, once with plain JAX blocks and once with handgrad's.

    python examples/transformer.py README.md

Both runs start from the same weights and see the same batches, and both take their attention from JAX.
"""

import argparse
import functools
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import handgrad

ON_GPU = jax.default_backend() == "gpu"
DTYPE = jnp.bfloat16 if ON_GPU else jnp.float32  # of the activations. The weights stay in float32
HEAD = 64  # the width of one head of attention


def plain_norm(p, x):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * p["g"][None, None]).astype(DTYPE)


def plain_swiglu(p, x):
    u, (gate, up, down) = plain_norm(p, x), (p[name].astype(DTYPE) for name in ("w_gate", "w_up", "w_down"))
    return x + (jax.nn.silu(u @ gate) * (u @ up)) @ down


def plain_head(p, x, labels):
    scores = (x @ p["w"].astype(DTYPE)).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


def attention(p, x):
    qkv = (x @ p["qkv"].astype(DTYPE)).reshape(*x.shape[:2], 3, -1, HEAD)
    heads = jax.nn.dot_product_attention(
        *jnp.unstack(qkv, axis=2), is_causal=True, implementation="cudnn" if ON_GPU else None
    )
    return heads.reshape(x.shape) @ p["out"].astype(DTYPE)


def loss(blocks, params, text):
    norm, swiglu, head = blocks
    x = (params["bytes"][text[:, :-1]] + params["places"][None]).astype(DTYPE)
    for p in params["blocks"]:
        x = swiglu(p["swiglu"], x + attention(p, norm(p["norm"], x)))
    return head(params["head"], norm(params["norm"], x), text[:, 1:])


def first_params(layers, options):
    (norm, swiglu, head), n, random = layers, options.width, np.random.default_rng(0)

    def normal(rows, columns, size=n**-0.5):
        return size * random.standard_normal((rows, columns), np.float32)

    blocks = [
        {"norm": norm.init(), "qkv": normal(n, 3 * n), "out": normal(n, n), "swiglu": swiglu.init(seed)}
        for seed in range(options.depth)
    ]
    embeddings = {"bytes": normal(256, n, 1), "places": normal(options.context, n, 0.3)}
    return embeddings | {"blocks": blocks, "norm": norm.init(), "head": head.init(options.depth)}


def train(blocks, params, data, options):
    """Returns the mean loss of each of ten rounds of steps, and the tokens a second in the median round."""
    optimizer, steps = optax.adamw(1e-3), max(options.steps // 10, 1)

    @functools.partial(jax.jit, donate_argnums=0)
    def one_round(state, data, key):
        def step(state, starts):
            text = data[starts[:, None] + jnp.arange(options.context + 1)[None]].astype(jnp.int32)
            value, grads = jax.value_and_grad(loss, 1)(blocks, state[0], text)
            updates, moments = optimizer.update(grads, state[1], state[0])
            return (optax.apply_updates(state[0], updates), moments), value

        starts = jax.random.randint(key, (steps, options.batch), 0, len(data) - options.context)
        state, values = jax.lax.scan(step, state, starts)
        return state, values.mean()

    state, losses, seconds = jax.device_put((params, optimizer.init(params))), [], []
    for key in jax.random.split(jax.random.key(0), 10):
        start = time.perf_counter()
        state, value = one_round(state, data, key)
        losses.append(float(value))
        seconds.append(time.perf_counter() - start)
    return losses, steps * options.batch * options.context / np.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--backend", default="triton" if ON_GPU else "cpp")
    sizes = {"width": (64, 256), "depth": (2, 4), "context": (64, 256), "batch": (16, 128), "steps": (200, 500)}
    for name, defaults in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=defaults[ON_GPU], help="default: %(default)s")
    options = parser.parse_args()
    if min(vars(options)[name] for name in sizes) < 1 or options.width % HEAD:
        parser.error(f"every size must be at least 1, and --width must be a multiple of {HEAD}")
    if not options.file.is_file() or options.file.stat().st_size <= options.context:
        parser.error(f"{options.file} must be a file of more than {options.context} bytes")
    data = jnp.asarray(np.fromfile(options.file, np.uint8))

    layers = (
        handgrad.layer("rms_norm", n=options.width),
        handgrad.layer("swiglu", n=options.width),
        handgrad.layer("linear_cross_entropy", n=options.width, classes=256),
    )
    ours = [handgrad.layer_fn(layer, options.backend, "bf16" if ON_GPU else "fp32") for layer in layers]

    speeds = []
    for name, blocks in (("plain", (plain_norm, plain_swiglu, plain_head)), ("handgrad", ours)):
        losses, speed = train(blocks, first_params(layers, options), data, options)
        print(f"{name:8}  losses {' '.join(f'{value:.3f}' for value in losses)}  {speed:,.0f} tokens a second")
        speeds.append(speed)
    print(f"With handgrad's blocks it runs {speeds[1] / speeds[0]:.2f} times as many tokens a second.")


if __name__ == "__main__":
    main()
