import functools
import pickle
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import handgrad
from handgrad.backends.layers.in_jax import on_engine
from handgrad_native.blocks import Limits
from plain_layers import SIZES, assert_close, built, drawn, expected
from project import TESTS
from stand_in import StandIn
from support import exhaustive, python, sampled

pytestmark = pytest.mark.usefixtures("unoptimized_xla")
on_gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)
TRITON, WMMA = ("triton", "bf16", 2e-2), ("wmma", "fp16", 3e-3)


def here_and_on_gpu(backend):
    return pytest.mark.parametrize(("backend", "precision", "bound"), [(backend, None, 1e-5), on_gpu(*TRITON)])


COMPILED = here_and_on_gpu("cpp")
layer_fn = functools.cache(handgrad.layer_fn)


def results(apply, params, arguments, dout):
    out, pull_back = jax.vjp(lambda params, x: apply(params, x, *arguments[1:]), params, arguments[0])
    grads, dx = pull_back(jnp.asarray(dout, out.dtype))
    return {"out": out, "x": dx, **grads}


def assert_agrees(layer, apply, bound, leading=(3, 7), scale=1):
    params, arguments, dout = drawn(layer, leading)
    got = jax.jit(functools.partial(results, apply))(params, arguments, dout * scale)
    assert_close(got, expected(layer, params, arguments, dout * scale), bound)
    assert all(array.dtype == jnp.float32 for array in got.values())


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("backend", ["jax", "numpy"])
def test_each_layer_is_its_formula(name, backend):
    assert_agrees(layer := built(name), layer_fn(layer, backend, device="cpu"), 1e-5)


@pytest.mark.parametrize(("backend", "precision", "bound"), [("cpp", None, 1e-5), on_gpu(*TRITON), on_gpu(*WMMA)])
@pytest.mark.parametrize("name", ["swiglu", "linear_cross_entropy"])
@pytest.mark.exhaustive
def test_each_layer_is_its_formula_when_compiled(name, backend, precision, bound):
    assert_agrees(layer := built(name), layer_fn(layer, backend, precision), bound, (3, 101))


@sampled("lora", names=["lora", "layer_norm", "linear_cross_entropy"])
def test_triton_in_the_interpreter(name):
    assert_agrees(layer := built(name), layer_fn(layer, "triton", "bf16", "cpu"), 2e-2, (3, 50))


@sampled(names=["linear_cross_entropy"])
def test_wmma_on_the_stand_in(name):
    assert_agrees(layer := built(name), on_engine(StandIn(layer, Limits(80, 4, 166_912))), 3e-3, (3, 50))


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_fp16_holds_a_gradient_of_any_size(scale):
    assert_agrees(layer := built("swiglu"), layer_fn(layer, "jax", "fp16"), 3e-3, scale=scale)


@COMPILED
def test_any_leading_axes(backend, precision, bound):
    apply = layer_fn(layer := built("swiglu"), backend, precision)
    for leading in [(), (1,), (2, 1, 3), (0, 4)]:
        assert_agrees(layer, apply, bound, leading)


@pytest.mark.parametrize(("backend", "precision"), [("cpp", None), ("jax", "bf16")])
def test_the_result_has_the_type_of_x(backend, precision):
    params, (x,), dout = drawn(layer := built("swiglu"))
    got = results(layer_fn(layer, backend, precision), params, [x := x.astype(jnp.bfloat16)], dout)
    assert {name for name, array in got.items() if array.dtype == jnp.bfloat16} == {"out", "x"}
    assert_close(got, expected(layer, params, [x], dout), 2e-2)


