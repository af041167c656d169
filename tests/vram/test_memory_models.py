"""`handgrad memory` on a user's own PyTorch module, Keras model or JAX step."""

import contextlib
import dataclasses
import importlib
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import handgrad
from handgrad.bench.estimate.measuring import run_model
from handgrad.bench.estimate.models import Request
from handgrad.model import PRECISIONS
from handgrad.system.hardware.catalogue import gpu_named
from handgrad.vram import xla_absent
from handgrad.vram.amounts import MIB
from handgrad.vram.footprint import H100
from handgrad.vram.jax_kernels import OPAQUE_CALL, as_on_gpu
from handgrad.vram.loop import Loop
from handgrad.vram.torch_loop import changes, replay
from handgrad.vram.verdicts import Question
from support import cli, cli_in_process

needs_plugin = pytest.mark.skipif(not xla_absent.has_plugin(), reason="needs JAX's CUDA plug-in")


@pytest.fixture
def without_plugin(monkeypatch):
    monkeypatch.setattr(xla_absent, "has_plugin", lambda: False)


@pytest.fixture
def keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    with jax.numpy_rank_promotion("allow"):
        yield importlib.import_module("keras")


def footprint(model, shape, batch, precision="fp32", limits=H100, **options):
    loop = Loop(batch, "adam", PRECISIONS[precision], limits)
    return Request(model, batch, input_shape=shape, **options).open().footprint(loop)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("mnist-cnn", 34_826), ("cifar10-cnn", 122_570), ("resnet18", 11_689_512), ("resnet50", 25_557_032)],
)
def test_the_examples_have_their_published_sizes(name, parameters):
    assert Request(name).open().parameters == parameters


def test_each_remedy_has_the_figure_of_its_own_job():
    found = handgrad.memory("cifar10-cnn", batch=8192, vram="2.5GB")
    remedies = {remedy["technique"]: remedy for remedy in found.remedies}
    assert found.fits is False and {"batch", "precision", "accumulation"} <= set(remedies)
    at, past = (footprint("cifar10-cnn", None, found.largest_batch + more).total_bytes for more in (0, 1))
    assert remedies["batch"]["total_bytes"] == at <= found.budget_bytes < past
    assert remedies["precision"]["total_bytes"] == footprint("cifar10-cnn", None, 8192, "bf16").total_bytes
    assert all(remedy["fits"] == (remedy["total_bytes"] <= found.budget_bytes) for remedy in found.remedies)


@pytest.mark.parametrize(("card", "advised"), [("T4", ["fp16"]), ("GTX 1660", []), ("GTX 1060 6GB", [])])
def test_a_gpu_gets_the_advice_that_the_doctor_gives_it(card, advised):
    found = handgrad.memory(nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 2)), input_shape=8, batch=2**22, card=card)
    assert [each["change"][-4:] for each in found.remedies if each["technique"] == "precision"] == advised
    assert ("CUDA 12.6 build" in found.verdict) == ("1060" in card)


def test_a_convnet_needs_less_than_an_empty_gpu_would_give_it_and_stays_within_any_larger_cap():
    model, loop = Request("cifar10-cnn", 4096).open(), Loop(4096, "adam", PRECISIONS["fp32"])
    needed, steps = model.footprint(loop).reserved_bytes, list(changes(model.trace(loop), loop, steps=6))
    least, when_empty = replay(steps, 0).reserved_bytes, replay(steps).reserved_bytes
    assert least < 0.75 * when_empty and least < needed < when_empty
    assert all(replay(steps, cap).reserved_bytes <= cap for cap in np.linspace(needed, 2 * needed, 20))


def test_a_convnet_fits_whatever_workspace_cudnn_takes_for_its_first_convolution():
    """This job ran out of memory on an H100 with a reserve of 991 MiB."""
    model, loop = Request("cifar10-cnn", 2048).open(), Loop(2048, "adam", PRECISIONS["fp32"])
    needed, steps = model.footprint(loop).reserved_bytes, list(changes(model.trace(loop), loop))
    first = next(size for _, size, kind in steps if kind == "workspace")
    for workspace in range(32 * MIB, 256 * MIB, 16 * MIB):  # a larger one holds the largest tensor
        other = [(buffer, workspace if size == first else size, kind) for buffer, size, kind in steps]
        assert replay(other, needed).reserved_bytes <= needed


