"""Training pass by pass, for a GPU that holds neither a wide layer's step nor, maybe, the weights.

tasks      a pass of `program.passes` as one XLA program, called for a few blocks at a time
prefetcher   runs tasks, and moves their blocks between host memory and the GPU
state      the weights and the optimizer's state in blocks, and whole again for a checkpoint
trainer    a step, and a score, as lists of tasks
"""
