"""The command line, with a fault planted in each CPU worker of `stress`: faulty_workers.py FAULT,… ARGUMENTS"""

import dataclasses
import itertools
import os
import signal
import sys
import time

from handgrad.bench.stress import job, worker

FAULTS = "PLANTED_FAULTS"
_begin = worker.begin


def flipped(array):
    """The last bit of one value."""
    import jax
    import numpy as np

    values = np.array(array)
    values.reshape(-1).view(np.uint32)[values.size // 2] ^= 1
    return jax.device_put(values, array.sharding)


def _in_one_call(change):
    """`change` gets the state before the seventh call, which is past the warm-up."""
    from handgrad.bench.stress import load

    def trainer_of(start, real=load.trainer_of):
        trainer, calls = real(start), itertools.count(1)

        def advance(state, *rest):
            if next(calls) == 7:
                state = state._replace(params=state.params | {"w1": change(state.params["w1"])})
            return trainer.advance(state, *rest)

        return dataclasses.replace(trainer, advance=advance)

    load.trainer_of = trainer_of


def _before_work(act):
    from handgrad.bench.stress.load import Load

    def work(self, *args, real=Load.work):
        act(self)
        return real(self, *args)

    Load.work = work


def _plant(fault):
    if fault == "no-start":
        raise ImportError("no such library")
    import numpy as np

    from handgrad.backends.jax import JaxBackend
    from handgrad.bench.stress import load

    def flip_memory_test(self):
        if self.memory_test.checked_bytes == self.memory_test.nbytes:
            self.memory_test.pieces[-1] = flipped(self.memory_test.pieces[-1])

    def slightly_wrong_step(self, *args, real=JaxBackend.pure_step):
        loss, grads = real(self, *args)
        return loss, grads | {"w1": 1.01 * grads["w1"]}

    def idle_trainer(start, real=load.trainer_of):
        return dataclasses.replace(real(start), advance=lambda state, *rest: (state, np.ones(rest[-1].steps)))

    match fault:
        case "no-steps":
            _before_work(lambda self: setattr(self.rounds, "_deliveries", iter(())))
        case "empty-steps":
            load.trainer_of = idle_trainer
        case "flip":
            _in_one_call(flipped)
        case "nan":
            _in_one_call(lambda weights: weights * np.nan)
        case "killed":
            _before_work(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        case "hung":
            _before_work(lambda _: time.sleep(1000))
        case "bad-memory":
            _before_work(flip_memory_test)
        case "always-wrong":
            JaxBackend.pure_step = slightly_wrong_step
        case _:
            assert fault == "none"


def begin(assignment):
    _plant(os.environ[FAULTS].split(",")[int(assignment.device.name.split()[-1])])
    return _begin(assignment)


if __name__ == "__main__":
    import faulty_workers  # under a name that a worker can import
    from handgrad.cli.app import main

    os.environ[FAULTS] = sys.argv.pop(1)
    worker.begin = faulty_workers.begin
    if "hung" in os.environ[FAULTS]:
        job._PATIENCE_SECONDS = 20
    main()
