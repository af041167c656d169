"""Trains a network on a data set (see `job.py`), and predicts with what it has learnt (see `prediction.py`)."""

from handgrad.backends import disable_preallocation

disable_preallocation()
