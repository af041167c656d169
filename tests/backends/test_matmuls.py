"""The GPU matrix kernels alone, on operands cut from NaN-filled buffers and with guards around the output."""

import pytest

import handgrad
from handgrad.backends import open_backend
from handgrad.backends.cuda import CudaTarget
from handgrad.bench.check.schedule import Runner
from handgrad_native.blocks import Limits
from lone_matmul import LAYOUTS, assert_exact
from support import as_param, runners

every_kernel = pytest.mark.parametrize("runner", runners("triton", "wmma"))


def opened(runner):
    return open_backend(runner.backend, handgrad.mlp([1, 1]), runner.precision, runner.device)


@every_kernel
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_tails_are_masked(runner, layout):
    assert_exact(opened(runner), 33, 17, 65, layout, offset=16, padding=7)


@every_kernel
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_sizes_under_a_tile(runner, layout):
    for sizes in [(1, 1, 1), (5, 1, 9), (7, 16, 1), (48, 16, 80)]:
        assert_exact(opened(runner), *sizes, layout)


@pytest.mark.parametrize("runner", runners("triton", precision="fp32"))
def test_bands_of_rows_cover_every_tile(runner):
    """There are 18 × 10 tiles, so the second band is lower than the first."""
    assert_exact(opened(runner), 1130, 16, 630, (False, False))


@pytest.mark.parametrize("runner", runners("triton", "wmma", device="gpu"))
@pytest.mark.parametrize("size_k", [500, 504, 129])
def test_rows_that_are_not_aligned(runner, size_k):
    for layout, offset in [((False, False), 0), ((False, True), 1), ((True, False), 1)]:
        assert_exact(opened(runner), 200, size_k, 136, layout, offset)


@pytest.mark.parametrize("runner", [as_param(Runner("wmma", "gpu", "fp16"))])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_wmma_path_for_capability_7_5(runner, layout):
    backend = opened(runner)
    backend.target = CudaTarget(Limits(75, 40, 65_536))
    for sizes in [(33, 17, 65), (200, 504, 136), (600, 1000, 520), (5000, 1000, 24)]:
        assert_exact(backend, *sizes, layout)
