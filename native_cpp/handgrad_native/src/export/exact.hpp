// The reference that the gradients are checked against: plain loops in double precision.
//
// Every number carries its derivative along one direction in the space of the parameters. So one forward pass gives
// gradient · direction exactly, with no backward pass and no step size.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "common.hpp"

namespace exact {

struct Dual {
    double value = 0, slope = 0;
};

inline Dual plus(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }

inline Dual times(Dual a, Dual b) { return {a.value * b.value, a.slope * b.value + a.value * b.slope}; }

struct Matrix {
    Index rows = 1, columns = 1;
    std::vector<Dual> cells;

    Matrix(double number = 0) : cells{{number, 0}} {}

    template <class Cell> Matrix(Index rows, Index columns, const Cell& cell) : rows(rows), columns(columns) {
        for (Index i = 0; i < rows; ++i)
            for (Index j = 0; j < columns; ++j)
                cells.push_back(cell(i, j));
    }

    // A single row or column stands for all.
    Dual operator()(Index i, Index j) const { return cells[(rows > 1 ? i * columns : 0) + (columns > 1 ? j : 0)]; }

    Matrix T() const {
        return {columns, rows, [&](Index i, Index j) { return (*this)(j, i); }};
    }

    Matrix cut_rows(Index first, Index count, Index step = 1) const {
        return {count, columns, [&](Index i, Index j) { return (*this)(first + i * step, j); }};
    }

    Matrix cut_columns(Index first, Index count, Index step = 1) const { return T().cut_rows(first, count, step).T(); }
};

template <class Function> Matrix cellwise(const Matrix& a, const Matrix& b, const Function& function) {
    const Index rows = a.rows > 1 ? a.rows : b.rows, columns = a.columns > 1 ? a.columns : b.columns;
    return {rows, columns, [&](Index i, Index j) { return function(a(i, j), b(i, j)); }};
}

// The chain rule, for a function that gives its value and its derivative.
template <class Function> Matrix chain(const Matrix& a, const Function& function) {
    return {a.rows, a.columns, [&](Index i, Index j) {
                const Dual outer = function(a(i, j).value);
                return Dual{outer.value, outer.slope * a(i, j).slope};
            }};
}

inline Matrix operator+(const Matrix& a, const Matrix& b) { return cellwise(a, b, plus); }

inline Matrix operator*(const Matrix& a, const Matrix& b) { return cellwise(a, b, times); }

inline Matrix operator-(const Matrix& a) { return -1.0 * a; }

inline Matrix operator-(const Matrix& a, const Matrix& b) { return a + -b; }

inline Matrix operator/(const Matrix& a, const Matrix& b) {
    return a * chain(b, [](double v) { return Dual{1 / v, -1 / (v * v)}; });
}

inline Matrix if_positive(const Matrix& test, const Matrix& then, const Matrix& otherwise) {
    const Matrix all = test + then + otherwise; // for its shape
    return {all.rows, all.columns, [&](Index i, Index j) { return (test(i, j).value > 0 ? then : otherwise)(i, j); }};
}

inline std::vector<Matrix> relu_inputs; // from the last reference_loss, in the order of kReluBiases

inline Matrix matmul(const Matrix& a, const Matrix& b) {
    Matrix out(a.rows, b.columns, [](Index, Index) { return Dual{}; });
    for (Index i = 0; i < a.rows; ++i)
        for (Index k = 0; k < a.columns; ++k) {
            const Dual factor = a(i, k), *terms = &b.cells[k * b.columns];
            Dual* sums = &out.cells[i * b.columns];
            for (Index j = 0; j < b.columns; ++j)
                sums[j] = plus(sums[j], times(factor, terms[j]));
        }
    return out;
}

// Combines each run of `length` neighbours in a row into one number.
inline Matrix reduced(const Matrix& a, Index length, Dual (*combine)(Dual, Dual)) {
    return {a.rows, a.columns / length, [&](Index i, Index k) {
                const Dual* run = &a.cells[i * a.columns + k * length];
                return std::accumulate(run + 1, run + length, *run, combine);
            }};
}

inline Matrix group_dot(const Matrix& x, const Matrix& w) {
    const Matrix weights(1, x.columns, [&](Index, Index j) { return w(j / w.columns, j % w.columns); });
    return reduced(x * weights, w.columns, plus);
}

inline Matrix row_sum(const Matrix& a) { return reduced(a, a.columns, plus); }

inline Matrix column_sum(const Matrix& a) { return row_sum(a.T()).T(); }

inline Matrix row_max(const Matrix& a) {
    return reduced(a, a.columns, [](Dual most, Dual next) { return next.value > most.value ? next : most; });
}

template <class... Matrices> Matrix join(const Matrix& a, const Matrices&... others) {
    if constexpr (sizeof...(others) == 0) {
        return a;
    } else {
        const Matrix b = join(others...);
        return {a.rows, a.columns + b.columns,
                [&](Index i, Index j) { return j < a.columns ? a(i, j) : b(i, j - a.columns); }};
    }
}

template <class... Matrices> Matrix stack(const Matrices&... pieces) { return join(pieces.T()...).T(); }

inline Matrix shift_rows(const Matrix& a, Index by, Index rows) {
    return {rows, a.columns, [&](Index i, Index j) { return 0 <= i - by && i - by < a.rows ? a(i - by, j) : Dual{}; }};
}

inline Matrix roll_columns(const Matrix& a, Index step, Index columns) {
    return {a.rows, columns, [&](Index i, Index j) { return a((i - step * j + a.rows) % a.rows, j); }};
}

inline Matrix column_index(Index columns) {
    return {1, columns, [](Index, Index j) { return Dual{double(j), 0}; }};
}

inline Matrix dropout_keep(DropoutKey key, std::uint32_t threshold, Index rows, Index columns) {
    return {rows, columns, [&](Index i, Index j) {
                return Dual{odd_hash(key.rows + i) * odd_hash(key.columns + j) >= threshold ? 1.0 : 0.0, 0};
            }};
}

} // namespace exact