def passes_in(function, *arguments):
    """Returns the outputs of each of our passes that is left once JAX has dropped dead code."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    jaxpr, _ = jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))

    def found(jaxpr):
        for equation in jaxpr.eqns:
            if "step" in equation.params:
                yield {name.strip() for name in equation.params["step"].outputs}
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from found(inner)

    return list(found(jaxpr))


def test_no_work_is_done_for_what_nobody_asked_for():
    params, (x,), _ = drawn(layer := built("swiglu"))
    apply = layer_fn(layer, "numpy")

    def loss(params, x, apply=apply):
        return (apply(params, x) ** 2).sum()

    assert passes_in(apply, params, x) == [{"out"}]
    assert passes_in(jax.grad(loss, 1), params, x) == [{"out", "saved 0", "saved 2", "saved 3"}, {"x"}]
    of_one = jax.grad(lambda w: loss(params | {"w_down": w}, x))
    assert passes_in(of_one, params["w_down"]) == [{"out", "saved 4"}, {"w_down"}]
    assert passes_in(lambda: jax.grad(loss, (0, 1))(params, x)[1])[1] == {"x"}
    assert passes_in(jax.grad(functools.partial(loss, apply=jax.checkpoint(apply))), params, x)[0] == {"out"}


def test_a_frozen_weight_is_a_constant():
    params, (x,), _ = drawn(layer := built("lora"))
    gradient = jax.grad(lambda params: layer_fn(layer, "jax")(params, x).sum())
    assert not gradient(params)["w"].any()
    assert passes_in(gradient, params)[1] == {"a", "b"}


@here_and_on_gpu("jax")
def test_vmap_scan_and_remat(backend, precision, bound):
    params, (x,), dout = drawn(layer := built("swiglu"))
    apply, right = layer_fn(layer, backend, precision), expected(layer, params, [x], dout)
    mapped = jax.vmap(jax.vmap(apply, (None, 0)), (None, 1), 1)
    assert_close(results(mapped, params, [x], dout), right, bound)
    assert "scan" not in str(jax.make_jaxpr(functools.partial(results, mapped))(params, [x], dout))

    each = jax.vmap(functools.partial(results, apply), (None, 0, 0))(params, [x], dout)
    assert_close({name: grads[1] for name, grads in each.items()}, expected(layer, params, [x[1]], dout[1]), bound)

    stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), params, other := layer.random_parameters(1))
    ensemble = results(jax.vmap(apply, (0, None)), stack, [x], np.stack([dout, 0 * dout]))
    assert_close({name: a if name == "x" else a[0] for name, a in ensemble.items()}, right, bound)

    def scanned(stack, x):
        return jax.lax.scan(jax.checkpoint(lambda x, params: (apply(params, x), None)), x, stack)[0]

    second = expected(layer, other, [right["out"]], dout)
    got, first = results(scanned, stack, [x], dout), expected(layer, params, [x], second["x"])
    assert_close(got, {"out": second["out"], "x": first["x"], "g": np.stack([first["g"], second["g"]])}, 2 * bound)


@here_and_on_gpu("numpy")
def test_what_cannot_be_done_is_refused(backend, precision, bound):
    params, (x,), _ = drawn(layer := built("swiglu"))
    apply = functools.partial(layer_fn(layer, backend, precision), params)
    for forward_mode in (lambda: jax.jvp(apply, (x,), (x,)), lambda: jax.jit(jax.jacfwd(apply))(x)):
        with pytest.raises(handgrad.HandgradError, match=r'no forward mode .* backend="jax"'):
            forward_mode()
    with pytest.raises(handgrad.HandgradError, match=r'no second derivative .* backend="jax"'):
        jax.grad(lambda x: jax.grad(lambda x: apply(x).sum())(x).sum())(x)


def test_the_jax_back_end_has_forward_mode_and_second_derivatives():
    params, (x,), _ = drawn(layer := built("rms_norm", 4), (2,))
    ours = functools.partial(layer_fn(layer, "jax", device="cpu"), params)

    def plain(x):
        return x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-6) * params["g"][None]

    for transform in (jax.jacfwd, lambda f: jax.hessian(lambda x: (f(x) ** 3).sum())):
        assert_close({"": jax.jit(transform(ours))(x)}, {"": np.asarray(jax.jit(transform(plain))(x))}, 1e-4)


def test_the_loss_never_holds_a_score_for_every_row_and_class():
    layer, rows = handgrad.layer("linear_cross_entropy", n=16, classes=4096), 4096
    x, labels = jax.ShapeDtypeStruct((rows, 16), np.float32), jax.ShapeDtypeStruct((rows,), np.int32)
    step = jax.jit(jax.value_and_grad(layer_fn(layer, "jax"), (0, 1))).lower(layer.init(), x, labels).compile()
    assert step.memory_analysis().temp_size_in_bytes < rows * 4096 * 4 / 4


def test_labels():
    params, (x, labels), _ = drawn(layer := built("linear_cross_entropy"))
    step = jax.jit(jax.value_and_grad(apply := layer_fn(layer, "jax")))
    loss, grads = step(params, x, np.full_like(labels, -100))
    assert loss == 0 and not grads["w"].any()
    assert apply(params, x, (labels % 70).astype(np.uint8)) == apply(params, x, labels % 70)
    labels[0, 0] = 70
    assert all(np.isnan(array).all() for array in jax.tree.leaves(step(params, x, labels)))
    with pytest.raises(handgrad.HandgradError, match=r"labels holds 70, .* 0 to 69, and -100"):
        apply(params, x, labels)


@pytest.mark.parametrize(
    "where",
    [("jax",), ("cpp",), ("triton", "bf16", "cpu"), on_gpu(("triton", "bf16", "gpu"))],
    ids=lambda where: "-".join(where),
)
def test_nan_in_an_ignored_row_leaves_the_loss_alone(where):
    params, (x, labels), _ = drawn(layer := built("linear_cross_entropy"))
    labels[0, 1], apply = -100, layer_fn(layer, *where)
    clean = apply(params, x, labels)
    x[0, 1] = np.nan
    assert apply(params, x, labels) == clean


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda p, x: (p, x[..., 1:]), r"x has shape \[3, 7, 31\], and swiglu needs \[..., 32\]"),
        (lambda p, x: (p | {"g": p["g"][1:]}, x), r"g has shape \[31\]"),
        (lambda p, x: ({}, x), "needs g, w_gate"),
        (lambda p, x: (p, x.astype(int)), "x must hold floating"),
        (lambda p, x: (p, x.tolist()), "not list"),
        (lambda p, x: (p, x, x[..., 0].astype(int)), "no labels"),
    ],
)
def test_wrong_arguments(change, words):
    params, (x,), _ = drawn(layer := built("swiglu"))
    with pytest.raises(handgrad.HandgradError, match=words):
        layer_fn(layer, "jax")(*change(params, x))


SHARDED = """
import jax, numpy as np, handgrad
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from plain_layers import assert_close, built, drawn, expected

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
for name, backend in [("swiglu", "cpp"), ("linear_cross_entropy", "cpp")]:
    params, arguments, dout = drawn(layer := built(name), (4, 150))
    apply, right = handgrad.layer_fn(layer, backend), expected(layer, params, arguments, dout)

    def by_hand(params, *arguments):
        if layer.target != "labels":
            return apply(params, *arguments)
        count = (arguments[1] != -100).sum()
        return jax.lax.psum(apply(params, *arguments) * count, ("a", "b")) / jax.lax.psum(count, ("a", "b"))

    for how in ("auto", "explicit", "manual", "explicit vmap", "auto vmap")[: 3 if layer.target == "labels" else 5]:
        mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit if "explicit" in how else AxisType.Auto,) * 2)
        rows, function = P("a", "b"), jax.vmap(apply, (None, 0)) if "vmap" in how else apply
        if how == "manual":
            specs = {"in_specs": (P(), *[rows] * len(arguments)), "out_specs": rows if dout.ndim else P()}
            function = jax.shard_map(by_hand, mesh=mesh, **specs)

        def results(params, arguments, dout):
            out, pull_back = jax.vjp(lambda params, x: function(params, x, *arguments[1:]), params, arguments[0])
            grads, dx = pull_back(dout)
            return {"out": out, "x": dx, **grads}

        places = [NamedSharding(mesh, spec) for spec in (P(), rows, rows if dout.ndim else P())]
        given = list(map(jax.device_put, (params, arguments, dout), places))
        compiled = jax.jit(results).lower(*given).compile()
        assert_close(got := compiled(*given), right)
        assert got["x"].addressable_shards[0].data.shape == (2, 75, 32), (name, how)
        text = compiled.as_text()
        assert "all-reduce" in text and not any(op in text for op in ("all-gather", "all-to-all", "permute")), how
