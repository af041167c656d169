"""`stress`: loads a machine with real training, checks the results, and says what holds it back.

The first process plans (`request`, `devices`), drives one worker for each device (`job`) and writes the `log`. It never
starts JAX. In a `worker`, the `load` trains under its `checks`, and then runs the controls. All that is shown, such as
the `verdict`, comes from the log alone.

A user's own `command` runs under a `keeper` in place of a worker, and the log gets its `usage`.
"""
