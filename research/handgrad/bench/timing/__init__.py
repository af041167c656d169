"""Timings of forward, backward and step. A `Timer` gives the workers, and `measure` runs in them."""