def test_a_transformer_does_not_count_on_emptying_the_cache():
    """On an H100, this job took 2,078 MiB with no cap, and ran out of memory with a reserve of 1,921 MiB."""
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 4)
    model = nn.Sequential(nn.Embedding(20_000, 512), layers, nn.Linear(512, 20_000))
    assert 2078 * MIB <= footprint(model, 256, 15, "fp16").reserved_bytes < 1.1 * 2078 * MIB


def test_a_model_with_no_cudnn_has_a_margin_too():
    """On an H100, this job took 1,434 MiB with no cap, and ran out of memory with a reserve of 1,430 MiB."""
    model = nn.Sequential(nn.Embedding(10**6, 64), nn.Flatten(), nn.Linear(26 * 64, 512), nn.ReLU(), nn.Linear(512, 2))
    assert 1434 * MIB <= footprint(model, 26, 4524).reserved_bytes < 1.1 * 1434 * MIB


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("middle", "is_exact"),
    [(nn.GELU(), True), (nn.Dropout(), True), (nn.LayerNorm(8), False), (nn.GRU(8, 8), False)],
    ids=str,
)
def test_only_a_perceptron_has_no_margin(middle, is_exact, precision):
    model = Request(nn.Sequential(nn.Linear(4, 8), middle), 16, input_shape=4).open()
    loop = Loop(16, "adam", PRECISIONS[precision])
    margin = model.footprint(loop).reserved_bytes - replay(changes(model.trace(loop), loop)).reserved_bytes
    assert margin == (0 if is_exact else 22 * MIB)


@pytest.mark.parametrize(
    ("hidden", "directions", "asked"),
    [(32, 1, 213237440), (32, 2, 426591040), (128, 1, 282976832), (128, 2, 566424640), (256, 2, 934979648)],
)
def test_an_lstm_under_jax_has_the_workspace_that_cudnn_asked_for_on_an_h100(hidden, directions, asked):
    x, state = jax.ShapeDtypeStruct((231, 256, 256), "float32"), jnp.zeros((directions, 231, hidden))

    def outputs(x):
        return jax.experimental.rnn.lstm(x, state, state, jnp.zeros(1), None, 256, hidden, 1, 0.0, directions == 2)

    with as_on_gpu(has_flash_attention=True):
        (call,) = jax.make_jaxpr(outputs)(x).eqns[-1].params["call_jaxpr"].eqns
    assert call.outvars[-1].aval.size == pytest.approx(4 * asked, rel=0.01)  # JAX makes a float32 for each byte


def test_a_loss_that_grows_with_the_square_of_the_batch_is_followed_to_other_batches():
    def contrastive(out):
        return (out @ out.T).logsumexp(1).mean()

    loop = Loop(20_000, "adam", PRECISIONS["fp32"])
    derived = Request(nn.Linear(8, 8), 16, input_shape=8, loss=contrastive).open().footprint(loop)
    assert derived == footprint(nn.Linear(8, 8), 8, 20_000, loss=contrastive) and derived.activations > 4 * 20_000**2


def test_the_module_is_left_as_it_is_and_frozen_weights_get_no_state():
    model = nn.Sequential(nn.Linear(512, 512).requires_grad_(False), nn.BatchNorm1d(512), nn.Linear(512, 512)).eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert footprint(model, 512, 2).optimizer == 12 * (512 * 512 + 3 * 512)
    assert not model.training and all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before)


def test_attention_keeps_its_scores_only_where_a_gpu_has_no_fused_kernel():
    def activations(width, precision, limits=H100):
        layer = nn.TransformerEncoderLayer(2 * width, 2, 32, batch_first=True)
        return footprint(nn.Sequential(nn.Embedding(50, 2 * width), layer), 4096, 2, precision, limits).activations

    scores = 2 * 2 * 4096**2
    assert (
        max(activations(16, "fp32"), activations(15, "bf16"), activations(16, "fp16", gpu_named("T4").limits)) < scores
    )
    assert min(activations(15, "fp32"), activations(16, "bf16", gpu_named("T4").limits)) > 4 * scores


