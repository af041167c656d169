"""Standalone programs for one network, made from its derivation and from the back ends' kernel sources.

programs     the three files
statements   a pass as one assignment for each value that the derivation names
torch_loss   the plain formula as PyTorch code
single_file  joins sources into one file, and leaves out what it does not use
"""
