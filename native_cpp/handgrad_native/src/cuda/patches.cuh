// Loads and stores of a thread's patch, for the stages that the back ends print.
#pragma once

#include "cuda/functions.cuh"
#include "cuda/walk.cuh"

// Repeats a statement for every place (i, j) of a patch.
#define EACH(rows, columns)                                                                                            \
    _Pragma("unroll") for (int i = 0; i < rows; ++i) _Pragma("unroll") for (int j = 0; j < columns; ++j)

// How a tensor's columns lie. Past the first two, a patch's row is whole vectors, or the even or odd places of those.
enum class Columns { kOne, kStrided, kAdjacent, kMirrored, kEven, kOdd };

template <Columns kLie, int kColumns, class T, class At>
DEVICE void load_row(float (&values)[kColumns], const T* row, Index column_step, const At& at) {
    if constexpr (kLie == Columns::kOne || kLie == Columns::kStrided) {
        EACH(1, kColumns) values[j] = float(row[kLie == Columns::kOne ? 0 : at.column_to_read(j) * column_step]);
    } else if constexpr (kLie == Columns::kMirrored) {
        const auto vector = vector_at<kColumns>(row - at.column_to_read(0) - (kColumns - 1));
        EACH(1, kColumns) values[j] = float(vector.values[kColumns - 1 - j]);
    } else {
        constexpr int kStep = kLie == Columns::kAdjacent ? 1 : 2, kFirst = kLie == Columns::kOdd;
        const auto vector = vector_at<kStep * kColumns>(row - kFirst + kStep * at.column_to_read(0));
        EACH(1, kColumns) values[j] = float(vector.values[kFirst + kStep * j]);
    }
}

// `row_of(i)` is the tensor's row for the patch's. The members of a team each add up some of the parts.
template <Columns kLie, Partials kPartials, int kRows, int kColumns, class T, class At, class RowOf>
DEVICE void load_rows(float (&values)[kRows][kColumns], const Tensor<T>& tensor, const At& at, const RowOf& row_of) {
    if constexpr (kPartials == Partials::kOne) {
        EACH(kRows, 1) load_row<kLie>(values[i], tensor.at(row_of(i), 0), tensor.column_step, at);
    } else {
        EACH(kRows, kColumns) values[i][j] = kNothing<kPartials>;
#pragma unroll(kRows == 1 ? 8 : 2)
        for (int part = at.member; part < int(tensor.partials); part += at.team) {
            float terms[kRows][kColumns];
            EACH(kRows, 1) load_row<kLie>(terms[i], tensor.at(row_of(i), 0, part), tensor.column_step, at);
            EACH(kRows, kColumns) values[i][j] = combined<kPartials>(values[i][j], terms[i][j]);
        }
        EACH(kRows, kColumns) values[i][j] = over_threads<kPartials>(values[i][j], 1, at.team);
    }
}

template <Columns kLie, Partials kPartials, int kRows, int kColumns, class T, class At>
DEVICE void load(float (&values)[kRows][kColumns], const Tensor<T>& tensor, const At& at) {
    load_rows<kLie, kPartials>(values, tensor, at, [&](int i) { return at.row_to_read(i); });
}

// Row r is the tensor's row r − by, or zeros where it has no such row.
template <Columns kLie, Partials kPartials, int kRows, int kColumns, class T, class At>
DEVICE void load_shifted(float (&values)[kRows][kColumns], const Tensor<T>& tensor, const At& at, Index by,
                         Index rows) {
    const auto exists = [&](int i) { return 0 <= at.row(i) - by && at.row(i) - by < rows; };
    load_rows<kLie, kPartials>(values, tensor, at, [&](int i) { return exists(i) ? at.row(i) - by : 0; });
    EACH(kRows, kColumns) values[i][j] = exists(i) ? values[i][j] : 0.0f;
}

template <Columns, Partials kPartials, int kRows, int kColumns, class T, class At>
DEVICE void load_rolled(float (&values)[kRows][kColumns], const Tensor<T>& tensor, const At& at, Index by, Index rows) {
    EACH(kRows, kColumns) values[i][j] = kNothing<kPartials>;
    for (int part = 0; part < (kPartials == Partials::kOne ? 1 : int(tensor.partials)); ++part) {
        EACH(kRows, kColumns) {
            const Index column = at.column_to_read(j), row = rolled_row(at.row_to_read(i), column, by, rows);
            values[i][j] = combined<kPartials>(values[i][j], float(*tensor.at(row, column, part)));
        }
    }
}

// Asks for the block's share of a column before a matmul, so that the epilogue does not wait for it row by row.
template <class T> DEVICE void prefetch(const Tensor<T>& column, const Block& block, int threads) {
#ifdef __CUDA_ARCH__
    for (Index row = block.rows.first + threadIdx.x; row < block.rows.end; row += threads)
        for (int part = 0; part < int(column.partials); ++part)
            asm volatile("prefetch.global.L1 [%0];" ::"l"(column.at(row, 0, part)));
#endif
}

// From the results that a matmul has left in shared memory.
template <int kRows, int kColumns, class At>
DEVICE void load_results(float (&values)[kRows][kColumns], const float* results, int pitch, const At& at) {
    EACH(kRows, 1) {
        const int row = at.row_to_read(i) - at.block.rows.first;
        const auto vector = vector_at<kColumns>(results + row * pitch + at.own_column * kColumns);
        for (int k = 0; k < kColumns; ++k)
            values[i][k] = vector.values[k];
    }
}

// Each block of the depth writes its own part.
template <Columns kLie, int kRows, int kColumns, class T, class At>
DEVICE void store(const Tensor<T>& tensor, const float (&values)[kRows][kColumns], const At& at) {
    EACH(kRows, 1) {
        if (at.member != 0 || !at.has_row(i) || !at.has_column(0) || (kLie == Columns::kOne && at.own_column != 0))
            continue;
        T* row = tensor.at(at.row(i), 0, at.block.size_k.index);
        Vector<T, kColumns> vector;
#pragma unroll
        for (int k = 0; k < kColumns; ++k) {
            vector.values[k] = T(values[i][k]);
            if (kLie != Columns::kAdjacent && at.has_column(k))
                row[(at.column + k) * tensor.column_step] = vector.values[k];
        }
        if constexpr (kLie == Columns::kAdjacent)
            *reinterpret_cast<Vector<T, kColumns>*>(row + at.column) = vector;
    }
}
