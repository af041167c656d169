"""A network's derivation as mathematics, made from its traced program.

notation    a value as LaTeX
gradients   which forward value each backward value is the gradient of
steps       the forward lines, each with the backward lines that come from it
diagram     a picture of the network
hard_steps  a few sentences on each built-in network
section     all of that as parts of a document
"""
