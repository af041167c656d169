"""Prints a listing as C++ whose sizes are arguments.

shapes      the structs that describe a network to its caller
method      one phase as a method, with its matrices declared where they are first used
loop_body   what a loop does at one place
cpu_model   `CpuModel`, which the `cpp` back end runs and `export` writes out
gpu_model   `GpuModel`, for `export`
"""
