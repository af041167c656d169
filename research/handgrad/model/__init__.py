"""The maths: the ops, the tracer and its IR, and the networks."""
