"""Surprises in timing records, and experiments on their causes.

A surprise is a gap between two times, `slow` and `fast`. A control times the two again with one cause changed, and the
share of the gap that goes is the share that the cause explains.

known/       the paradoxes: each has a detector, its controls and its words
surprise.py  what a detector returns
probes.py    the measurements that they are written in, and controls.py those that several share
job.py       takes the measurements, in workers
finding.py   weighs them
page.py      says what was found, with a plot for each
"""
