"""Figures of a folder's timing records. `kinds.py` draws each kind of figure, and `panels.py` lays them out."""
