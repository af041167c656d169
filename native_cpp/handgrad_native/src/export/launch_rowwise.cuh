// Launches elementwise work. Its body does the loads and stores of one place, and returns a term for each sum.
#pragma once

#include <type_traits>

#include "export/device_matrix.cuh"

#include "cuda/tile_iterator.cuh"

using namespace op;

using Lanes = float;

struct Place {
    Index row, column;
};

DEVICE float splat(float value) { return value; }

template <class Element> DEVICE float load(const Matrix<Element>& m, Place at) {
    return float(*m.at(at.row, at.column));
}

template <class Element> DEVICE void store(const Matrix<Element>& m, Place at, float value) {
    *m.at(at.row, at.column) = Element(value);
}

template <class Element> DEVICE float shift_rows(const Matrix<Element>& m, Place at, Index by) {
    return 0 <= at.row - by && at.row - by < m.rows ? load(m, {at.row - by, at.column}) : 0.0f;
}

template <class Element> DEVICE float roll_columns(const Matrix<Element>& m, Place at, Index step) {
    return load(m, {rolled_row(at.row, at.column, step, m.rows), at.column});
}

DEVICE float column_index(Place at) { return float(at.column); }

DEVICE float dropout_keep(DropoutKey key, unsigned threshold, Index top, Place at) {
    return op::dropout_keep(top + at.row, at.column, key, threshold);
}

template <int kSums> struct Terms {
    float terms[kSums];
};

template <Kind kKind, class Element> struct Sum {
    Matrix<Element> total;
};

template <class Element> Sum<Kind::kRowSum, Element> row_sum(const Matrix<Element>& total) { return {total}; }

template <class Element> Sum<Kind::kRowMax, Element> row_max(const Matrix<Element>& total) { return {total}; }

template <class Element> Sum<Kind::kColumnSum, Element> column_sum(const Matrix<Element>& total) { return {total}; }

template <Kind kKind> constexpr Partials kPartialsOf = kKind == Kind::kRowMax ? Partials::kMax : Partials::kSum;

constexpr int kRowwiseThreads = 256, kItems = 4; // a thread takes this many neighbouring columns
constexpr int kRowwiseBytes = sizeof(float) * kRowwiseThreads * kItems;

template <class Body, int kSums> struct Stage {
    Grid grid;
    Body body;
    Matrix<float> partials[kSums + 1];
};

template <class Body, Kind... kKinds>
__global__ void __launch_bounds__(kRowwiseThreads) rowwise_kernel(const Stage<Body, sizeof...(kKinds)> stage) {
    constexpr int kSums = sizeof...(kKinds);
    [[maybe_unused]] const Kind kinds[] = {kKinds..., Kind::kRowSum};
    TileIterator<1, kItems> at(stage.grid.block(blockIdx.x), kRowwiseThreads, stage.grid.block_columns);
    float column_sums[kSums + 1][kItems] = {};
    for (; at.has_rows(); at.advance()) {
        float terms[kSums + 1][1][kItems] = {};
#pragma unroll
        for (int j = 0; j < kItems; ++j) {
            if (!at.has_row(0) || !at.has_column(j))
                continue;
            if constexpr (kSums == 0) {
                stage.body(Place{at.row(0), at.column + j});
            } else {
                const Terms<kSums> made = stage.body(Place{at.row(0), at.column + j});
                for (int k = 0; k < kSums; ++k)
                    terms[k][0][j] = made.terms[k];
            }
        }
#pragma unroll
        for (int k = 0; k != kSums; ++k) {
            if (kinds[k] == Kind::kColumnSum)
                add_rows(column_sums[k], terms[k], at);
            else if (kinds[k] == Kind::kRowSum)
                store_along_rows<Partials::kSum>(stage.partials[k], terms[k], at);
            else
                store_along_rows<Partials::kMax>(stage.partials[k], terms[k], at);
        }
    }
#pragma unroll
    for (int k = 0; k != kSums; ++k)
        if (kinds[k] == Kind::kColumnSum)
            store_over_rows(stage.partials[k], column_sums[k], at.block.columns.size(), at);
}

// Four blocks for each multiprocessor.
inline Grid rowwise_grid(Index rows, Index columns) {
    Index width = kItems;
    while (width < smaller(columns, kItems * kWarp))
        width *= 2;
    const Index blocks_down = 4 * multiprocessors() / ceil_div(columns, width);
    return {rows, columns, 1, block_size(rows, blocks_down, kRowwiseThreads * kItems / width), width, 1};
}

template <Partials kPartials, class Element> struct AddUp {
    Matrix<float> partials;
    Matrix<Element> total;

    DEVICE void operator()(Place at) const {
        float value = kIdentity<kPartials>;
#pragma unroll 8
        for (Index partial = 0; partial < partials.partials; ++partial)
            value = combined<kPartials>(value, *partials.at(at.row, at.column, partial));
        store(total, at, value);
    }
};

// The partial sums are added in order and with no atomics, so the same inputs give the same bits.
template <Partials kPartials, class Element> void add_up(const Matrix<float>& partials, const Matrix<Element>& total) {
    const Grid grid = rowwise_grid(total.rows, total.columns);
    launch(rowwise_kernel<AddUp<kPartials, Element>>, kRowwiseThreads, 0, {grid, {partials, total}, {}});
}

template <class Body, Kind... kKinds, class... Elements>
void rowwise(Workspace& memory, Index rows, Index columns, const Body& body, const Sum<kKinds, Elements>&... sums) {
    const Grid grid = rowwise_grid(rows, columns);
    const Stage<Body, sizeof...(kKinds)> stage{
        grid,
        body,
        {(kKinds == Kind::kColumnSum ? memory.partials(ceil_div(rows, grid.block_rows), 1, columns)
                                     : memory.partials(ceil_div(columns, grid.block_columns), rows, 1))...}};
    launch(rowwise_kernel<Body, kKinds...>, kRowwiseThreads, kRowwiseBytes, stage);
    [[maybe_unused]] int k = 0;
    (add_up<kPartialsOf<kKinds>>(stage.partials[k++], sums.total), ...);
}

// The arguments of every kind of matmul.
template <class B, class Result> struct Matmul {
    Grid grid;
    Tensor<Operand> a;
    Tensor<B> b;
    Tensor<Result> out;
};
