"""The paradoxes, in the order in which they are defined and reported, and their causes. Both go by stored names."""

from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.known import estimates, overheads, rivals
from handgrad.report.paradoxes.surprise import Cause, Paradox

_DEFINED = [each for module in (controls, overheads, estimates, rivals) for each in vars(module).values()]
PARADOXES = {each.name: each for each in _DEFINED if isinstance(each, Paradox)}
CAUSES = {each.name: each for each in _DEFINED if isinstance(each, Cause)}