class Causal(nn.Module):
    def __init__(self, is_stored):
        super().__init__()
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(256) if is_stored else None)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(256) if self.mask is None else self.mask
        return self.layers(x, mask)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_model_may_branch_on_values_that_no_input_decides(is_stored):
    """The encoder looks at its mask, and finds it causal."""
    assert footprint(Causal(is_stored), (256, 16), 2).activations < 2 * MIB


def test_lazy_layers_get_their_sizes_and_stay_lazy():
    model = nn.Sequential(nn.LazyConv2d(6, 5), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(10))
    found = footprint(model, (3, 8, 8), 4)
    assert found.optimizer >= 8 * 10 * 96 and model[3].has_uninitialized_params()


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_a_recurrent_network_keeps_its_gates_for_every_time_step(kind, gates):
    found = footprint(kind(8, 128, 2, batch_first=True), (500, 8), 64, loss="squared")
    assert found.activations > 2 * (gates + 1) * 4 * 500 * 64 * 128


@pytest.mark.parametrize(
    ("loss", "target_bytes"),
    [(None, 8), (nn.CrossEntropyLoss(), 8), (nn.MSELoss(), 256), (functional.binary_cross_entropy_with_logits, 256)],
)
def test_a_loss_gets_the_targets_that_it_takes(loss, target_bytes):
    assert footprint(nn.Linear(4, 64), 4, 64, loss=loss).batch == 64 * (16 + target_bytes)


MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(12, 3)

    def forward(self, x):
        {}
        return self.layer(x)

def build():
    return Net().to("cuda")
