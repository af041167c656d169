"""The jobs that make records: check, timing, suite, sweep, stress, doctor and the memory estimate."""
