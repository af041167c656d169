"""One stage as a struct: its fields are the kernel's arguments, and `run` is what a block does."""

from handgrad.compiler.codegen.infix import arithmetic
from handgrad.compiler.gpu.plan import Prologue, Slots, Stage, Tensor, Write
from handgrad.model import Value
from handgrad.model.primitives import FUNCTIONS, MOVES, ROW_REDUCTIONS
from handgrad_native.blocks import Limits
from handgrad_native.nvcc import CUDA_TYPES
from handgrad_native.tiling import VECTOR, Grid, TileConfig, group_outer_over_x
from handgrad_native.words import TensorMap, Word, float_word

_FUNCTIONS = {name: row.cuda or row.c for name, row in FUNCTIONS.items()} | {"if_positive": "{} > 0.0f ? {} : {}"}
_HEADERS = {"matmul": ["matmul"], "group_dot": ["groups", "held_groups"], "group_outer": ["groups"], "rowwise": []}
_PARTIALS = {None: "Partials::kOne", "sum": "Partials::kSum", "max": "Partials::kMax"}
_ALONG_ROWS = {"row_sum": "Partials::kSum", "row_max": "Partials::kMax"}


def _is_in_vectors(tensor: Tensor, length: int) -> bool:
    """Whether each row, in pieces of `length` columns, is whole vectors that are aligned to 16 bytes."""
    starts = (tensor.offset, tensor.broadcast_strides[0], tensor.partial_stride, length)
    return tensor.strides[1] == 1 and all(start % VECTOR == 0 for start in starts)


def _columns(tensor: Tensor, width: int) -> str:
    """Says how the columns lie in memory, for patches of this width."""
    if tensor.shape[1] == 1:
        return "Columns::kOne"
    if width > 1 and _is_in_vectors(tensor, tensor.shape[1]):
        return "Columns::kAdjacent"
    window = None if tensor.is_column_major else tensor.window
    if width > 1 and window and _is_in_vectors(window, tensor.shape[1]):
        return f"Columns::{'kMirrored' if tensor.strides[1] < 0 else ('kEven', 'kOdd')[tensor.offset % 2]}"
    return "Columns::kStrided"


def is_aligned(tensor: Tensor) -> bool:
    """Whether a matmul's operand lies in dense lines that start at multiples of 16 bytes."""
    return tensor.window == (tensor.T if tensor.is_column_major else tensor) and min(tensor.shape) > 1


def _lines(tensor: Tensor) -> str:
    if not is_aligned(tensor):
        return "Lines::kStrided"
    return "Lines::kAligned" if tensor.shape[0 if tensor.is_column_major else 1] % VECTOR else "Lines::kWholeChunks"


