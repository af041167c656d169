"""Generates C++ from a listing. The sizes are its arguments.

shapes      the structs that describe a network to its caller
method      one phase as a method, and the bodies of its loops
cpu_model   `CpuModel`, which the `cpp` back end runs
"""
