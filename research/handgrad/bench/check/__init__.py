"""Proof that the gradients agree. `schedule` chooses the comparisons, and `run` makes their records."""
