"""Figures of a folder's timing records. Each kind of figure has a module, and `panels.py` lays them out."""
