"""The printed CUDA kernels on the stand-in of tests/cuda_on_cpu, which shows wrong indices and misaligned vectors."""

import pytest

from exercise_wmma import all_jobs, exercise
from handgrad_native.blocks import Limits
from lone_matmul import LAYOUTS, assert_exact
from stand_in import StandIn, assert_agrees_on_stand_in
from support import EVERY_LAYOUT, NAMES, build, sampled


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_unaligned_rows(name):
    assert_agrees_on_stand_in(build(name), 37, Limits(75, 40, 65_536), passes=name in ("4", "8"))


@sampled("12", names=[*EVERY_LAYOUT, "4", "6", "12"])
def test_vectors_large_tiles_and_many_parts(name):
    n, multiprocessors = (640, 132) if name in ("6", "8", "11", "14", "18") else (1280, 2)
    assert_agrees_on_stand_in(build(name, n, 5), 2300 if n == 640 else 530, Limits(80, multiprocessors, 232_448))


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("capability", [75, 86])
def test_matmuls_alone(layout, capability):
    backend = StandIn(build("mlp"), Limits(capability, 40, 101_376))
    assert_exact(backend, 33, 17, 65, layout, offset=16, padding=7)
    for sizes in [(1, 1, 1), (5, 1, 9), (7, 16, 1), (48, 16, 80), (200, 504, 136)]:
        assert_exact(backend, *sizes, layout)


@pytest.mark.exhaustive
def test_the_script_of_make_sanitize_has_every_network_in_both_precisions():
    jobs = all_jobs()
    assert {(subject.label, precision) for subject, precision in jobs} >= {
        (str(number), precision) for number in range(1, 19) for precision in ("fp16", "bf16")
    }
    subject, _ = jobs[0]
    exercise(subject, StandIn(subject.net, Limits(75, 40, 65_536)))
