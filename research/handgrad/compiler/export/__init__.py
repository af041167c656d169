"""The part of an exported program that depends on the network. `report/export` puts it into the files.

step        the derivation as it is written, as a list of equations in NumPy's notation
python      those equations, and the plain formula in PyTorch, as the bodies of functions
statements  each equation as loops over elements and matmuls
cpp         those statements as the members of `CpuModel` and `GpuModel`
"""
