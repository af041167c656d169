"""Cuts a program into passes over blocks of columns, for a GPU that cannot hold a wide layer."""
