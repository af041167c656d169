"""The machine: its hardware, worker processes, files and stored records."""
