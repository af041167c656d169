"""Trains a network on a data set, and predicts with what it has learnt.

`start` and `course` set a run up, and `loop` drives it: `order` says which rows come next, `feed` brings them to the
devices, and `update` takes the steps. Where `budget` finds the GPU too small, `pieces` or `blocks` takes them instead.
`folder` stores a run, and `prediction` uses one.
"""

from handgrad.backends import disable_preallocation

disable_preallocation()
