"""The benchmark: our step against the best that PyTorch and JAX can do, over many networks and shapes in one run.

entries    the shapes, and who is timed
trial      what runs in a worker
ceilings   the device's bandwidth and arithmetic, which give each case its floor
run        compiles and checks side by side, then times one at a time
summary    the ratios, as tables
plot       and as a figure
"""
