"""The maths. A network's methods are traced once, and everything else works on the programs that this gives.

network     `Network`, which every network subclasses; `variants/` has the built-in ones
layer       `Layer`, a block for a larger model; `layers/` has the built-in ones
ops         what its methods compute with: `Matrix` and `Ops`
tracer      notes each of their calls, and refuses what some back end could not do
contract    calls the methods, and checks what they return
primitives  the table of operations
ir          values and programs, and the rewriting of one program into another
routine     a program as flat steps, which are run on `arrays` and stored in a run's folder

The other packages import the names that they share from here.
"""

from handgrad.model.arrays import Array, ArrayOps
from handgrad.model.contract import Shapes, trace_program
from handgrad.model.ir import Cut, Program, Rewriter, Value, base, computed_from, needed, untransposed, walk
from handgrad.model.layer import Layer
from handgrad.model.network import Network, Saved
from handgrad.model.networks import VARIANTS, mlp, open_network, opened, opened_all, parse_network, takes_n
from handgrad.model.ops import Matrices, Matrix, Ops
from handgrad.model.precision import DTYPES, ITEMSIZES, PRECISIONS, Precision, precision_named
from handgrad.model.primitives import ARITHMETIC, ELEMENTWISE, FUNCTIONS, MATMULS, MOVES, SUMS, VIEWS, Shape
from handgrad.model.routine import Routine, step_detail
from handgrad.model.sizes import Symbol, evaluate, is_whole
from handgrad.model.source import DEFAULT_N, NetworkSource, Sizes, is_file_name, read_source, require_distinct
