"""Writes the callbacks of a chain of narrow matmuls. Each value is a tile of whole rows, with a width of its own."""

import itertools

from handgrad.compiler.codegen.triton.formulas import RESERVED, elementwise, variable_names
from handgrad.compiler.codegen.triton.module import TYPES, Axis, KernelModule, Terms, mask_of, with_padding
from handgrad.compiler.codegen.triton.stage import along_row, is_large, kernel_call, tuple_of
from handgrad.compiler.gpu.chains import factors, is_gradient, is_layer, is_made_transposed, is_total, tiles_of
from handgrad.compiler.gpu.plan import Stage, Tensor, Write
from handgrad.compiler.identifiers import take_name
from handgrad.model import Precision, Value, untransposed
from handgrad.model.primitives import ROW_REDUCTIONS
from handgrad_kernels.chain_tiles import padded
from handgrad_kernels.tiles import Tiles


class ChainGenerator:
    def __init__(self, stage: Stage[Tiles], module: KernelModule, precision: Precision) -> None:
        self.stage, self.module, self.operand, self.names = stage, module, precision.operand, variable_names(stage)
        self.rows = Axis.over("rows", stage.shape[0], stage.tiling.block_m, stage.tiling.block_m)
        self._taken = {*RESERVED, *self.names.values()}
        self._totals = {write.value: write for write in stage.writes if write.how != "store"}
        self._weights: dict[Value, str] = {}
        self._rounded: dict[Value, str] = {}  # the names of the values in the operand type
        self._signs: dict[Value, str] = {}

    def kernel_call(self, pid: str) -> str:
        """Adds the stage's callbacks to the module, and returns the statement that runs the stage."""
        shapes = [self._sum_shape(total) for total in self._totals]
        callbacks = {"SETUP": self._setup(), "EPILOGUE": self._layers()}
        if shapes:
            lines = [self._store_sum(write, f"acc[{index}]") for index, write in enumerate(self._totals.values())]
            callbacks["FINISH"] = self.module.function("finish", "acc, pid_m", lines)
            callbacks["SUM_WIDTHS"] = tuple_of(width for _, width in shapes)
        return kernel_call(self.stage, pid, callbacks, [tuple_of(height for height, _ in shapes)])

    def _axis(self, size: int, along: str = "[None, :]") -> Axis:
        name = f"tl.arange(0, {padded(size)}){along}" + ".to(tl.int64)" * is_large(self.stage)
        return Axis.over(name, size, padded(size), padded(size))

    def _whole(self, tensor: Tensor) -> Terms:
        axes = self._axis(tensor.shape[0], "[:, None]"), self._axis(tensor.shape[1])
        return list(zip(axes, tensor.strides, strict=True))

    def _by_row(self, tensor: Tensor, columns: Axis) -> Terms:
        terms = zip((self.rows, columns), tensor.strides, tensor.shape, strict=True)
        return [(axis, step) for axis, step, size in terms if size > 1]

    def _narrow(self, text: str) -> str:
        return f"narrow({text}, {TYPES[self.operand]})"

    def _setup(self) -> str:
        """Loads the weights, with zeros past their edges."""
        lines, loaded = [], dict[Value, str]()
        for weight in (factors(value)[1] for value in self._computed() if is_layer(value)):
            if (source := untransposed(weight)) not in loaded:
                tensor = self.stage.loads[source]
                loaded[source] = take_name(tensor.buffer.name, self._taken)
                lines.append(f"{loaded[source]} = {self._narrow(self.module.load(tensor, self._whole(tensor)))}")
            if weight is source:
                self._weights[weight] = loaded[source]
            elif weight not in self._weights:
                self._weights[weight] = take_name(f"{loaded[source]}_T", self._taken)
                lines.append(f"{self._weights[weight]} = {loaded[source]}.T")
        return self.module.function("load_weights", "", [*lines, f"return {tuple_of(self._weights.values())}"])

    def _computed(self) -> list[Value]:
        return [value for value in self.stage.body if value not in self.stage.loads]

    def _layers(self) -> str:
        stage, names = self.stage, self.names
        lines = [f"{tuple_of(self._weights.values())} = fixed"]
        for value in stage.body:
            if value.op == "number" and value not in stage.loads:
                names[value] = self._expression(value)
                continue
            lines.append(f"{names[value]} = {self._expression(value)}")
            if self._is_tested_later(value):
                self._signs[value] = take_name(f"{names[value]}_is_positive", self._taken)
                lines.append(f"{self._signs[value]} = signs({names[value]})")
            if any(arg is value for _, arg in stage.rounded_uses):
                self._rounded[value] = take_name(f"{names[value]}_{self.operand}", self._taken)
                lines.append(f"{self._rounded[value]} = {self._as_operand(value)}")
            for tensor in (write.tensor for write in stage.writes if write.value is value and write.how == "store"):
                terms = self._by_row(tensor, with_padding(self._axis(value.shape[1]), tensor))
                lines.append(self.module.store(tensor, terms, "", names[value]))
        lines.append(f"return {tuple_of(names[total] for total in self._totals)}")
        return self.module.function("layers", "fixed, acc, rows", lines)

    def _is_tested_later(self, value: Value) -> bool:
        """Whether a whole tile's signs are needed after the next matmul."""
        body = self.stage.body
        later = itertools.dropwhile(lambda each: each.op != "matmul", body[body.index(value) + 1 :])
        tests = (user for user in later if user not in self.stage.loads and user.op == "if_positive")
        return min(value.shape) > 1 and any(user.args[0] is value for user in tests)

    def _inside(self, value: Value, text: str, over_rows: bool) -> str:
        """Past the matrix's edges a tile holds what the formulas make of zeros, which may be NaN."""
        mask = mask_of([self._axis(value.shape[1]), *[self.rows] * over_rows])
        return f"tl.where({mask}, {text}, 0.0)" if mask else text

    def _as_operand(self, value: Value) -> str:
        if tensor := self.stage.loads.get(value):  # as it lies, so that it can go straight to shared memory
            return self._narrow(self.module.load(tensor, self._by_row(tensor, self._axis(value.shape[1]))))
        is_summed = any(arg is value and is_total(user) for user, arg in self.stage.rounded_uses)
        return f"narrow_in_pairs({self._inside(value, self.names[value], is_summed)}, {TYPES[self.operand]})"

    def _expression(self, value: Value) -> str:
        stage, columns = self.stage, self._axis(value.shape[1])
        if tensor := stage.loads.get(value):
            return f"{self.module.load(tensor, self._by_row(tensor, columns))}.to(tl.float32)"
        args = tiles_of(value)
        if value in self._totals:
            return self._added(value, f"acc[{list(self._totals).index(value)}]")
        if value.op == "matmul":
            zeros = f"tl.zeros(({self.rows.tile}, {columns.tile}), tl.float32)"
            return f'dot({self._rounded[args[0]]}, {self._weights[factors(value)[1]]}, {zeros}, "ieee")'
        names = {
            a: f"{self._rounded[a]}.to(tl.float32)" if (value, a) in stage.rounded_uses else self.names[a] for a in args
        }
        if value.op in ROW_REDUCTIONS:
            return along_row(value.op, names[args[0]], self._axis(args[0].shape[1]))
        if args and all(arg.op == "number" for arg in args):
            names = {arg: f"tl.full((1, 1), {name}, tl.float32)" for arg, name in names.items()}
        if value.op == "if_positive" and args[0] in self._signs:
            return f"where_signs({self._signs[args[0]]}, {names[args[1]]}, {names[args[2]]})"
        if value.op == "relu":  # in one instruction
            return f"positive_part({names[args[0]]})"
        return elementwise(value, names, stage.loads, ("rows", columns.name), self.module)

    # The sums over the rows

    def _is_by_dot(self, total: Value) -> bool:
        return (total, tiles_of(total)[0]) in self.stage.rounded_uses

    def _sum_shape(self, total: Value) -> tuple[int, int]:
        height, width = map(padded, total.shape)
        if is_gradient(total):
            return (width, height) if is_made_transposed(total, self.stage.loads) else (height, width)
        if self._is_by_dot(total):
            return width, 16
        return (self.rows.tile if width == 1 else self.rows.tile // 2), width

    def _added(self, total: Value, sums: str) -> str:
        if is_gradient(total):
            operands = tiles_of(total)[:: -1 if is_made_transposed(total, self.stage.loads) else 1]
            return f"add_outer({sums}, {', '.join(self._rounded[operand] for operand in operands)})"
        (terms,) = total.args
        if self._is_by_dot(total):
            ones = self._narrow(f"tl.full(({self.rows.tile}, 16), 1.0, tl.float32)")
            return f"add_outer({sums}, {self._rounded[terms]}, {ones})"
        name = self.names[terms]
        if total.op == "square_sum":
            squares = f"tl.sum({self._inside(terms, f'{name} * {name}', True)}, 1, keep_dims=True)"
            return f"{sums} + weighted_above({squares}, {', '.join(map(repr, total.detail))})"
        inside = self._inside(terms, name, True)
        return f"{sums} + {inside}" if total.shape[1] == 1 else f"add_row_pairs({sums}, {inside})"

    def _store_sum(self, write: Write, sums: str) -> str:
        if is_gradient(write.value):
            sums += ".T" * is_made_transposed(write.value, self.stage.loads)
        else:
            by_dot = self._is_by_dot(write.value)  # then its 16 columns are equal
            sums = f"tl.sum({sums}, 1)[None, :] / 16" if by_dot else f"tl.sum({sums}, 0, keep_dims=True)"
        return self.module.store(write.tensor, self._whole(write.tensor), "pid_m", sums)
