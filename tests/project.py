"""What pyproject.toml declares."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

TESTS = Path(__file__).parent
ROOT = TESTS.parent
_SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PROJECT = _SETTINGS["project"]
PACKAGE_ROOTS = _SETTINGS["tool"]["setuptools"]["packages"]["find"]["where"]
DEPENDENCIES = [Requirement(text) for text in PROJECT["dependencies"]]
