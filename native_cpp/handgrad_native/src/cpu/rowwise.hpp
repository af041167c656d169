// Runs a printed row-wise stage over its grid, one vector of columns at a time.
//
// A stage is a struct with a `grid`, the tensors `sums` (kRowSums sums along rows, then kColumnSums sums over rows),
// and `compute(at, terms)`, which does its loads and stores at one place and gives each sum its term. Bit k of
// kRowMaxima makes the k-th row sum a maximum.
#pragma once

#include "cpu/lanes.hpp"
#include "cpu/threads.hpp"

constexpr int kMostBlockColumns = 1024;

// `count` neighbouring columns of one row.
struct Place {
    Index row, column, count;
};

template <Parts kParts, class LoadPart> INLINE Lanes combine_parts(Index parts, const LoadPart& load_part) {
    Lanes value = load_part(0);
    if constexpr (kParts != Parts::kOne)
        for (Index part = 1; part < parts; ++part)
            value = kParts == Parts::kMax ? larger(value, load_part(part)) : value + load_part(part);
    return value;
}

template <Columns kColumns, Parts kParts> INLINE Lanes load(const Tensor<float>& tensor, Place at) {
    return combine_parts<kParts>(tensor.parts, [&](Index part) __attribute__((always_inline)) {
        if constexpr (kColumns == Columns::kOne)
            return splat(*tensor.at(at.row, 0, part));
        const Index step = kColumns == Columns::kAdjacent ? 1 : tensor.column_step;
        return load_lanes(tensor.at(at.row, 0, part) + at.column * step, step, at.count);
    });
}

template <Columns kColumns, Parts kParts>
INLINE Lanes load_shifted(const Tensor<float>& tensor, Place at, Index by, Index rows) {
    const Index row = at.row - by;
    return 0 <= row && row < rows ? load<kColumns, kParts>(tensor, {row, at.column, at.count}) : Lanes{};
}

template <Columns, Parts kParts>
INLINE Lanes load_rolled(const Tensor<float>& tensor, Place at, Index step, Index rows) {
    return combine_parts<kParts>(tensor.parts, [&](Index part) {
        Lanes value{};
        for (Index lane = 0, column = at.column; lane < at.count; ++lane, ++column)
            value[lane] = *tensor.at(rolled_row(at.row, column, step, rows), column, part);
        return value;
    });
}

template <Columns kColumns> INLINE void store(const Tensor<float>& tensor, Place at, Lanes value) {
    const Index step = kColumns == Columns::kAdjacent ? 1 : tensor.column_step;
    store_lanes(tensor.at(at.row, 0) + at.column * step, value, step, at.count);
}

INLINE Lanes column_index(Place at) { return __builtin_convertvector(lane_numbers() + std::int32_t(at.column), Lanes); }

INLINE Lanes dropout_keep(Place at, DropoutKey key, Index threshold) {
    const WordLanes columns = odd_hash((WordLanes)lane_numbers() + std::uint32_t(key.columns + at.column));
    return columns * odd_hash(std::uint32_t(key.rows + at.row)) >= std::uint32_t(threshold) ? splat(1) : Lanes{};
}

// The stage comes by value, so that the compiler knows that no store changes its pointers and steps.
template <class Stage> void rowwise_block(const Stage stage, const Block& block) {
    constexpr int kRowSums = Stage::kRowSums, kColumnSums = Stage::kColumnSums;
    const auto is_max = [](int k) { return (Stage::kRowMaxima >> k & 1) != 0; };
    const auto nothing = [&](int k) { return splat(is_max(k) ? -__builtin_inff() : 0.0f); };
    const Index first = block.columns.first, end = block.columns.end;
    Lanes row_sums[kRowSums + 1], column_sums[kColumnSums + 1][kMostBlockColumns / kLanes];
    for (int k = 0; k < kColumnSums; ++k)
        for (Index i = 0; i < ceil_div(end - first, kLanes); ++i)
            column_sums[k][i] = Lanes{};

    const auto visit = [&](Place at) __attribute__((always_inline)) {
        Lanes terms[kRowSums + kColumnSums + 1];
        stage.compute(at, terms);
#pragma GCC unroll 8
        for (int k = 0; k < kRowSums; ++k) {
            const Lanes term = at.count == kLanes ? terms[k] : lane_numbers() < int(at.count) ? terms[k] : nothing(k);
            row_sums[k] = is_max(k) ? larger(row_sums[k], term) : row_sums[k] + term;
        }
#pragma GCC unroll 8
        for (int k = 0; k < kColumnSums; ++k)
            column_sums[k][std::uint64_t(at.column - first) / kLanes] += terms[kRowSums + k];
    };

    for (Index row = block.rows.first; row < block.rows.end; ++row) {
        for (int k = 0; k < kRowSums; ++k)
            row_sums[k] = nothing(k);
        Index column = first;
        for (; column + kLanes <= end; column += kLanes)
            visit({row, column, kLanes});
        if (column < end)
            visit({row, column, end - column});
        for (int k = 0; k < kRowSums; ++k)
            *stage.sums[k].at(row, 0, block.columns.index) = is_max(k) ? max_of(row_sums[k]) : sum_of(row_sums[k]);
    }
    for (int k = 0; k < kColumnSums; ++k)
        __builtin_memcpy(stage.sums[kRowSums + k].at(0, first, block.rows.index), column_sums[k],
                         sizeof(float) * (end - first));
}

#define ROWWISE_KERNEL(name, Stage)                                                                                    \
    extern "C" void name(const void* arguments, Threads& threads) {                                                    \
        const auto& stage = *static_cast<const Stage*>(arguments);                                                     \
        threads.for_each_block(stage.grid, [&](const Block& block) { rowwise_block(stage, block); });                  \
    }
