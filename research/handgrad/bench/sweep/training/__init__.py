"""A sweep with `task: train`: its axes are the options of `train`, and each cell is a whole run."""