"""


@pytest.mark.parametrize(
    ("line", "arguments", "words"),
    [
        ("x = x / x.max().item()", ("--input", "12"), "model.py, line 11, in aten._local_scalar_dense"),
        ("x = x[x.sum(1) > 0]", ("--input", "12"), "it needs the values of a tensor"),
        ("x = x / torch.ones(12).mul_(x[0]).max().item()", ("--input", "12"), "it needs the values of a tensor"),
        ("pass", ("--input", "13"), "model.py, line 12, in aten.addmm"),
        ("pass", (), "needs the shape of one sample"),
    ],
)
def test_a_model_that_cannot_be_traced_is_told_its_operation_and_line(tmp_path, line, arguments, words):
    (tmp_path / "model.py").write_text(MODEL.format(line))
    done = cli_in_process("memory", f"{tmp_path}/model.py:build", *arguments)
    assert done.returncode == 2 and words in " ".join(done.stderr.split()) and "Traceback" not in done.stderr


def test_a_file_may_name_the_gpu_and_fix_its_batch(tmp_path):
    (tmp_path / "model.py").write_text(MODEL.format('x = x.view(5, 12) + torch.ones(12, device="cuda")'))
    answer = json.loads(
        cli_in_process("memory", f"{tmp_path}/model.py:build", "--input", "3x4", "--batch", "5", "--json").stdout
    )
    assert (answer["parameters"], answer["smallest_card_gb"], len(answer["curve"])) == (39, 2, 1)
    assert "only Net, build" in " ".join(cli_in_process("memory", f"{tmp_path}/model.py:make").stderr.split())


def step(weights, x, y):
    def loss(weights):
        return ((jnp.tanh(x @ weights["w1"]) @ weights["w2"] - y) ** 2).mean()

    return jax.tree.map(lambda w, grad: w - 0.1 * grad, weights, jax.grad(loss)(weights))


def step_arguments(batch):
    w1, w2, x, y = (
        jax.ShapeDtypeStruct(shape, np.float32) for shape in [(512, 4096), (4096, 8), (batch, 512), (batch, 8)]
    )
    return {"w1": w1, "w2": w2}, x, y


def test_a_jax_step_gets_a_labelled_bound_that_knows_its_batch_and_what_it_donates(without_plugin):
    plain, donating = (handgrad.memory(f, args=step_arguments(512)) for f in (step, jax.jit(step, donate_argnums=0)))
    assert (plain.method, plain.batch, plain.parameters, plain.optimizer) == ("upper bound", 512, 4096 * 520, None)
    assert plain.breakdown["batch"] == 4 * 512 * 520 and donating.tensor_bytes <= plain.tensor_bytes
    largest = plain.cards[0]["largest_batch"]
    assert largest > 512 and handgrad.memory(step, args=step_arguments(largest)).smallest_card_gb == 2


def test_a_jax_step_that_branches_on_a_value_is_told_its_line():
    def branching(weights, x):
        return weights if x.sum() > 0 else -weights

    line = branching.__code__.co_firstlineno + 1
    with pytest.raises(handgrad.HandgradError, match=f"test_memory_models.py, line {line}.*values of a tensor"):
        handgrad.memory(branching, args=(np.zeros(3), np.zeros((4, 3))))
    with pytest.raises(handgrad.HandgradError, match="needs example arguments"):
        handgrad.memory(branching)


def convnet(keras):
    layers = keras.layers
    features = [layers.Conv2D(32, 3, activation="relu"), layers.BatchNormalization(), layers.MaxPooling2D()]
    return keras.Sequential(
        [keras.Input((28, 28, 1)), *features, layers.Flatten(), layers.Dropout(0.5), layers.Dense(10)]
    )


def test_a_keras_model_gives_its_own_input_and_optimizer_and_is_left_as_it_is(keras, without_plugin):
    model = convnet(keras)
    model.compile("rmsprop", "categorical_crossentropy", metrics=["accuracy"])
    found = handgrad.memory(model, batch=8192)
    assert (found.parameters, found.optimizer, found.method) == (model.count_params(), "rmsprop", "upper bound")
    assert found.breakdown["optimizer"] == pytest.approx(4 * found.parameters, rel=0.02) and not model.optimizer.built
    assert found.breakdown["batch"] == 2 * 4 * 8192 * (28 * 28 + 10)
    assert found.breakdown["activations"] > 2 * 4 * 8192 * 26 * 26 * 32
    assert "accumulation" in [remedy["technique"] for remedy in found.remedies]
    assert {layer.dtype_policy.name for layer in model.layers} == {"float32"}


def test_a_keras_model_that_branches_on_a_value_is_told_its_line(keras):
    class Branching(keras.Model):
        def call(self, x):
            return x if keras.ops.sum(x) > 0 else -x

    line = Branching.call.__code__.co_firstlineno + 1
    with pytest.raises(handgrad.HandgradError, match=f"test_memory_models.py, line {line}.*values of a tensor"):
        handgrad.memory(Branching(), input_shape=3)


@pytest.mark.exhaustive
def test_measuring_takes_real_steps_of_a_keras_model(keras, without_plugin):
    model = Request(convnet(keras), 4).open()
    run_model(model, Loop(4, "adam", PRECISIONS["bf16"]), None, "cpu", None)
    assert np.any(model.model.layers[-1].bias.numpy())  # it starts as zeros


def test_keras_attention_keeps_its_scores_only_where_a_gpu_has_no_fused_kernel(keras, without_plugin):
    x = keras.Input((2048, 16))
    model = keras.Model(x, keras.layers.MultiHeadAttention(2, 8)(x, x))
    fused, plain = (
        footprint(model, None, 2, "fp16", limits, loss="squared").activations - H100.cublas_workspace
        for limits in (H100, gpu_named("T4").limits)
    )
    assert fused < 2 * 2 * 2048**2 < plain / 4


@pytest.mark.parametrize(("layer", "context"), [("GRU", 716), ("LSTM", 796)])
def test_a_recurrent_keras_model_gets_the_context_that_it_took_on_an_h100(keras, without_plugin, layer, context):
    model = keras.Sequential([keras.Input((5, 8)), getattr(keras.layers, layer)(8)])
    assert context * MIB <= footprint(model, None, 2, loss="squared").context < 1.1 * context * MIB


def test_the_stand_ins_for_cudnn_stay_out_of_the_steps_that_the_user_runs(without_plugin):
    @jax.jit
    def attend(scale, q):
        return jax.grad(lambda s: jax.nn.dot_product_attention(s * q, q, q, implementation="cudnn").sum())(scale)

    arguments = jnp.ones((), jnp.bfloat16), jnp.ones((2, 4, 2, 8), jnp.bfloat16)
    assert Request(attend, args=arguments).open().batch == 2
    with contextlib.suppress(RuntimeError):  # on a machine without cuDNN
        assert OPAQUE_CALL not in str(attend.trace(*arguments).jaxpr)


@pytest.mark.exhaustive
@needs_plugin
def test_xla_gives_a_figure_between_what_must_be_kept_and_the_bound(monkeypatch):
    loop, request = Loop(65_536, "adam", PRECISIONS["fp32"]), Request(step, args=step_arguments(65_536))
    compiled = (model := request.open()).footprint(loop)
    monkeypatch.setattr(xla_absent, "has_plugin", lambda: False)
    assert model.method == "XLA's compiler"
    assert 1024 * MIB <= compiled.activations < request.open().footprint(loop).activations


MEASURED = """
def convnet():
    from torch import nn
    layers = [nn.Conv2d(3, 48, 3), nn.BatchNorm2d(48), nn.ReLU(), nn.Conv2d(48, 96, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10))

