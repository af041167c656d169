"""Timings of forward, backward and step. A `Timer` gives the workers; `measure` and `sampling` run in them."""
