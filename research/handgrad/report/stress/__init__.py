"""A load test's log as tables, plots and a page."""
