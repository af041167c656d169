"""handgrad's Triton kernels. All of it is private.

templates/   the kernels, with gaps for the loads and the row-wise expressions of one stage
device       the functions that those kernels call
tiles        tile sizes, by rule, from a stage's shape and the GPU's limits
source       fills the templates, and imports the result
compiler     compiles for a GPU, which need not be present
interpreter  runs on the CPU, for checks
"""
