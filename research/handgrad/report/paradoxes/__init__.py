"""Surprises in timing records, and experiments on their causes.

A surprise is a gap between two times, `slow` and `fast`. A control times the two again with one cause changed, and the
share of the gap that goes is the share that the cause explains.

search.py          finds the records that break a plain expectation
demonstrations.py  measures the paradoxes that no record can show
location.py        says which operations hold a gap, from the profiles of its two sides
controls.py        chooses the controls that follow from that
finding.py         weighs them
tester.py          takes the measurements in workers, which are written as probes.py and methods.py
job.py             chooses what to test, and ranks the findings
page.py            says what was found, in the words of kinds.py and causes.py, with operations_table.py and picture.py
"""
