"""The `report` command's job: check a network, time it on every back end, and write the result up."""
