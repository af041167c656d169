"""`stress`: loads a machine with real training, checks the results, and says what holds it back.

The first process plans (`request`, `devices`), drives one worker for each device (`crew`) and writes `records` into the
`log`. It never starts JAX. A worker enters at `station`: its `load` trains in `rounds`, beside the `ballast`,
and then runs the `controls`. All that is shown, from the `verdict` to the `page`, comes from the log alone.
"""
