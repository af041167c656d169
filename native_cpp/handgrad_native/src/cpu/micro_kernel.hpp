// The innermost layer of a matmul: one tile of the result stays in registers through the whole loop over K.
#pragma once

#include "cpu/prefetcher.hpp"

// A tile of 6 rows by kTileVectors vectors, one row of b and one float of a just fit in the registers.
constexpr int kTileVectors = kRegisters == 32 ? 4 : 2, kTileColumns = kTileVectors * kLanes;

// A load whose result is used many times. Left alone, GCC would repeat it in each multiplication.
INLINE Lanes load_once(const float* source, Index count = kLanes) {
    Lanes lanes = load_lanes(source, count);
#ifdef __AVX2__
    asm("" : "+v"(lanes));
#endif
    return lanes;
}

// out (+)= a b, for a few rows of a with any strides, and a panel of b whose rows can be read in whole vectors.
struct Tile {
    const float *a, *b;
    float* out;
    Index rows, columns, size_k;
    Index a_row_stride, a_stride, b_stride, out_stride;
    bool add;
};

// A step along K loads kRows + kVectors times and multiplies kRows × kVectors times, so loads are not the limit.
template <int kRows, int kVectors> void micro_kernel(const Tile& tile, Prefetcher& prefetcher) {
    Index offsets[kRows]; // rows past the end repeat the last one, and are not stored
    Lanes sums[kRows][kVectors];
    UNROLL
    for (int i = 0; i < kRows; ++i) {
        const Index row = smaller(i, tile.rows - 1);
        offsets[i] = row * tile.a_row_stride;
        UNROLL
        for (int j = 0; j < kVectors; ++j) {
            __builtin_prefetch(tile.out + row * tile.out_stride + j * kLanes, 1);
            sums[i][j] = Lanes{};
        }
    }

    const Index a_stride = tile.a_stride, b_stride = tile.b_stride;
    const float *a = tile.a, *b = tile.b;
    for (Index left = tile.size_k; left > 0; left -= 64) {
        const Index steps = smaller(64, left);
        prefetcher.advance(steps * kRows * kVectors);
#pragma GCC unroll 4
        for (Index step = steps; step > 0; --step, a += a_stride, b += b_stride) {
            Lanes right[kVectors];
            UNROLL
            for (int j = 0; j < kVectors; ++j)
                right[j] = load_once(b + j * kLanes);
            UNROLL
            for (int i = 0; i < kRows; ++i) {
                const Lanes factor = splat(a[offsets[i]]);
                UNROLL
                for (int j = 0; j < kVectors; ++j)
                    sums[i][j] += factor * right[j];
            }
        }
    }

    const auto finish = [&, out = tile.out, stride = tile.out_stride](Index rows, Index last, bool add) ALWAYS_INLINE {
        UNROLL
        for (int i = 0; i < kRows; ++i) {
            if (i >= rows)
                break;
            UNROLL
            for (int j = 0; j < kVectors; ++j) {
                float* place = out + i * stride + j * kLanes;
                const Index count = j == kVectors - 1 ? last : kLanes;
                store_lanes(place, add ? sums[i][j] + load_lanes(place, count) : sums[i][j], count);
            }
        }
    };
    if (tile.rows < kRows || tile.columns < kVectors * kLanes)
        finish(tile.rows, tile.columns - (kVectors - 1) * kLanes, tile.add);
    else if (tile.add)
        finish(kRows, kLanes, true);
    else
        finish(kRows, kLanes, false);
}

// A narrower tile is taller, since it takes eight independent sums to keep both multipliers busy.
inline Index tile_rows(Index columns) { return columns > kTileColumns - kLanes ? 6 : 8; }

// Runs the micro-kernel that suits the tile's shape.
template <int kVectors = kTileVectors> INLINE void multiply_tile(const Tile& tile, Prefetcher& prefetcher) {
    if constexpr (kVectors > 1)
        if (tile.columns <= (kVectors - 1) * kLanes)
            return multiply_tile<kVectors - 1>(tile, prefetcher);
    if constexpr (kVectors < kTileVectors)
        micro_kernel<8, kVectors>(tile, prefetcher);
    else if (tile.rows > 4)
        micro_kernel<6, kVectors>(tile, prefetcher);
    else
        micro_kernel<4, kVectors>(tile, prefetcher);
}

// The same for at most four columns, which would leave most lanes empty: here the lanes run along K, and are
// added up at the end. a has contiguous rows, b has contiguous columns, and out has any strides.
inline void dot_kernel(const Matrix a, const Matrix b, const Matrix out, bool add, Prefetcher& prefetcher) {
    constexpr int kRows = kRegisters / 8, kColumns = 4;
    for (Index top = 0; top < a.rows; top += kRows) {
        Lanes sums[kRows * kColumns];
        UNROLL
        for (Lanes& sum : sums)
            sum = Lanes{};
        const auto step = [&](Index k, Index count) ALWAYS_INLINE {
            Lanes right[kColumns];
            UNROLL
            for (int j = 0; j < kColumns; ++j)
                right[j] = load_once(b.at(0, smaller(j, b.columns - 1)) + k, count);
            UNROLL
            for (int i = 0; i < kRows; ++i) {
                const Lanes left = load_once(a.at(smaller(top + i, a.rows - 1), 0) + k, count);
                UNROLL
                for (int j = 0; j < kColumns; ++j)
                    sums[i * kColumns + j] += left * right[j];
            }
        };
        Index k = 0;
        while (k + kLanes <= a.columns) {
            const Index steps = smaller(8, (a.columns - k) / kLanes);
            prefetcher.advance(steps * kRows * kColumns);
            for (const Index end = k + steps * kLanes; k < end; k += kLanes)
                step(k, kLanes);
        }
        if (k < a.columns)
            step(k, a.columns - k);
        float totals[kRows * kColumns];
        UNROLL
        for (int i = 0; i < kRows * kColumns; i += kLanes)
            store_lanes(totals + i, sums_of<kLanes>(sums + i));
        for (Index i = 0; i < smaller(kRows, a.rows - top); ++i)
            for (Index j = 0; j < b.columns; ++j)
                *out.at(top + i, j) = totals[i * kColumns + j] + (add ? *out.at(top + i, j) : 0.0f);
    }
}
