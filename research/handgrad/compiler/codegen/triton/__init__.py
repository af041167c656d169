"""Generates the callbacks and the entry kernels for the plain kernels in `handgrad_kernels`.

Sizes and strides are constants in the generated code, so only ragged edges get masks.

launches     decides which stages share a launch, and writes its entry kernel
stage        writes one stage's epilogue, and its call of a plain kernel
specialized  says which launches take the warp-specialized kernel, and writes their jobs
chain        writes the layers of a chain of narrow matmuls
operands     writes the callbacks that load or compute a matmul's tiles
module       collects a launch's functions and parameters, and writes loads and stores
formulas     writes elementwise ops as Triton expressions
"""
