"""Backward does not take twice as long as forward, as the usual count of matmuls says."""

from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.noise import clearly_exceeds
from handgrad.report.language import Text
from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.probes import Fixture, Sampler, reading, timed
from handgrad.report.paradoxes.surprise import Cause, Control, Evidence, Paradox, Surprise, strongest_record

_NO_DX = Cause(
    "no-gradient-of-x",
    Text("the gradient of x, which training does not compute", "градиент по x, который при обучении не вычисляется"),
    Text("ask autograd for the gradient of x too", "запросить у autograd ещё и градиент по x"),
)


def backward_to_x(fixture: Fixture) -> Sampler:
    import torch

    from handgrad.backends.baselines.torch import TorchBackend

    backend = fixture.backend
    assert isinstance(backend, TorchBackend)
    with backend.settings():
        params, x, *rest = backend.arguments(fixture.new_inputs(), None)
        loss = backend.loss_function(len(x))(params, x.requires_grad_(), *rest)
    return fixture.repeating(lambda: torch.autograd.grad(loss, [x, *params.values()], retain_graph=True))


def _sides(record: SweepRecord) -> list[list[float]]:
    return [[2 * sample for sample in record.samples("forward")], record.samples("backward")]


def _is_short(record: SweepRecord) -> bool:
    return clearly_exceeds(*_sides(record))


def detect(evidence: Evidence) -> Surprise | None:
    """`torch` is preferred, since only there can the gradient of x be switched on; and the longest step."""
    odd = [record for record in evidence.records if _is_short(record) or clearly_exceeds(*_sides(record)[::-1])]
    if not (record := strongest_record([r for r in odd if r.backend == "torch"] or odd, SweepRecord.median)):
        return None
    cell, order = record.cell, 1 if _is_short(record) else -1
    whole, empty = (
        [2 * timed(each, "forward"), timed(each, "backward")][::order] for each in (cell, controls.smallest(cell))
    )
    tests = [Control(controls.CALL_COST, whole[0] - empty[0], whole[1] - empty[1])]
    if _is_short(record) and record.backend == "torch":
        tests.insert(0, Control(_NO_DX, whole[0], reading(backward_to_x, cell)))
    if cell.net.dropout_sites:
        plain = [2 * controls.without_dropout(cell, "forward"), controls.without_dropout(cell, "backward")][::order]
        tests.append(Control(controls.DROPOUT, plain[0], plain[1]))
    longer, shorter = ["2 × forward", "backward"][::order]
    facts = {
        "forward": record.median("forward"),
        "backward": record.median("backward"),
        "longer": longer,
        "shorter": shorter,
    }
    greater, less = _sides(record)[::order]
    return Surprise(cell, (greater, less), whole[0], whole[1], tests, facts)


PARADOX = Paradox(
    "backward-ratio",
    Text("Backward is not twice forward", "Обратный проход длится не вдвое дольше прямого"),
    Text(
        "In {on}, forward takes {forward} ms, and backward takes {backward} ms.",
        "В {on} прямой проход (forward) занимает {forward} мс, а обратный (backward) — {backward} мс.",
    ),
    (Text("{longer}", "{longer}"), Text("{shorter}", "{shorter}")),
    [_NO_DX, controls.CALL_COST, controls.DROPOUT],
    detect,
)
