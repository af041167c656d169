"""handgrad's Triton kernels. All of it is private.

matmul              the tiled matmul: split-K, persistent, with prologues and sums along K
specialized_matmul  the same on Hopper, in Gluon, for a long epilogue
thin_matmul         a matmul with few columns and its weight gradient, from one read of x
matmul_chain        narrow matmuls in a row, and their weight gradients, with the weights on the chip
rowwise             elementwise work and sums, and the two matmuls over groups of columns
interface           the sizes and the callbacks that a generated entry kernel passes to those
device              the functions that the generated callbacks call
tiles               chooses tile sizes, by rule, from a stage's shape and the GPU's limits
chain_tiles         says whether a chain fits on the chip, and chooses its tiles
source              describes a generated kernel, and imports it
compiler            compiles for a GPU, which need not be present
interpreter         runs on the CPU, for checks
"""