def lstm():
    from torch import nn
    return nn.LSTM(64, 192, 3, batch_first=True)

def in_keras():
    import keras
    layers = [keras.layers.Conv2D(48, 3, activation="relu"), keras.layers.MaxPooling2D(), keras.layers.Flatten()]
    return keras.Sequential([keras.Input((32, 32, 3)), *layers, keras.layers.Dense(10, activation="softmax")])
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "shape"), [("convnet", "3x32x32"), ("lstm", "50x64"), ("in_keras", None)])
def test_a_model_runs_in_the_memory_that_it_is_said_to_need(monkeypatch, tmp_path, name, shape):
    monkeypatch.setenv("JAX_NUMPY_RANK_PROMOTION", "allow")  # JAX's default, which Keras needs
    (tmp_path / "model.py").write_text(MEASURED)
    arguments = ["--batch", 1024, *["--input", shape] * bool(shape), "--measure", "--json"]
    done = cli("memory", f"{tmp_path}/model.py:{name}", *arguments)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert 0 < found["measured"]["tensor_bytes"] <= found["reserved_bytes"]


def test_every_head_has_a_loss_in_whatever_order():
    class Heads(nn.Module):
        def __init__(self, *widths):
            super().__init__()
            self.heads = nn.ModuleList(nn.Linear(512, width) for width in widths)

        def forward(self, x):
            return {str(head.out_features): head(x) for head in self.heads}

    alone, first, last = (footprint(Heads(*w), (512,), 256).tensor_bytes for w in ([30_000], [30_000, 2], [2, 30_000]))
    assert first == pytest.approx(alone, rel=0.01) and last == pytest.approx(alone, rel=0.01)
    weighted = nn.CrossEntropyLoss(torch.ones(10))  # it suits only the first head
    assert handgrad.memory(Heads(10, 1), input_shape=(512,), loss=weighted).tensor_bytes > 0


def test_weights_in_16_bits_are_not_said_to_be_in_fp32():
    found = handgrad.memory(nn.Linear(64, 8).bfloat16(), input_shape=(64,))
    assert (found.precision, found.loop) == ("bf16", "a plain PyTorch loop on bf16 weights")


class Branches(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.small, self.large, self.pack = nn.Linear(64, 2), nn.Linear(64, 4096), pack

    def forward(self, x):
        return self.pack(self.small(x), self.large(x))


@pytest.mark.parametrize(
    "pack",
    [
        lambda a, b: (a, b.mean()),
        lambda a, b: {"classes": a.mean(), "boxes": b.mean()},
        lambda a, b: {"out": a, "aux": b},
        lambda a, b: {"loss": None, "logits": a, "aux_loss": b.mean()},
        dataclasses.make_dataclass("Outputs", ["first", "second"]),
    ],
)
def test_every_loss_and_head_trains_its_branch(pack):
    assert footprint(Branches(pack), 64, 2).optimizer == 12 * 65 * 4098


@pytest.mark.parametrize(
    ("card", "options", "words"),
    [
        ("GTX 1660", {"backend": "wmma"}, "cannot run: for wmma, it needs tensor cores"),
        ("MX130", {"backend": "cublas"}, "cannot run: no build"),
        ("T4", {"precision": "bf16"}, "fits; that GPU has no tensor cores for bf16"),
    ],
)
def test_a_gpu_gets_the_verdict_that_the_doctor_gives_it(card, options, words):
    assert handgrad.memory("784-256-10", card=card, **options).verdict.startswith(words)


def test_no_remedy_is_for_a_gpu_that_cannot_run_or_raises_the_batch():
    dead = handgrad.memory("784-4096-10", batch=2**17, card="GTX 750 Ti")
    assert dead.remedy_bytes > dead.budget_bytes
    model = Request("cifar10-cnn", 4400).open()
    needs = {
        rows: model.footprint(Loop(rows, "adam", PRECISIONS["fp32"])).total_bytes for rows in range(4000, 4400, 40)
    }
    rows = next(rows for rows in needs if needs.get(rows + 40, math.inf) < needs[rows])
    assert Question(model, Loop(rows, "adam", PRECISIONS["fp32"])).verdict(needs[rows + 40]).largest_batch < rows


def test_no_checkpointed_segment_starts_with_a_layer_that_works_in_place():
    layers = [layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(inplace=True))]
    found = handgrad.memory(nn.Sequential(*layers, nn.Linear(64, 2)), input_shape=64, batch=2**20)
    assert "checkpointing" in [remedy["technique"] for remedy in found.remedies]


