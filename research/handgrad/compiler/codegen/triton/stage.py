"""Writes one stage's callbacks, and the call that passes them to a plain kernel."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from handgrad.compiler.codegen.triton.formulas import elementwise, variable_names
from handgrad.compiler.codegen.triton.module import TYPES, Axis, KernelModule, Terms, mask_of, with_padding
from handgrad.compiler.codegen.triton.operands import OperandLoader
from handgrad.compiler.gpu.plan import Prologue, Stage, Tensor, Write
from handgrad.model import SUMS, Precision, Value
from handgrad.model.primitives import MOVES, ROW_REDUCTIONS
from handgrad_kernels.tiles import Tiles

_WIDENED = ".to(tl.float32)"
_OVER_ROWS = ("column_sum", "square_sum")


def tuple_of(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def record(name: str, fields: Mapping[str, object]) -> str:
    """Returns the text that makes a named tuple, with four fields on each line."""
    texts = [f"{field}={value}," for field, value in fields.items()]
    lines = [" ".join(texts[start : start + 4]) for start in range(0, len(texts), 4)]
    return "\n        ".join([f"{name}(", *lines]) + "\n    )"


def _weighted(squares: str, write: Write) -> str:
    limit, weight = write.detail
    return f"weighted_above({squares}, {limit!r}, {weight!r})"


def _passes_registers(source: Tensor | Prologue) -> bool:
    return isinstance(source, Prologue) or source.is_rearranged


def is_large(stage: Stage[Tiles]) -> bool:
    """32-bit offsets are faster, and do while no buffer, with a tile's overhang, reaches 2³¹ elements."""
    return any(tensor.buffer.elements >= 2**30 for tensor in stage.tensors())


def is_whole_window(tensor: Tensor) -> bool:
    """Whether TMA can move its tiles as they lie, with no partial sums to add up."""
    return tensor.buffer.width in (0, tensor.shape[1]) and tensor.window == tensor and tensor.partials == 1


def has_plain_operands(stage: Stage[Tiles]) -> bool:
    """Whether TMA can load the operands of its matmuls as they lie."""
    operands = itertools.chain(*stage.matmuls.values())
    return all(isinstance(each, Tensor) and each.window and not each.is_rearranged for each in operands)


def moved_tiles(stage: Stage[Tiles]) -> list[Tensor]:
    """Returns the matrices of its own shape that its epilogue loads and stores."""
    return [t for t in (*stage.loads.values(), *(write.tensor for write in stage.writes)) if t.shape == stage.shape]


def has_sums(stage: Stage[Tiles]) -> bool:
    return any(value.op in SUMS for value in stage.body if value not in stage.loads)


def is_by_column(stage: Stage[Tiles]) -> bool:
    """Whether no column of its epilogue needs another, so that it can take them in subtiles."""
    are_whole = all(w.how in ("store", "column_sum") and w.value.shape == stage.shape for w in stage.writes)
    return are_whole and not (stage.side_sums or has_sums(stage))


def along_row(op: str, name: str, columns: Axis) -> str:
    """The columns past the end of the matrix hold garbage, or what the formula makes of zeros."""
    function, outside = ("tl.sum", "0.0") if op == "row_sum" else ("tl.max", '-float("inf")')
    return f"{function}({f'tl.where({columns.mask}, {name}, {outside})' if columns.mask else name}, 1, keep_dims=True)"


def records(stage: Stage[Tiles], callbacks: Mapping[str, str]) -> tuple[str, str]:
    """Returns the texts that make its `KernelConfig` and its `Callbacks`."""
    tiles = stage.tiling
    sizes = ("block_m", "block_n", "block_k", "rows_per_cta", "k_per_cta", "split_k", "stages", "warps")
    config = {"M": stage.shape[0], "GRID_M": tiles.row_blocks, "GRID_N": tiles.column_blocks}
    config |= {size.upper(): getattr(tiles, size) for size in sizes}
    index = {"INDEX": "tl.int64" if is_large(stage) else "tl.int32"}
    return record("KernelConfig", config | index), record("Callbacks", callbacks)


def kernel_call(stage: Stage[Tiles], pid: str, callbacks: Mapping[str, str], options: Iterable[str]) -> str:
    """Returns the statement that passes the callbacks to the stage's plain kernel."""
    tiles, arguments = stage.tiling, [pid, "args", *records(stage, callbacks), *options]
    kernel = "stationary_matmul" if tiles.is_stationary else "rowwise" if stage.kind == "group_dot" else stage.kind
    return f"{kernel}(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"


