import itertools

import pytest
import torch
from torch import nn
from torch._C._profiler import _EventType
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import handgrad
from handgrad.bench.estimate.models import Request
from handgrad.bench.estimate.torch_plain import run_plain_loop
from handgrad.model.precision import PRECISIONS
from handgrad.vram import torch_kernels, torch_scratch
from handgrad.vram.amounts import MIB
from handgrad.vram.caching_allocator import CachingAllocator
from handgrad.vram.footprint import H100, MOMENTS
from handgrad.vram.loop import Loop
from handgrad.vram.torch_loop import changes
from handgrad_native.blocks import Limits

GIB = 2**30
A100 = Limits(80, 108, 166_912)
SCALAR = 8
# On the CPU these have temporaries that their CUDA kernels do not.
CPU_KERNELS = {
    f"aten::{name}"
    for name in ["addmm", "mm", "sum", "mean", "add", "cat", "native_dropout", "native_dropout_backward"]
}


def job_of(net, batch, optimizer="sgd", precision="fp32", limits=H100, shape=None, loss=None, **changes):
    model = Request(net, batch, "torch", shape, loss=loss).open(with_values=bool(shape) or net.parameter_count < 10**5)
    return model, Loop(batch, optimizer, PRECISIONS[precision], limits, **changes)


def footprint(job):
    return job[0].footprint(job[1])


def cross_entropy_as_on_cuda(logits, labels):
    return functional.nll_loss(functional.log_softmax(logits, 1, dtype=logits.dtype), labels)


@pytest.fixture
def as_on_cuda(monkeypatch):
    """The functions for which the CPU picks other types or other operations than CUDA."""
    monkeypatch.setattr(functional, "cross_entropy", cross_entropy_as_on_cuda)
    monkeypatch.setattr(functional, "dropout", lambda a, rate, *_: torch.native_dropout(a, rate, True)[0])
    monkeypatch.setattr(torch.Tensor, "square", lambda a: a.float().pow(2), raising=False)
    monkeypatch.setattr(torch, "cat", torch.autocast("cpu", enabled=False)(torch.cat))


def changes_within(event):
    """(address, bytes) of each allocation, and of each free with the bytes negative."""
    if event.tag == _EventType.Allocation:
        return [(event.extra_fields.ptr, event.extra_fields.alloc_size)]
    changes = [change for child in event.children for change in changes_within(child)]
    is_autocast = any(child.name == event.name for child in event.children)
    if event.name not in CPU_KERNELS or is_autocast:
        return changes
    lasting = []
    for address, size in changes:
        if (address, -size) in lasting:
            lasting.remove((address, -size))
        else:
            lasting.append((address, size))
    return lasting


def allocations(changes):
    """Each allocation's size, and the bytes alive after it. That fixes the frees between two, but for their order."""
    sizes = [size for size in changes if abs(size) > SCALAR]
    return [(size, alive) for size, alive in zip(sizes, itertools.accumulate(sizes), strict=True) if size > 0]


def measured(job):
    footprint(job)  # so that the profiler sees no tracing
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run_plain_loop(*job, "cpu")
    events = profile.profiler.kineto_results.experimental_event_tree()
    return allocations(size for event in events for _, size in changes_within(event))


def predicted(job):
    sizes, signed = {}, []
    for buffer, size, kind in changes(job[0].trace(job[1]), job[1]):
        if size and kind != "workspace":
            signed.append(sizes.setdefault(buffer, size))
        elif buffer in sizes:
            signed.append(-sizes.pop(buffer))
    return allocations(signed)


def peak(allocations):
    return max(alive for _, alive in allocations)


@pytest.mark.parametrize("loss", ["cross_entropy", "squared"])
@pytest.mark.parametrize(
    ("sizes", "batch", "optimizer", "precision"),
    [
        *(([50, 70, 30, 11], 37, name, "fp32") for name in MOMENTS),
        ([50, 11], 37, "adam", "bf16"),
        ([50, 70, 11], 1, "sgd", "tf32"),
        ([50, 70, 11], 37, "adam", "fp16"),
        ([50, 70, 30, 90, 21, 11], 37, "sgd", "bf16"),
    ],
)
def test_a_perceptron_peaks_exactly_as_pytorch_does(as_on_cuda, sizes, loss, batch, optimizer, precision):
    job = job_of(handgrad.mlp(sizes, loss), batch, optimizer, precision)
    ours, theirs, before_the_loop = predicted(job), measured(job), 2 * len(sizes)  # the weights, x and y
    assert peak(ours) == peak(theirs) and ours[:before_the_loop][-1] in theirs[: before_the_loop + 1]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_layers_with_dropout_do_too(as_on_cuda, precision):
    job = job_of(handgrad.mlp([50, 70, 30, 11], dropout=0.2), 37, "adam", precision)
    assert peak(predicted(job)) == peak(measured(job))


@pytest.mark.parametrize(("batch", "precision"), [(600, "fp32"), (600, "bf16")])
@pytest.mark.parametrize("variant", [1, 2, 7, 15])
def test_a_variant_peaks_where_pytorch_does(as_on_cuda, variant, batch, precision):
    job = job_of(handgrad.network(variant, 128, 8), batch, precision=precision)
    assert peak(predicted(job)) == pytest.approx(peak(measured(job)), rel=0.01)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, x):
        return x + self.body(x)


