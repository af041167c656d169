"""Generates CUDA over the kernels of src/cuda. Sizes and strides are arguments, so one build serves many sizes.

launches    which stages share a kernel
stage       one stage as a struct, and the words that fill it
"""