class CallbackGenerator:
    def __init__(self, stage: Stage[Tiles], module: KernelModule, precision: Precision) -> None:
        self.stage, self.module, self.precision, self.names = stage, module, precision, variable_names(stage)
        self.rows, self.columns = self._axis("rows", 0), self._axis("columns", 1)
        self.columns = replace(self.columns, tile=self.columns.tile // stage.tiling.subtiles)
        self.callbacks: dict[str, str] = {}  # the fields of `handgrad_kernels.interface.Callbacks`
        self.returned: list[str] = []  # what the epilogue returns after the terms of its sums

    def kernel_call(self, pid: str) -> str:
        """Adds the stage's callbacks to the module, and returns the statement that runs the stage."""
        stage, options = self.stage, []
        if stage.kind == "matmul":
            settings = self._matmul_loaders()
            options = [] if stage.tiling.is_stationary else [settings]
        elif stage.kind == "thin_matmul":
            options.append(self._thin_loaders())
        elif stage.matmuls:
            self._group_loaders()
        self._epilogue()
        return kernel_call(stage, pid, self.callbacks, options)

    def _axis(self, name: str, dimension: int) -> Axis:
        """Returns a tile of indices along M, N or K."""
        tiles = self.stage.tiling
        tile = (tiles.block_m, tiles.block_n, tiles.block_k)[dimension]
        per_cta = (tiles.rows_per_cta, tiles.block_n, tiles.k_per_cta)[dimension]
        return Axis.over(name, (*self.stage.shape, self.stage.size_k)[dimension], tile, per_cta)

    # The operands

    def _matmul_loaders(self) -> str:
        """Returns the `MatmulOptions` that go with the callbacks."""
        stage, tiles = self.stage, self.stage.tiling
        loader = functools.partial(OperandLoader, stage, self.module, ".to(tl.int64)" * is_large(stage))
        pairs = [pair for value, pair in stage.matmuls.items() if value in self.names]
        lefts, rights = zip(*((loader(tiles.block_m).callback(a), loader().callback(b)) for a, b in pairs), strict=True)
        self.callbacks |= {"LOAD_A": tuple_of(lefts), "LOAD_B": tuple_of(rights)}
        sides = {total: self._side_terms(formula) for total, formula in stage.side_sums.items() if total in self.names}
        if sides:
            loads = (loader(tiles.side_rows).callback(terms, v.op == "column_sum") for v, terms in sides.items())
            self.callbacks["LOAD_SIDE"] = tuple_of(loads)
        if stage.addends:
            self.callbacks["ADDENDS"] = tuple_of(itertools.starmap(self._addend, stage.addends))
        shared = [*itertools.chain(*pairs, *stage.addends), *(sides.values() if tiles.computes_once else ())]
        left = pairs[0][0]
        options = {
            "OPERAND": TYPES[self.precision.operand],
            "PRECISION": '"tf32"' if self.precision.name == "tf32" else '"ieee"',
            "K_IS_BATCH": left.value.op == "transpose" if isinstance(left, Prologue) else left.is_column_major,
            "LOOK_AHEAD": tiles.looks_ahead and any(_passes_registers(a) for a, _ in pairs),
            "READS_TILES": any(map(_passes_registers, shared)),
            "SIDE_M": tiles.side_rows,
            "SHARES_SIDE": not tiles.computes_once,
            "SIDE_BY_DOT": tuple(isinstance(terms, Tensor) for terms in sides.values()),
            "EDGE": tiles.skipped,
            "SUBTILES": tiles.subtiles,
        }
        return record("MatmulOptions", options)

    def _addend(self, a: Tensor, b: Tensor) -> str:
        size_k = a.shape[1]
        tiles = self.stage.tiling.with_k(size_k)
        own = replace(self.stage, size_k=size_k, tiling=tiles)
        loader = functools.partial(OperandLoader, own, self.module, ".to(tl.int64)" * is_large(own))
        return f"Addend({loader(tiles.block_m).callback(a)}, {loader().callback(b)}, {size_k}, {tiles.block_k})"

    def _side_terms(self, formula: Prologue) -> Tensor | Prologue:
        """Returns a plain tensor if the tensor cores are to take the sum."""
        tensor, tiles = formula.loads.get(formula.value), self.stage.tiling
        return tensor if tensor and tiles.computes_once and not tiles.is_small else formula

    def _plain_loaders(self, a: tuple[str, Terms], b: tuple[str, Terms]) -> None:
        """Each operand is given as the parameters of its callback, and its offsets in terms of those."""
        for field, tensor, (parameters, terms) in zip(("LOAD_A", "LOAD_B"), self.stage.operands, (a, b), strict=True):
            lines = [f"return {self.module.load(tensor, terms)}"]
            self.callbacks[field] = tuple_of([self.module.function(f"load_{tensor.buffer.name}", parameters, lines)])

    def _thin_loaders(self) -> str:
        x, w = self.stage.operands
        x_terms = [(self._axis("rows", 0), x.strides[0]), (self._axis("columns", 2), 1)]
        self._plain_loaders(("rows, columns", x_terms), ("rows, columns", self._weight_terms(w)))
        return f"PIECES={self.stage.tiling.pieces}"

    def _group_loaders(self) -> None:
        (x, other), is_dot = self.stage.operands, self.stage.kind == "group_dot"
        samples, groups, members = map(self._axis, ("samples", "groups", "members"), (0, 1, 2) if is_dot else (2, 0, 1))
        size = self.stage.size_k if is_dot else self.stage.shape[1]
        x_terms = [(samples, x.strides[0]), (groups, size * x.strides[1]), (members, x.strides[1])]
        terms = list(zip((groups, members) if is_dot else (samples, groups), other.broadcast_strides, strict=True))
        self._plain_loaders(("samples, groups, members", x_terms), ("samples, groups, members", terms))

    def _weight_terms(self, tensor: Tensor) -> Terms:
        """Returns the offsets into the weights of a thin matmul, or into a weight gradient."""
        dimensions = (2, 1) if self.stage.kind == "thin_matmul" else (1, 2)
        return list(zip(map(self._axis, ("rows", "columns"), dimensions), tensor.strides, strict=True))

    # The epilogue

    def _epilogue(self) -> None:
        stage, names = self.stage, self.names
        made = [value for value in (*stage.matmuls, *stage.side_sums) if value in names]
        # A number is written where it is used, unless it is stored or meets only other numbers and so must be a tile.
        tiles = {write.value for write in stage.writes}
        tiles |= {arg for value in stage.body if all(a.op == "number" for a in value.args) for arg in value.args}
        lines = {}
        for value in (value for value in stage.body if value not in made):
            if value.op == "number" and value not in tiles and value not in stage.loads:
                names[value] = self._expression(value)
            else:
                lines[value] = f"{names[value]} = {self._expression(value)}"
        is_loop = stage.kind != "matmul" or stage.tiling.is_stationary  # over the rows
        first = self._setup(lines, is_loop)
        sums = [write for write in stage.writes if write.how in _OVER_ROWS]
        outers = [write for write in stage.writes if write.how == "outer"]
        body = [*(f"{names[value]} = acc[{index}]" for index, value in enumerate(made)), *first, *lines.values()]
        # Triton may load a small tile once for each layout that it needs, and in several warps. TMA loads it once.
        overwrites = stage.overwrites and not stage.tiling.is_stationary
        body += ["tl.debug_barrier()"] * overwrites
        body += [self._row_write(write) for write in stage.writes if write not in sums + outers]
        body.append(f"return {tuple_of([*map(self._terms, sums + outers), *self.returned])}")
        last = "off_m, off_n, " * (stage.kind == "matmul") + ("fixed" if is_loop else "side_rows, fixed")
        self.callbacks["EPILOGUE"] = self.module.function("epilogue", f"acc, rows, columns, pid_n, pid_k, {last}", body)
        self._finish(sums, outers)

    def _setup(self, lines: dict[Value, str], is_loop: bool) -> list[str]:
        """Takes what comes early out of `lines`, and returns the lines that the epilogue starts with.

        A small matmul mostly waits for memory, so its epilogue's loads come before the loop over K. They are widened
        later, since that would wait for them.
        """
        stage, names = self.stage, self.names
        if not is_loop and stage.tiling.is_small and stage.tiling.subtiles == 1:
            whole = {value for value, tensor in stage.loads.items() if tensor.partials == 1 and not tensor.maxima}
            early = {value: lines.pop(value).removesuffix(_WIDENED) for value in list(lines) if value in whole}
            return self._in_setup(early, "rows, columns") + [f"{names[v]} = {names[v]}{_WIDENED}" for v in early]
        fixed = {value: lines.pop(value) for value in list(lines) if value.shape[0] == 1 < stage.shape[0]}
        return self._in_setup(fixed, "columns") if is_loop else list(fixed.values())

    def _in_setup(self, lines: dict[Value, str], parameters: str) -> list[str]:
        """Returns the line that hands their values to the epilogue."""
        if not lines:
            return []
        shared = tuple_of(self.names[value] for value in lines)
        self.callbacks["SETUP"] = self.module.function("setup", parameters, [*lines.values(), f"return {shared}"])
        return [f"{shared} = fixed"]

    def _terms(self, write: Write) -> str:
        """In a matmul, squares are first summed along each row, since a tile of sums would take many registers."""
        name, mask = self.names[write.value], self.columns.mask
        if write.how != "square_sum":
            return name
        squares = f"tl.where({mask}, {name} * {name}, 0.0)" if mask else f"{name} * {name}"
        return _weighted(f"tl.sum({squares}, 1, keep_dims=True)", write) if self.stage.kind == "matmul" else squares

    def _sum_width(self, write: Write) -> int:
        is_wide = self.stage.kind != "matmul" if write.how == "square_sum" else self._column_terms(write)
        return self.columns.tile if is_wide else 1

    def _store_sum(self, write: Write, sums: str) -> str:
        if write.how == "square_sum" and self.stage.kind != "matmul":
            sums = _weighted(sums, write)
        tiles, over_rows = self.stage.tiling, f"tl.sum({sums}, 0, keep_dims=True)"
        if write.how == "column_sum":
            return self.module.store(write.tensor, self._column_terms(write), "pid_m", over_rows)
        pid_n = tiles.skipped[1] or f"tl.min(columns) // {tiles.block_n}"
        across = write.tensor.partials // tiles.row_blocks
        pid = f"(pid_m * {across} + {pid_n})" if across > 1 else "pid_m"
        return self.module.store(write.tensor, [], pid, f"tl.sum({over_rows}, 1, keep_dims=True)")

    def _finish(self, sums: list[Write], outers: list[Write]) -> None:
        """Adds the callbacks that store a CTA's partial sums over the rows."""
        if sums:
            lines = [self._store_sum(write, f"sums[{index}]") for index, write in enumerate(sums)]
            self.callbacks["FINISH"] = self.module.function("finish", "sums, columns, pid_m", lines)
            self.callbacks["SUM_WIDTHS"] = tuple_of(map(self._sum_width, sums))
        if outers:
            dw = "dw.permute(0, 2, 1)" if self.stage.kind == "thin_matmul" else "tl.sum(dw, 0, keep_dims=True)"
            lines = [self.module.store(w.tensor, self._weight_terms(w.tensor), "pid_m", dw) for w in outers]
            stores = (self.module.function("store_dw", "dw, rows, columns, pid_m", [line]) for line in lines)
            self.callbacks["STORE_DW"] = tuple_of(stores)

    def _expression(self, value: Value) -> str:
        if tensor := self.stage.loads.get(value):
            loaded = self._load_value(value, tensor)
            is_relative = tensor.maxima and not tensor.combine
            return f"plus_by_tile({loaded}, {self._load_maxima(tensor)})" if is_relative else loaded
        if value.op in ROW_REDUCTIONS:
            return self._along_row(value.op, value.args[0])
        return elementwise(value, self.names, self.stage.loads, ("rows", "columns"), self.module)

    def _descriptor(self, tensor: Tensor) -> str | None:
        """In a matmul's epilogue, TMA moves whole tiles of 16-bit values while other work goes on."""
        stage, tiles = self.stage, self.stage.tiling
        pays = tiles.is_stationary or (tensor.buffer.dtype != "fp32" and tiles.uses_tma and not tiles.is_small)
        if pays and tensor.shape == stage.shape and is_whole_window(tensor):
            return self.module.descriptor(tensor, (tiles.block_m, self.columns.tile))
        return None

    def _load_value(self, value: Value, tensor: Tensor) -> str:
        fits_registers = self.columns.tile <= 128  # beside the sums, since such a tile arrives all at once
        if value.op not in MOVES and fits_registers and (descriptor := self._descriptor(tensor)):
            return f"{descriptor}.load([off_m, off_n]).to(tl.float32)"
        rows, height = self.rows, tensor.shape[0]
        if value.op not in MOVES and tensor.shape == self.stage.shape and self._is_mirrored(tensor):
            # Each vector is loaded as it lies, and then reversed.
            vectors = [(replace(self.columns, name="columns // 8"), -8), (Axis("columns % 8", 8), 1)]
            loaded = self.module.load(replace(tensor, offset=tensor.offset - 7), [(rows, tensor.strides[0]), *vectors])
            return f"flip_vectors({loaded}).to(tl.float32)"
        if value.op == "shift":
            moved = f"(rows - {value.detail})"
            inside = [rows.mask, f"({moved} >= 0)", f"({moved} < {height})"]
            rows = Axis(moved, rows.tile, " & ".join(filter(None, inside)))
        elif value.op == "roll":
            moved = f"((rows - {value.detail} * columns + {height}) % {height})"
            rows = Axis(moved, rows.tile * self.columns.tile, mask_of([rows, self.columns]))
        terms = [(rows, tensor.strides[0])] * (height > 1 or rows is not self.rows)
        terms += [(with_padding(self.columns, tensor), tensor.strides[1])] * (tensor.shape[1] > 1)
        elements = min(math.prod(axis.tile for axis, _ in terms), self.rows.tile * self.columns.tile)
        return self.module.load_value(tensor, terms, elements)

    def _load_maxima(self, tensor: Tensor) -> str:
        """Loads one column for each tile of the stage that wrote `tensor`, among those that this tile overlaps."""
        assert tensor.maxima
        count = max(1, self.columns.tile // tensor.tile_width)
        first = "off_n" if self.stage.kind == "matmul" else f"pid_n * {self.columns.tile}"
        index = f"({first} // {tensor.tile_width} + tl.arange(0, {count})[None, :])"
        tiles = Axis(index, count, f"({index} < {tensor.maxima.partials})")
        return self.module.load(tensor.maxima, [(self.rows, 1), (tiles, tensor.maxima.partial_stride)])

    def _is_mirrored(self, tensor: Tensor) -> bool:
        is_whole = (
            tensor.partials == 1 and min(tensor.shape) > 1 and tensor.shape[1] % 8 == 0 and self.columns.tile >= 8
        )
        return is_whole and tensor.strides[1] == -1 and tensor.window is not None

    def _along_row(self, op: str, value: Value) -> str:
        return along_row(op, self.names[value], self.columns)

    def _column_terms(self, write: Write) -> list[tuple[Axis, int]]:
        """Returns no terms if the value is one column of a wider stage."""
        columns = with_padding(self.columns, write.tensor)
        return [(columns, write.tensor.strides[1])] * (write.value.shape[1] == self.stage.shape[1])

    def _store(self, tensor: Tensor, text: str) -> str | None:
        """Returns the line that stores a tile by TMA, if TMA is to store it."""
        descriptor = self._descriptor(tensor)
        return descriptor and f"{descriptor}.store([off_m, off_n], narrow({text}, {TYPES[tensor.buffer.dtype]}))"

    def _row_write(self, write: Write) -> str:
        tensor = write.tensor.T if write.how == "side_sum" and write.value.op == "column_sum" else write.tensor
        text = self.names[write.value]
        if tensor.maxima:
            text = f"below({text}, {self._along_row('row_max', write.value)})"
        if write.how == "store" and (line := self._store(tensor, text)):
            return line
        if write.how in ROW_REDUCTIONS:
            return self._store_column(tensor, "rows", "pid_n", self._along_row(write.how, write.value))
        if write.how == "exp_sum":
            return self._store_column(tensor, "rows", "pid_n", along_row("row_sum", f"fast_exp({text})", self.columns))
        if write.how == "store" and (columns := self._column_terms(write)):
            return self.module.store(tensor, [(self.rows, tensor.strides[0]), *columns], "pid_k", text)
        return self._store_column(tensor, "side_rows" if write.how == "side_sum" else "rows", "pid_k", text)

    def _store_column(self, tensor: Tensor, rows: str, pid: str, text: str) -> str:
        return self.module.store(tensor, [(self._axis(rows, 0), tensor.strides[0])], pid, text)