@pytest.mark.parametrize("options", [{}, {"micro_batch": 100}, {"checkpoints": True}])
def test_a_module_peaks_where_pytorch_does_with_each_remedy(as_on_cuda, options):
    job = job_of(nn.Sequential(*(Residual() for _ in range(3))), 400, "adam", shape=(64,), **options)
    assert peak(predicted(job)) == pytest.approx(peak(measured(job)), rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_chooses_the_types_that_it_does_on_cuda(dtype):
    def types(device):
        narrow, wide = (torch.empty(4, 4, dtype=own, device=device) for own in (dtype, torch.float32))
        labels = torch.empty(4, dtype=torch.int64, device=device)
        results = [
            wide @ wide,
            functional.linear(wide, wide),
            narrow.square(),
            narrow.sum(),
            narrow.sum(0, dtype=dtype),
        ]
        results += [narrow.softmax(1), functional.layer_norm(narrow, [4]), functional.cross_entropy(narrow, labels)]
        results += [narrow.exp(), narrow.relu(), narrow.addcmul(narrow, wide), narrow.addcmul(narrow, narrow)]
        results += [narrow.cumsum(0), narrow.norm(), functional.hardswish(narrow), labels.sum()]
        return [result.dtype for result in results]

    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)  # torch.autocast refuses without a GPU
    torch.set_autocast_dtype("cuda", dtype)
    try:
        with FakeTensorMode():
            on_cuda = types("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
    with FakeTensorMode(), torch_kernels.as_on_cuda(90), torch_kernels.autocast(dtype):
        assert types("cpu") == on_cuda
    with torch.autocast("cpu", torch.bfloat16):  # the CPU's own rules are back
        assert torch.ones(2, dtype=torch.bfloat16).exp().dtype == torch.bfloat16


def test_a_measurement_on_an_h100_is_reproduced():
    net = handgrad.mlp([10_000, 30_000, 10])
    peak = footprint(job_of(net, 256, "adam"))
    sizes = peak.tensor_bytes, peak.reserved_bytes, peak.total_bytes
    assert [round(size / GIB, 2) for size in sizes] == [5.67, 5.77, 6.49]
    assert peak.weights == peak.gradients == peak.optimizer // 3 == 4 * net.parameter_count
    assert peak.batch == 256 * (4 * 10_000 + 8)


def test_a_large_batch_peaks_in_the_backward_pass_with_its_16_bit_copy():
    peak = footprint(job_of(handgrad.mlp([1000, 4096, 10]), 65_536, "sgd", "bf16"))
    assert peak.batch == 65_536 * (4 * 1000 + 2 * 1000 + 8)
    assert peak.activations == pytest.approx(3 * 2 * 65_536 * 4096, abs=SCALAR)  # h, dh and dz


@pytest.mark.parametrize(("limits", "workspaces"), [(H100, 65 * MIB), (A100, 17.25 * MIB)])
def test_a_tiny_network_is_all_cublas_workspaces(limits, workspaces):
    peak = footprint(job_of(handgrad.mlp([4, 4, 2]), 2, limits=limits))
    assert workspaces < peak.tensor_bytes < workspaces + 16_384


@pytest.mark.parametrize(
    ("rows", "columns", "limits", "scratch"),
    [
        (1020, 4096, H100, ()),
        (1021, 4096, H100, (32 * MIB, 128)),
        (65_536, 4096, H100, (132 * MIB, 128)),
        (65_536, 4096, A100, (128 * MIB, 128)),
        (65_536, 1001, H100, (2_178_176, 128)),
    ],
)
def test_a_bias_gradient_takes_partial_sums_once_blocks_share_a_column(rows, columns, limits, scratch):
    """The sizes are those of `setReduceConfig` in PyTorch 2.11's Reduce.cuh."""
    assert torch_scratch.column_sum_scratch(rows, columns, 4, limits) == scratch


def test_a_sum_over_2_gib_is_launched_in_halves():
    model, loop = job_of(handgrad.mlp([8, 16_384, 2]), 65_536)
    quarter, _ = torch_scratch.column_sum_scratch(16_384, 16_384, 4, H100)
    assert [change[1:] for change in changes(model.trace(loop), loop, steps=1)].count((quarter, "workspace")) == 4


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB - 512, 11 * MIB - 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # a rest of 1 MiB is not split off
    ],
)
def test_the_allocator_rounds_blocks_and_segments(size, allocated, reserved):
    allocator = CachingAllocator()
    allocator.allocate(size)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_the_allocator_takes_the_best_fit_and_merges_only_within_a_segment():
    allocator = CachingAllocator()
    for block in [allocator.allocate(size * MIB) for size in (40, 20)]:
        allocator.free(block)
    for block in [allocator.allocate(size * MIB) for size in (20, 40)]:
        allocator.free(block)
    assert allocator.reserved == 60 * MIB
    allocator.allocate(60 * MIB)
    assert allocator.reserved == 120 * MIB


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_allocator_merges_neighbours_freed_in_any_order(order):
    allocator = CachingAllocator()
    blocks = [allocator.allocate(5 * MIB) for _ in range(3)]
    for index in order:
        allocator.free(blocks[index])
    allocator.allocate(20 * MIB)
    assert allocator.allocated == allocator.reserved == 20 * MIB


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "loss", "batch", "optimizer", "precision"),
    [
        ("784-256-10", None, 1, "adam", "fp32"),
        ("3072-4096-1000", None, 8192, "sgd", "bf16"),
        ("1000-2048-512-3001-777", "squared", 20_000, "momentum", "fp16"),
    ],
)
def test_the_prediction_matches_the_card(sizes, loss, batch, optimizer, precision):
    options = {"loss": loss, "batch": batch, "optimizer": optimizer, "precision": precision}
    found = handgrad.memory(sizes, backend="torch", measure=True, **options)
    assert found.tensor_bytes == pytest.approx(found.measured["tensor_bytes"], rel=0.01)
    assert found.reserved_bytes == pytest.approx(found.measured["reserved_bytes"], rel=0.05)
