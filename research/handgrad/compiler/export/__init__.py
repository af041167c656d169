"""Standalone programs for one network, made from its derivation and from the back ends' kernel sources.

programs     the three files
single_file  joins sources into one file, and leaves out what it does not use
"""
