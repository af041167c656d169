"""Reads users' training data: arrays, tables and image sets, of any size, in bounded memory."""

from handgrad.training.data.dataset import Dataset
from handgrad.training.data.reading import read
from handgrad.training.data.rows import Rows
from handgrad.training.data.schema import Feature, Schema
from handgrad.training.data.source import Source, Task

__all__ = ["Dataset", "Feature", "Rows", "Schema", "Source", "Task", "read"]
