"""Real programs that keep cores busy."""

import contextlib
import subprocess
import sys

# It outlives the process that started it, so it is no descendant of the test. It ends when its input is closed.
SPIN = """
import os, select, sys
os.sched_setaffinity(0, [int(sys.argv[1])])
if not os.fork():
    while not select.select([0], [], [], 0)[0]:
        sum(range(10_000))
"""


@contextlib.contextmanager
def other_programs(cores):
    """One on each of the cores. A core may be named more than once."""
    with contextlib.ExitStack() as stack:
        for core in cores:
            starter = subprocess.Popen([sys.executable, "-S", "-c", SPIN, str(core)], stdin=subprocess.PIPE)
            assert stack.enter_context(starter).wait() == 0
        yield
