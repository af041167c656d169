"""A network of the user's own. Their code runs once for each width, on placeholders, and all else replays that.

definition    the public class that they subclass
placeholders  the matrices and the functions that their methods are given
tracing       notes each call on those, and refuses what some back end could not do
contract      calls their methods, and checks what those return
routine       the calls as plain data, which any back end can replay and a run's folder can hold
roles         what each parameter does, as far as drawing weights and checking need to know
spelling      their names as identifiers of C++ and Python
network       the routines as a network like any other
source        reads their file, and says where in it a mistake is
"""
