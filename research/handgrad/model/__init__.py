"""The maths. A network's methods are traced once, and everything else works on the programs that this gives.

network     `Network`, which every network subclasses; `variants/` has the built-in ones
ops         what its methods compute with: `Matrix` and `Ops`
tracer      notes each of their calls, and refuses what some back end could not do
contract    calls the methods, and checks what they return
primitives  the table of operations
ir          values and programs, and the rewriting of one program into another
routine     a program as flat steps, which are run on `arrays` and stored in a run's folder
"""
