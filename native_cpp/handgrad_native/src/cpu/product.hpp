// out = a b, for any strides, in three layers.
//   blocking      a thread takes a block of `out`, and walks the depth in slabs whose operands fit its L2 cache
//   packing       each slab is copied into panels, in the order that the micro-kernel reads, padded with zeros
//   micro-kernel  a tile of `out` stays in registers while one panel of a meets one panel of b
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "cpu/lanes.hpp"

constexpr int kTileRows =
    kRegisters == 32 ? 12 : 6; // 2 kTileRows sums, two vectors of b and one of a fill the registers
constexpr int kTileColumns = 2 * kLanes;
constexpr int kBlockRows = 240, kBlockColumns = 256, kSlab = 256;

struct alignas(64) Panels {
    float a[kBlockRows * kSlab], b[kSlab * kBlockColumns];
};

// Copies `count` floats that lie `step` apart, and fills up to kWidth with zeros.
template <int kWidth> INLINE void copy_padded(float* target, const float* source, Index step, Index count) {
    if (step == 1 && count >= kWidth)
        __builtin_memcpy(target, source, sizeof(float) * kWidth);
    else
        for (Index i = 0; i < kWidth; ++i)
            target[i] = i < count ? source[i * step] : 0.0f;
}

// Panel p holds [depth][kWidth]: the values p kWidth … of each of `depth` lines.
template <int kWidth>
void pack_across(float* panels, const float* source, Index line_step, Index step, Index depth, Index count) {
    for (Index k = 0; k < depth; ++k)
        for (Index first = 0; first < count; first += kWidth)
            copy_padded<kWidth>(panels + first * kSlab + k * kWidth, source + k * line_step + first * step, step,
                                count - first);
}

// Panel p holds [kTileRows][kSlab]. Rows that already run along the depth are copied as they are, not transposed.
inline void pack_along(float* panels, const float* source, Index row_step, Index step, Index depth, Index rows) {
    for (Index row = 0; row < ceil_div(rows, kTileRows) * kTileRows; ++row) {
        float* target = panels + row * kSlab;
        if (row >= rows)
            std::fill_n(target, depth, 0.0f);
        else if (step == 1)
            std::copy_n(source + row * row_step, depth, target);
        else
            for (Index k = 0; k < depth; ++k)
                target[k] = source[row * row_step + k * step];
    }
}

struct Tile {
    float* out;
    Index row_step, rows, columns; // only the first rows × columns of the tile exist
    bool add;                      // false for the first slab, since `out` starts out as garbage
};

// tile (+)= Σ_k a[row, k] b[k, column], with a[row, k] at a[row kRowStep + k kDepthStep] and b as
// [depth][kTileColumns].
template <int kRowStep, int kDepthStep>
void micro_kernel(const float* a, const float* b, Index depth, const Tile& tile) {
    Lanes sums[kTileRows][2] = {};
    for (Index k = 0; k < depth; ++k, a += kDepthStep, b += kTileColumns) {
        const Lanes left = load_lanes(b), right = load_lanes(b + kLanes);
#pragma GCC unroll 12
        for (int row = 0; row < kTileRows; ++row) {
            sums[row][0] += a[row * kRowStep] * left;
            sums[row][1] += a[row * kRowStep] * right;
        }
    }
#pragma GCC unroll 12
    for (int row = 0; row < kTileRows; ++row)
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
            const Index count = smaller(kLanes, tile.columns - half * kLanes);
            if (row >= tile.rows || count <= 0)
                continue;
            float* out = tile.out + row * tile.row_step + half * kLanes;
            store_lanes(out, tile.add ? sums[row][half] + load_lanes(out, 1, count) : sums[row][half], 1, count);
        }
}

// The columns of `out` are adjacent.
inline void product_block(const Product<float, float>& p, const Block& block) {
    thread_local const auto panels = std::make_unique<Panels>();
    const Index rows = block.rows.size(), columns = block.columns.size();
    const bool along = std::abs(p.a.column_step) <= std::abs(p.a.row_step);
    const auto multiply = along ? micro_kernel<kSlab, 1> : micro_kernel<1, kTileRows>;
    for (Index k = block.depth.first; k < block.depth.end; k += kSlab) {
        const Index depth = smaller(kSlab, block.depth.end - k);
        const float *a = p.a.at(block.rows.first, k), *b = p.b.at(k, block.columns.first);
        if (along)
            pack_along(panels->a, a, p.a.row_step, p.a.column_step, depth, rows);
        else
            pack_across<kTileRows>(panels->a, a, p.a.column_step, p.a.row_step, depth, rows);
        pack_across<kTileColumns>(panels->b, b, p.b.row_step, p.b.column_step, depth, columns);
        for (Index row = 0; row < rows; row += kTileRows)
            for (Index column = 0; column < columns; column += kTileColumns) {
                float* out = p.out.at(block.rows.first + row, block.columns.first + column, block.depth.index);
                const Tile tile{out, p.out.row_step, rows - row, columns - column, k > block.depth.first};
                multiply(panels->a + row * kSlab, panels->b + column * kSlab, depth, tile);
            }
    }
}
