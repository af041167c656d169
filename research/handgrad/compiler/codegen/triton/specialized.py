"""Says which launches take Hopper's warp-specialized kernel, and writes their jobs."""

import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from handgrad.compiler.codegen.triton.module import TYPES, KernelModule
from handgrad.compiler.codegen.triton.stage import (
    CallbackGenerator,
    has_plain_operands,
    is_by_column,
    is_whole_window,
    moved_tiles,
    record,
    records,
    tuple_of,
)
from handgrad.compiler.gpu.plan import Stage, Tensor
from handgrad.compiler.identifiers import take_name
from handgrad.model import MOVES, Precision, Value
from handgrad.model.primitives import ROW_REDUCTIONS
from handgrad_kernels.tiles import Tiles
from handgrad_native.blocks import Limits

_PIECE = 128, 64  # of a result, or of what its epilogue loads, that TMA moves at once
_MOST_LOADS = 2
_TERMS_SAVED = 128  # the kernel saves about as much time on each tile as this many terms along K take


def specializes(stages: Sequence[Stage[Tiles]], limits: Limits) -> bool:
    """It pays for a long epilogue, if the CTAs come in several waves. A bare matmul gains about 1%."""
    return (
        all(stage.kind == "matmul" and _has_plain_loop(stage) and _has_plain_epilogue(stage) for stage in stages)
        and any(map(_has_long_epilogue, stages))
        and sum(stage.tiling.ctas for stage in stages) > limits.multiprocessors
    )


def _by_tma(tensor: Tensor) -> bool:
    return is_whole_window(tensor) and tensor.buffer.dtype != "fp32"


def _has_long_epilogue(stage: Stage[Tiles]) -> bool:
    moved = moved_tiles(stage)
    return all(map(_by_tma, moved)) and (len(moved) > 1 or any(write.how == "exp_sum" for write in stage.writes))


def _edge_costs_little(tiles: Tiles) -> bool:
    """The kernel has no narrow tiles, so it also multiplies the columns past the end of the matrix."""
    _, n, k = tiles.whole
    return len(tiles.with_narrow_edge()) == 1 or (-n % tiles.block_n) * k <= _TERMS_SAVED * n


def _has_plain_loop(stage: Stage[Tiles]) -> bool:
    """Whether TMA loads its operands as they lie, for one tile of 128 × 256, or for two halves that share A."""
    tiles, pairs = stage.tiling, list(stage.matmuls.values())
    return (
        tiles.uses_tma
        and (tiles.block_m, len(pairs) * tiles.block_n, tiles.block_k, tiles.warps) == (128, 256, 64, 8)
        and tiles.tiles_per_cta == 1
        and len(pairs) <= 2
        and not (stage.side_sums or stage.addends)
        and _edge_costs_little(tiles)
        and has_plain_operands(stage)
        and all(isinstance(each, Tensor) and each.buffer.dtype != "fp32" for each in itertools.chain(*pairs))
        and all((a, b.is_column_major) == (pairs[0][0], pairs[0][1].is_column_major) for a, b in pairs)
        and all(value in stage.body for value in stage.matmuls)
    )


def _has_plain_epilogue(stage: Stage[Tiles]) -> bool:
    """In Gluon each tile needs a layout. The code that adds partial sums, moves rows or draws masks names none."""
    loads = [tensor for tensor in stage.loads.values() if 1 not in tensor.shape]
    by_row = all(w.how in ("store", "exp_sum", *ROW_REDUCTIONS) and w.value.shape[0] > 1 for w in stage.writes)
    return (
        (len(loads) <= _MOST_LOADS if is_by_column(stage) else by_row and not loads)
        and all(tensor.shape == stage.shape and _by_tma(tensor) for tensor in loads)
        and all(_by_tma(tensor) or tensor.buffer.dtype == "fp32" for tensor in moved_tiles(stage))
        and all(tensor.partials == 1 and not tensor.maxima for tensor in stage.loads.values())
        and not any(value.op in MOVES or value.op == "dropout_keep" for value in stage.body)
    )


def specialized_call(
    stages: Sequence[Stage[Tiles]], module: KernelModule, precision: Precision, limits: Limits
) -> tuple[str, int]:
    """Returns the statement that runs the stages, and the number of CTAs.

    One stage alone is persistent. Tiles of several differ in their work, so the GPU deals those out, one to a CTA.
    """
    firsts = list(itertools.accumulate((stage.tiling.ctas for stage in stages), initial=0))
    ctas = limits.multiprocessors if len(stages) == 1 else firsts[-1]
    jobs = "".join(f"{_JobGenerator(stage, module, precision).job()},\n" for stage in stages)
    return f"specialized_matmuls(args, (\n{textwrap.indent(jobs, '    ')}), {tuple_of(firsts)}, {ctas})", ctas


class _JobGenerator(CallbackGenerator):
    def __init__(self, stage: Stage[Tiles], module: KernelModule, precision: Precision) -> None:
        subtiles = stage.tiling.block_n // _PIECE[1] if is_by_column(stage) else 1
        writes = sorted(stage.writes, key=lambda write: write.how != "row_sum")  # which frees their terms' registers
        stage = replace(stage, tiling=replace(stage.tiling, subtiles=subtiles), writes=writes)
        super().__init__(stage, module, precision)
        self._loads: list[str] = []
        self._stores: list[str] = []

    def job(self) -> str:
        """Returns the text that makes a `Job`."""
        tiles, (a, b) = self.stage.tiling, self.stage.matmuls[next(iter(self.stage.matmuls))]
        assert isinstance(a, Tensor)
        self._epilogue()
        fields = {
            "a": self._operand(a, (tiles.block_m, tiles.block_k)),
            "b": tuple_of(self._operand(b, (tiles.block_k, tiles.block_n)) for _, b in self.stage.matmuls.values()),
            "loads": tuple_of(self._loads),
            "stores": tuple_of(self._stores),
            "A_IS_TRANSPOSED": a.is_column_major,
            "B_IS_TRANSPOSED": b.is_column_major,
            "SUBTILES": tiles.subtiles,
        }
        absent = {"SETUP": "None", "FINISH": "None"}  # Gluon cannot pass a default of None to other warps
        config, callbacks = records(self.stage, absent | self.callbacks)
        return record("Job", fields | {"config": config, "fn": callbacks})

    def _operand(self, tensor: Tensor, box: tuple[int, int]) -> str:
        assert tensor.window
        return self.module.descriptor(tensor.window, box[::-1] if tensor.is_column_major else box)

    def _load_value(self, value: Value, tensor: Tensor) -> str:
        if tensor.shape != self.stage.shape:
            return super()._load_value(value, tensor)
        self._loads.append(self.module.descriptor(tensor, _PIECE))
        return f"acc[{len(self.stage.matmuls) + len(self._loads) - 1}].to(tl.float32)"

    def _store(self, tensor: Tensor, text: str) -> str | None:
        if tensor.shape != self.stage.shape or not _by_tma(tensor):
            return None
        self._stores.append(self.module.descriptor(tensor, _PIECE))
        self.returned.append(name := take_name("stored", {*self.names.values(), *self.returned}))
        return f"{name} = narrow({text}, {TYPES[tensor.buffer.dtype]})"

    def _store_column(self, tensor: Tensor, rows: str, pid: str, text: str) -> str:
        """Stores it as a vector. In a tile's layout, each thread would store it once for each of its columns."""
        return super()._store_column(tensor, "side_rows", pid, f"tl.sum({text}, 1)")