def test_a_stack_between_other_layers_is_checkpointed_layer_by_layer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2)
    model = Request(nn.Sequential(nn.Embedding(9, 16), encoder, nn.Linear(16, 9)), input_shape=8).open()
    assert model.checkpointed == "each TransformerEncoderLayer"


def test_the_remedies_are_for_the_largest_named_gpu_that_is_too_small():
    cards = [word for name in ("RTX 4090", "GTX 1650", "RTX 3070") for word in ("--card", name)]
    done = cli_in_process("memory", "784-65536-10", "--batch", "16384", "--backend", "torch", *cards)
    assert "to fit the RTX 3070" in done.stdout.replace("GeForce ", "")


@pytest.mark.parametrize(
    ("function", "more"),
    [
        (lambda weights, x, y: (step(weights, x, y), x @ weights["w1"] @ weights["w2"]), ()),
        (lambda weights, x, y, of_classes: step(weights, x, y * of_classes), (np.ones((1, 8), np.float32),)),
    ],
)
def test_a_jax_steps_batch_is_found_beside_its_predictions_and_other_arguments(function, more):
    model = Request(function, args=(*step_arguments(32), *more)).open()
    assert model.batch == 32 and model.held(Loop(128, "adam", PRECISIONS["fp32"])).batch == 4 * 128 * 520


def test_keys_tables_and_functions_among_the_arguments_are_no_batch():
    def update(activation, weights, batch, keys, table):
        x = (
            activation(batch["x"] + (2 * table)[batch["ids"]])
            + jax.random.normal(keys[0])
            + jax.random.normal(batch["key"])
        )
        return step(weights, x, batch["y"]), activation

    (weights, x, y), keys = step_arguments(32), jax.random.split(jax.random.PRNGKey(0), 3)
    batch, table = {"x": x, "y": y, "ids": np.zeros(32, np.int32), "key": keys[0]}, step_arguments(50_000)[1]
    model = Request(update, args=(jax.nn.relu, weights, batch, keys, table)).open()
    assert (model.batch, model.parameters) == (32, 4096 * 520)
    assert Request(lambda w, x: (w, x @ w), args=(jnp.ones((4, 4)), jnp.ones((9, 4)))).open().batch == 9


def test_a_step_of_flax_nnx_is_traced(without_plugin):
    nnx = pytest.importorskip("flax.nnx")

    @nnx.jit
    def update(model, x):
        grads = nnx.grad(lambda model: model(x).sum())(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model), grads))

    found = handgrad.memory(update, args=(nnx.Linear(8, 4, rngs=nnx.Rngs(0)), jnp.ones((32, 8))))
    assert (found.batch, found.parameters) == (32, 36)


def test_a_keras_model_may_have_its_own_loss_metric_and_schedule_and_no_shapes_yet(keras, without_plugin):
    class Constant(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 1e-3

    def doubled(labels, scores):
        return 2 * keras.losses.sparse_categorical_crossentropy(labels, scores)

    model = keras.Sequential([keras.layers.Dense(10)])
    model.compile(keras.optimizers.SGD(Constant()), doubled, metrics=[lambda _, scores: keras.ops.mean(scores)])
    assert [footprint(model, width, 64).batch for width in (20, 30)] == [2 * 4 * 64 * 21, 2 * 4 * 64 * 31]
    assert not model.built
