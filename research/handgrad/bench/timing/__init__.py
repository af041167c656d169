"""Timings of forward, backward and step.

clock        takes the samples
measure      checks one back end and then times it, inside its worker
arithmetic   counts what autodiff computes
bench        runs back ends one after another, each in a process of its own
record       what is stored of each
summary      records as tables
"""
