"""Turns a program into source code: it plans the work for a GPU or a CPU, and then generates the code."""
