"""Proof that the gradients agree.

cases       inputs on which a correct back end is close to float64, and a wrong one is not
agreement   the references, and the error against them
schedule    what `check` compares, at which sizes
patterns    how a wrong tensor differs from the right one
diagnosis   which part of a wrong derivation is to blame
blame       that in words
run         runs those comparisons in worker processes
summary     their records as tables
"""
