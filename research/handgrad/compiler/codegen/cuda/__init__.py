"""Prints stages as CUDA over the kernels of src/cuda. Sizes and strides are arguments, so one build serves many.

launches    which stages share a kernel
stage       one stage as a struct, and the words that fill it
"""
