"""Figures of a folder's timing records. Each other module draws one kind, on the panels of `panels.py`."""
