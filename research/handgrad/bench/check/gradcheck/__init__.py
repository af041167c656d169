"""Checks a derivation itself in float64, at many scales and on both sides of every branch, and finds its mistakes."""
