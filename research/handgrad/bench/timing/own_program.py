"""Takes ten times of a user's own program. They are by its own clock, since only it knows when a pass starts."""

import operator

from handgrad.bench.check.case_files import ProgramError, result_stems
from handgrad.bench.check.own_program import OwnProgram, ProgramTimeoutError
from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import cell_of
from handgrad.bench.pool import Fields
from handgrad.bench.timing.clock import SAMPLES
from handgrad.bench.timing.noise import is_steady
from handgrad.bench.timing.record import TimingRecord
from handgrad.bench.timing.timer import Timer
from handgrad.model import Network


def _take_times(program: OwnProgram, net: Network, batch: int) -> Fields:
    """A program that writes fewer than ten is run again. Of more, the last are kept, as the first may be warming up."""
    forward, backward = list[float](), list[float]()
    while min(len(forward), len(backward)) < SAMPLES:
        result = program.run(net, batch)
        worst, times = result.worst, result.answer.times
        if not result.agrees:
            raise ProgramError(str(worst._replace(tensor=result_stems(net)[worst.tensor])))
        if not all(times.values()):
            reason = "it wrote no times; put lines such as 'forward 0.21' and 'backward 0.33', in ms, into times.txt"
            return {"status": "skipped", "reason": reason}
        forward, backward = (forward + times["forward"])[-SAMPLES:], (backward + times["backward"])[-SAMPLES:]
    if not min(forward + backward):
        raise ProgramError("a time in times.txt is 0; use a finer clock, and write more digits")
    samples = {"forward_ms": forward, "backward_ms": backward, "step_ms": list(map(operator.add, forward, backward))}
    noisy = not all(map(is_steady, samples.values()))
    return samples | {"status": "ok", "noisy": noisy, "max_error": worst.error, "error_bound": worst.bound}


def time_program(timer: Timer, program: OwnProgram, net: Network, batch: int) -> TimingRecord:
    """Its result is checked at this size too. A step is a forward time and a backward time, added."""
    program.trial(net, batch)  # now, so that BLAS's threads have stopped spinning by the time that it runs
    try:
        with timer.alone(program.device or "cpu"):
            fields = timer.once(program.device or "cpu", lambda: _take_times(program, net, batch))
    except ProgramError as error:
        fields = {"status": "timeout" if isinstance(error, ProgramTimeoutError) else "failed", "reason": str(error)}
    runner = Runner(program.name, program.device or "cpu", program.judged_in)
    return TimingRecord.of(cell_of(net, batch, runner), fields)
