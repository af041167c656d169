"""Reads users' training data: arrays, tables and image sets, of any size, in bounded memory."""

from handgrad.training.data.dataset import Dataset, Feature, Schema
from handgrad.training.data.reading import read
from handgrad.training.data.rows import Rows
from handgrad.training.data.source import DataSource, Task

__all__ = ["DataSource", "Dataset", "Feature", "Rows", "Schema", "Task", "read"]
