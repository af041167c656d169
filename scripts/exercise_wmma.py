"""Runs every `wmma` kernel of every network, at sizes with ragged edges, for compute-sanitizer to watch."""

from concurrent.futures import ThreadPoolExecutor

import handgrad
from handgrad.checking.agreement import compute_reference
from handgrad.checking.cases import draw_case
from handgrad.checking.schedule import Subject, subjects_named
from handgrad.precision import PRECISIONS


def exercise(subject: Subject, precision: str) -> None:
    case = draw_case(subject.net, subject.batch, PRECISIONS[precision])
    result = handgrad.value_and_grad(subject.net, "wmma", precision)(case.params, case.x, case.y, case.seed)
    tensor, error = compute_reference(subject.net, case).worst(*result)
    if not error <= PRECISIONS[precision].bound:
        raise SystemExit(f"{tensor} of {subject.net} is off by {error:.1e} in {precision}")


if __name__ == "__main__":
    unaligned = [subject for subject in subjects_named([]) if subject.size == "awkward"]
    aligned = subjects_named([], given=(600, 1184, 4))  # wide blocks, asynchronous copies and split sums
    jobs = [(subject, "fp16") for subject in unaligned] + [(subject, "bf16") for subject in aligned]
    with ThreadPoolExecutor() as pool:  # most of the time is nvcc's
        list(pool.map(lambda job: exercise(*job), jobs))
    print(f"{len(jobs)} steps agree with float64")