"""


@pytest.mark.exhaustive
def test_sharded_rows_are_never_gathered():
    run = python("-c", textwrap.dedent(SHARDED), cwd=TESTS)
    assert run.returncode == 0, run.stderr


def test_each_key_gives_starting_parameters_of_its_own():
    apply, keys = layer_fn(built("swiglu")), jax.random.split(jax.random.key(0))
    stacked = jax.jit(jax.vmap(apply.init))(keys)
    assert (stacked["g"] == 1).all() and (stacked["w_up"][0] != stacked["w_up"][1]).all()
    assert (apply.init(keys[1])["w_up"] == stacked["w_up"][1]).all()


@pytest.mark.parametrize("library", [exhaustive("flax"), "equinox"])
def test_it_trains_inside_a_library_of_modules(library):
    apply, (_, (x,), y) = layer_fn(layer := built("swiglu"), "cpp"), drawn(built("swiglu"), (16,))
    if library == "flax":
        import flax.linen as nn
        import flax.nnx

        class Block(nn.Module):
            @nn.compact
            def __call__(self, x):
                return apply(self.param("block", apply.init), nn.Dense(32)(x))

        model, forward = Block().init(jax.random.key(0), x), Block().apply
        variables = {name: flax.nnx.Param(jax.numpy.asarray(array)) for name, array in layer.init().items()}
        assert (apply(variables, x) == apply(layer.init(), x)).all()
    else:
        import equinox as eqx

        class Block(eqx.Module):
            below: eqx.nn.Linear
            params: dict

            def __call__(self, row):
                return apply(self.params, self.below(row))

        model = Block(eqx.nn.Linear(32, 32, key=jax.random.key(0)), layer.init())

        def forward(model, x):
            return jax.vmap(model)(x)

    step, losses = jax.jit(jax.value_and_grad(lambda model: ((forward(model, x) - y) ** 2).mean())), []
    for _ in range(30):
        loss, grads = step(model)
        model, losses = optax.apply_updates(model, jax.tree.map(lambda grad: -0.3 * grad, grads)), [*losses, loss]
    assert all(grad.any() for grad in jax.tree.leaves(grads))
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("name", ["linear_cross_entropy", *(exhaustive(name) for name in ("swiglu", "lora"))])
@pytest.mark.parametrize(
    ("backend", "precision", "device", "bound"),
    [("cpp", None, None, 1e-5), ("triton", "bf16", "cpu", 2e-2), on_gpu("triton", "bf16", "gpu", 2e-2)],
)
def test_a_call_with_no_gradient_gives_the_formulas_result(name, backend, precision, device, bound):
    params, arguments, dout = drawn(layer := built(name))
    out = handgrad.layer_fn(layer, backend, precision, device)(params, *arguments)
    assert_close({"out": out}, {"out": expected(layer, params, arguments, dout)["out"]}, bound)


def test_the_function_can_be_pickled_and_equals_another_of_the_same_options():
    params, arguments, _ = drawn(built("swiglu"))
    one, two = (handgrad.layer_fn(built("swiglu")) for _ in range(2))
    copy = pickle.loads(pickle.dumps(one))
    assert one == two == copy != handgrad.layer_fn(built("swiglu"), precision="bf16") and hash(one) == hash(copy)
    np.testing.assert_array_equal(copy(params, *arguments), one(params, *arguments))


class Sevens(handgrad.Layer):
    def shapes(self, n):
        return {"g": (n,)}

    def init(self, seed=0):
        return {"g": [7] * self.n}

    def predict(self, f, p, x):
        return x * p["g"]

    def forward(self, ops, p, x):
        return x * p["g"], None

    def backward(self, ops, p, x, saved, dout):
        return dout * p["g"], {"g": ops.column_sum(dout * x)}


def test_a_pickled_function_keeps_the_init_of_its_class():
    copy = pickle.loads(pickle.dumps(handgrad.layer_fn(handgrad.layer(Sevens, n=3))))
    assert copy.init(jax.random.key(0))["g"].tolist() == [7, 7, 7]
