"""A grid of timings from a YAML file, on this machine or on a Ray cluster, in a folder that can be resumed."""
