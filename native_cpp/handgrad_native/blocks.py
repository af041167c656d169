"""What the tile rules of Triton and of CUDA both start from: a GPU's limits, and how to cut a size into blocks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    capability: int  # whose features the kernels may use
    multiprocessors: int
    shared_bytes: int

    @property
    def has_tma(self) -> bool:
        """Whether to use the Tensor Memory Accelerator. Later GPUs have one too, but it is not measured on them."""
        return self.capability == 90

    @property
    def cublas_workspace(self) -> int:
        """The size in bytes that cuBLAS's manual advises. XLA gives cuBLAS the same."""
        return 2**25 if self.capability >= 90 else 2**22

    @property
    def overlaps_launches(self) -> bool:
        """Whether to use programmatic dependent launch."""
        return self.capability == 90


class Tiling:
    """How a back end divides a stage among CTAs. The planner knows no more of it than this."""

    whole: tuple[int, int, int]  # the stage's M, N and K
    rows_per_cta: int  # these three are one CTA's share of those
    block_n: int
    k_per_cta: int
    block_k: int  # how many terms of a matmul's sum a CTA holds at once

    @property
    def row_blocks(self) -> int:
        return ceil_div(self.whole[0], self.rows_per_cta)

    @property
    def column_blocks(self) -> int:
        return ceil_div(self.whole[1], self.block_n)

    @property
    def split_k(self) -> int:
        return ceil_div(self.whole[2], self.k_per_cta)

    @property
    def ctas(self) -> int:
        return self.row_blocks * self.column_blocks * self.split_k


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def cover(size: int, least: int, most: int) -> int:
    """The least power of two that covers `size`, kept within the bounds."""
    return max(least, min(1 << max(0, size - 1).bit_length(), most))


def share(total: int, blocks: int, tile: int) -> int:
    """A whole number of tiles, such that at most `blocks` blocks of that size cover `total`."""
    return tile * ceil_div(ceil_div(total, tile), max(1, blocks))
