"""Prints stages into the Triton templates. Sizes and strides are printed too, so only ragged edges get masks.

launches    which stages share a kernel
stage       one stage's gaps in its template
operands    the tiles of a matmul's loop
addresses   pointers, masks and descriptors
formulas    elementwise work as Triton expressions
"""
