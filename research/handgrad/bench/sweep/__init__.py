"""A grid of timings from a YAML file.

config.py   reads and checks the file
grid.py     turns its axes into cells
station.py  checks and times one cell at a time, on one GPU and its cores
cluster.py  hands cells to the stations of a Ray cluster
journal.py  keeps the records in a folder, and knows which cells are left
run.py      puts those together
results.py  reads the records back, for pandas, `plot` and `explain`
"""
