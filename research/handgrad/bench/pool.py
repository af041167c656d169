"""The job runner."""

import contextlib
from collections.abc import Callable

from handgrad.system.words import Note

# Takes a title and a number of jobs, and gives the function to call as each job ends.
ProgressBar = Callable[[str, int], contextlib.AbstractContextManager[Note]]


def no_progress(title: str, total: int) -> contextlib.AbstractContextManager[Note]:
    return contextlib.nullcontext(lambda _: None)