def _patch_for(stage: Stage[Grid]) -> tuple[int, int]:
    """Returns the tiling's patch, made smaller where the stage's work calls for that."""
    height, width = stage.tiling.patch
    # A thread's eight fp32 values would take two stores, which each fill half of every sector that they touch.
    stores_floats = any(write.how == "store" and write.tensor.buffer.dtype == "fp32" for write in stage.writes)
    if stores_floats and ROW_REDUCTIONS.isdisjoint([*(v.op for v in stage.body), *(w.how for w in stage.writes)]):
        width = min(width, VECTOR // 2)
    # Each of these takes registers for every column, and with too many only one block fits a multiprocessor.
    vectors = sum(value.shape[1] > 1 for value in (*stage.loads, *(write.value for write in stage.writes)))
    return min(height, 2) if width == VECTOR and vectors > 6 else height, width


class StageGenerator:
    def __init__(self, stage: Stage[Grid], slots: Slots, limits: Limits) -> None:
        self._stage, self._slots = stage, slots
        self._names = {value: f"v{k}" for k, value in enumerate(stage.body)}  # so that networks can share a build
        self.grid = stage.tiling
        if stage.kind == "group_outer":
            self.grid = group_outer_over_x(stage.size_k, stage.shape[0] * stage.shape[1], limits)
        self._height, self._width = _patch_for(stage)
        self._fields = ["Grid grid;"]
        self._prefetches: list[str] = []
        self.headers = ["patches", *_HEADERS[stage.kind]]
        self.maps: list[TensorMap] = []  # the kernel's parameters that `run` takes after the block's number
        self.words: list[Word] = [*self.grid.whole, self.grid.rows_per_cta, self.grid.block_n, self.grid.k_per_cta]

    def source(self, name: str) -> str:
        lines = self._group_outer() if self._stage.kind == "group_outer" else [*self._matmuls(), *self._rowwise()]
        maps = ", const TensorMap& a_map, const TensorMap& b_map" * bool(self.maps)
        text = [
            f"struct {name} {{",
            *(f"    {field}" for field in self._fields),
            f"\n    DEVICE void run(unsigned number{maps}) const {{",
            *(f"        {line}" for line in ["const Block block = grid.block(number);", *lines]),
            "    }\n};",
            f"static_assert(sizeof({name}) == 8 * {len(self.words)});\n",
        ]
        return "\n".join(text)

    # Arguments

    def _field(self, kind: str, stem: str, words: list[Word]) -> str:
        name = f"{stem}_{len(self._fields)}"
        self._fields.append(f"{kind} {name};")
        self.words += words
        return name

    def _tensor(self, tensor: Tensor) -> str:
        kind = f"Tensor<{CUDA_TYPES[tensor.buffer.dtype]}>"
        layout = [*tensor.broadcast_strides, tensor.partials, tensor.partial_stride]
        return self._field(kind, "tensor", [self._slots.start(tensor), *layout])

    # Matmuls

    def _matmuls(self) -> list[str]:
        """The matmuls run one after another, and then all their results go to shared memory."""
        if not (tiling := self.grid.tiling):
            return []
        stage = self._stage
        columns = [tensor for tensor in stage.loads.values() if tensor.shape == (stage.shape[0], 1)]
        made = {self._names[value]: operands for value, operands in stage.matmuls.items() if value in self._names}
        return [
            *(f"prefetch({self._tensor(column)}, block, {tiling.threads});" for column in columns),
            f"using T = TileConfig<{', '.join(map(str, vars(tiling).values()))}>;",
            f"static_assert(T::kSharedBytes == {tiling.shared_bytes} && T::kThreads == {tiling.threads});",
            f"Accumulators<T> {', '.join(f'{name}_sums' for name in made)};",
            *(f"multiply({name}_sums, {self._loader(*operands, tiling)});" for name, operands in made.items()),
            *(f"const float* {name}_results = in_shared_memory({name}_sums, {k});" for k, name in enumerate(made)),
        ]

    def _loader(self, a: Tensor | Prologue, b: Tensor, tiling: TileConfig) -> str:
        assert isinstance(a, Tensor)
        layouts = ", ".join(str(not tensor.is_column_major).lower() for tensor in (a, b))
        if self.grid.is_paired and is_aligned(a) and is_aligned(b):
            self.headers.append("tma")
            self.maps = [self._map(a, tiling.rows // 2, tiling.size_k), self._map(b, tiling.size_k, tiling.columns)]
            return f"TmaLoader<T, {layouts}>(a_map, b_map, grid, block)"
        self.headers.append("tile_loader")
        operands = f"{self._tensor(a)}, {self._tensor(b)}"
        return f"ThreadLoader<T, {layouts}, {_lines(a)}, {_lines(b)}>({operands}, grid, block)"

    def _map(self, tensor: Tensor, rows: int, columns: int) -> TensorMap:
        """Returns the TMA descriptor for panels of this shape."""
        if tensor.is_column_major:
            return self._map(tensor.T, columns, rows)
        return TensorMap(self._slots.start(tensor), tensor.shape, tensor.strides[0], (rows, columns + VECTOR), 0)

    def _group_vector(self) -> int:
        return VECTOR if all(_is_in_vectors(tensor, self._stage.size_k) for tensor in self._stage.operands) else 1

    def _held_groups(self) -> list[str]:
        if not self.grid.held:
            return []
        vector, operands = self._group_vector(), ", ".join(map(self._tensor, self._stage.operands))
        return [f"HeldGroups<{vector}, {self.grid.held // vector}, decltype(at)> groups({operands}, grid.size_k, at);"]

    def _group_dot(self, name: str) -> str:
        if self.grid.held:
            return f"groups.dot({name});"
        x, w = self._stage.operands
        return f"group_dot<{self._group_vector()}>({name}, {self._tensor(x)}, {self._tensor(w)}, grid.size_k, at);"

    def _group_outer(self) -> list[str]:
        (x, dz), size, (write,) = self._stage.operands, self._stage.shape[1], self._stage.writes
        self._width = VECTOR if _is_in_vectors(x, size) else 1
        tensors = ", ".join([self._tensor(write.tensor), self._tensor(x), self._tensor(dz)])
        return [self._iterator(), f"group_outer({tensors}, {self._field('Index', 'size', [size])}, at);"]

    # Row-wise work

    def _iterator(self) -> str:
        grid = self.grid
        return f"TileIterator<{self._height}, {self._width}> at(block, {grid.threads}, {grid.block_n}, {grid.team});"

    def _rowwise(self) -> list[str]:
        stage = self._stage
        fixed = [v for v in stage.body if v.shape[0] == 1 < stage.shape[0]]  # the same for every row
        varying = sorted((v for v in stage.body if v not in fixed), key=lambda value: value not in stage.loads)
        before = [*self._held_groups(), *(line for value in fixed for line in self._definition(value))]
        inside = [line for value in varying for line in self._definition(value)]
        after = []
        for index, write in enumerate(stage.writes):
            if write.how == "column_sum":
                columns = "block.columns.size()" if write.value.shape[1] > 1 else "1"
                before.append(f"float sum{index}[{self._patch(write.value)[1]}] = {{}};")
                inside.append(f"add_rows(sum{index}, {self._names[write.value]}, at);")
                after.append(f"store_over_rows({self._tensor(write.tensor)}, sum{index}, {columns}, at);")
            elif write.how == "square_sum":
                self.headers.append("square_sum")
                before.append(f"float sum{index} = 0.0f;")
                limit, weight = write.detail
                inside.append(f"add_squares(sum{index}, {self._names[write.value]}, {limit!r}f, {weight!r}f, at);")
                after.append(f"store_total({self._tensor(write.tensor)}, sum{index}, grid, at);")
            elif write.how == "outer":
                inside.append(f"groups.add_outer({self._names[write.value]});")
                after.append(f"groups.store_outer({self._tensor(write.tensor)});")
            else:
                inside.append(self._row_write(write))
        loop = ["#pragma unroll 1", "for (; at.has_rows(); at.advance()) {", *(f"    {line}" for line in inside), "}"]
        return [*self._prefetches, self._iterator(), *before, *loop, *after]

    def _patch(self, value: Value) -> tuple[int, int]:
        return self._height if value.shape[0] > 1 else 1, self._width if value.shape[1] > 1 else 1

    def _definition(self, value: Value) -> list[str]:
        name, (rows, columns) = self._names[value], self._patch(value)
        if tensor := self._stage.loads.get(value):
            filling = self._load(value, tensor)
        elif value in self._stage.matmuls:
            is_matmul = self._stage.kind == "matmul"
            filling = f"load_results({name}, {name}_results, T::kPitch, at);" if is_matmul else self._group_dot(name)
        elif value.op in ROW_REDUCTIONS:
            filling = f"along_rows<{_ALONG_ROWS[value.op]}>({name}, {self._names[value.args[0]]}, at);"
        else:
            filling = f"EACH({rows}, {columns}) {name}[i][j] = {self._elementwise(value)};"
        return [f"float {name}[{rows}][{columns}];", filling]

    def _load(self, value: Value, tensor: Tensor) -> str:
        arguments = [self._names[value], self._tensor(tensor), "at"]
        if value.op == "square_sum":
            self.headers.append("square_sum")
            self._prefetches.append(f"prefetch_total({arguments[1]});")
            return f"load_total({', '.join(arguments)});"
        if value.op in MOVES:
            arguments += [self._field("Index", "by", [value.detail]), self._field("Index", "rows", [tensor.shape[0]])]
        function = {"shift": "load_shifted", "roll": "load_rolled"}.get(value.op, "load")
        return f"{function}<{_columns(tensor, self._width)}, {_PARTIALS[tensor.combine]}>({', '.join(arguments)});"

    def _elementwise(self, value: Value) -> str:
        if value.op == "number":
            if isinstance(value.detail, int) and abs(value.detail) <= 2:
                return str(value.detail)
            return self._field("alignas(8) float", "number", [float_word(value.detail)])
        if value.op == "column_index":
            return "at.column + j" if value.shape[1] > 1 else "0"
        if value.op == "dropout_keep":
            site, threshold = value.detail
            star = "*" * self._slots.keys_in_memory
            key = star + self._field(f"alignas(8) DropoutKey{star}", "key", [self._slots.key(site)])
            row, column = ("at.row(i)", "0")[value.shape[0] == 1], ("at.column + j", "0")[value.shape[1] == 1]
            return f"op::dropout_keep({row}, {column}, {key}, {self._field('Index', 'threshold', [threshold])})"
        places = {
            arg: f"{self._names[arg]}[{'i' if arg.shape[0] > 1 else 0}][{'j' if arg.shape[1] > 1 else 0}]"
            for arg in value.args
        }
        return arithmetic(value, places, _FUNCTIONS)

    def _row_write(self, write: Write) -> str:
        arguments = f"{self._tensor(write.tensor)}, {self._names[write.value]}, at"
        if write.how in ROW_REDUCTIONS:
            return f"store_along_rows<{_ALONG_ROWS[write.how]}>({arguments});"
        columns = _columns(write.tensor, self._width)
        return f"store<{columns if columns.endswith(('kOne', 'kAdjacent')) else 'Columns::kStrided'}>({arguments});"
