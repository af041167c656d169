"""`compare`: the logs of `stress` from several machines, side by side, with what their work costs."""
