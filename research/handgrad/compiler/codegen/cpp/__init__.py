"""Generates C++ from a listing. The sizes are its arguments.

shapes      the struct of the sizes
loop_body   the body of one loop
method      one phase as a method
cpu_model   the whole source, which the `cpp` back end builds
"""
