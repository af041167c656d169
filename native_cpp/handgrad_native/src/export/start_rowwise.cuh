// Starts elementwise work. Its body does the loads and stores of one place, and returns a term for each sum.
#pragma once

#include <type_traits>

#include "export/device_matrix.cuh"

#include "cuda/rowwise.cuh"

using namespace op;

DEVICE float relu(float x) { return x < 0.0f ? 0.0f : x; }

template <class Element> DEVICE float load(const Matrix<Element>& m, Place at) {
    return load<Columns::kStrided, Parts::kOne>(m, at);
}

template <class Element> DEVICE void store(const Matrix<Element>& m, Place at, float value) {
    store<Columns::kStrided>(m, at, value);
}

template <class Element> DEVICE float shift_rows(const Matrix<Element>& m, Place at, Index by) {
    return load_shifted<Columns::kStrided, Parts::kOne>(m, at, by, m.rows);
}

template <class Element> DEVICE float roll_columns(const Matrix<Element>& m, Place at, Index step) {
    return load_rolled<Columns::kStrided, Parts::kOne>(m, at, step, m.rows);
}

DEVICE float dropout_keep(DropoutKey key, unsigned threshold, Index top, Place at) {
    return dropout_keep(Place{top + at.row, at.column}, key, threshold);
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

template <Kind... kKinds> constexpr unsigned bits_of_maxima() {
    unsigned bits = 0, next = 1;
    ((bits |= kKinds == Kind::kRowMax ? next : 0, next *= 2), ...);
    return bits;
}

// What rowwise_block takes. The sums along rows come first.
template <class Body, Kind... kKinds> struct Stage {
    static constexpr int kSums = sizeof...(kKinds), kColumnSums = (0 + ... + (kKinds == Kind::kColumnSum));
    static constexpr int kRowSums = kSums - kColumnSums;
    static constexpr unsigned kRowMaxima = bits_of_maxima<kKinds...>();

    Grid grid;
    Body body;
    Matrix<float> sums[kSums + 1];

    DEVICE void compute(Place at, float* terms) const {
        if constexpr (kSums == 0) {
            body(at);
        } else {
            const Terms<kSums> made = body(at);
            for (int k = 0; k < kSums; ++k)
                terms[k] = made.terms[k];
        }
    }
};

template <class AnyStage> __global__ void __launch_bounds__(kRowwiseThreads) rowwise_kernel(const AnyStage stage) {
    rowwise_block(stage);
}

// Four blocks for each multiprocessor.
inline Grid rowwise_grid(Index rows, Index columns) {
    Index width = kItems;
    while (width < smaller(columns, kItems * kWarp))
        width *= 2;
    const Index blocks_down = 4 * multiprocessors() / ceil_div(columns, width);
    return {rows, columns, 1, block_size(rows, blocks_down, kRowwiseThreads * kItems / width), width, 1};
}

template <Parts kParts, class Element> struct AddUp {
    Matrix<float> parts;
    Matrix<Element> total;

    DEVICE void operator()(Place at) const { store(total, at, load<Columns::kStrided, kParts>(parts, at)); }
};

// The parts are added in order and with no atomics, so the same inputs give the same bits.
template <Parts kParts, class Element> void add_up(const Matrix<float>& parts, const Matrix<Element>& total) {
    using Adding = Stage<AddUp<kParts, Element>>;
    launch(rowwise_kernel<Adding>, kRowwiseThreads, 0, Adding{rowwise_grid(total.rows, total.columns), {parts, total}});
}

template <class Body, Kind... kKinds, class... Elements>
void rowwise(Workspace& memory, Index rows, Index columns, const Body& body, const Sum<kKinds, Elements>&... sums) {
    const Grid grid = rowwise_grid(rows, columns);
    const Stage<Body, kKinds...> stage{
        grid,
        body,
        {(kKinds == Kind::kColumnSum ? memory.parts(ceil_div(rows, grid.block_rows), 1, columns)
                                     : memory.parts(ceil_div(columns, grid.block_columns), rows, 1))...}};
    launch(rowwise_kernel<Stage<Body, kKinds...>>, kRowwiseThreads, 0, stage);
    [[maybe_unused]] int k = 0;
    (add_up<(kKinds == Kind::kRowMax ? Parts::kMax : Parts::kSum)>(stage.sums[k++], sums.total), ...);
}

// Starts a kernel whose blocks along the depth each write a part of `out`.
template <class B, class Element>
void start_in_parts(void (*kernel)(Product<Operand, B>), int threads, int shared_bytes, Workspace& memory, Grid grid,
                    const Matrix<Operand>& a, const Matrix<B>& b, const Matrix<Element>& out) {
    const Index count = ceil_div(grid.depth, grid.block_depth);
    if constexpr (std::is_same_v<Element, float>)
        if (count == 1)
            return launch(kernel, threads, shared_bytes, {grid, a.to_read(), b.to_read(), out});
    const Matrix<float> parts = memory.parts(count, out.rows, out.columns);
    launch(kernel, threads, shared_bytes, {grid, a.to_read(), b.to_read(), parts});
    add_up<Parts::kSum>(parts, out);
}
