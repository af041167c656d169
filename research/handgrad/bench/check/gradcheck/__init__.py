"""Checks a derivation itself in float64, at many scales and on both sides of every branch, and finds its mistakes."""

USUAL_BATCHES = (24, 37, 53)  # of the first evaluations, whose scales are all 1
ROWS = 4  # of the others
