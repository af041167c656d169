// Loads and stores of a thread's patch, for the generated stages and epilogues.
#pragma once

#include "cuda/tile_iterator.cuh"

// The layout of a tensor's columns. From kAdjacent on, a patch's row is whole vectors, or half of their elements.
enum class Columns { kOne, kStrided, kAdjacent, kMirrored, kEven, kOdd };

template <Columns kLayout, int kColumns, class T, class At>
DEVICE void load_row(float (&values)[kColumns], const T* row, Index column_stride, const At& at) {
    if constexpr (kLayout == Columns::kOne || kLayout == Columns::kStrided) {
        EACH(1, kColumns) values[j] = float(row[kLayout == Columns::kOne ? 0 : at.column_to_read(j) * column_stride]);
    } else if constexpr (kLayout == Columns::kMirrored) {
        const auto vector = vector_at<kColumns>(row - at.column_to_read(0) - (kColumns - 1));
        EACH(1, kColumns) values[j] = float(vector.values[kColumns - 1 - j]);
    } else {
        constexpr int kStep = kLayout == Columns::kAdjacent ? 1 : 2, kFirst = kLayout == Columns::kOdd;
        const auto vector = vector_at<kStep * kColumns>(row - kFirst + kStep * at.column_to_read(0));
        EACH(1, kColumns) values[j] = float(vector.values[kFirst + kStep * j]);
    }
}

// `row_of(i)` is the tensor's row for the patch's. The members of a team each add up some of the partial sums.
template <Columns kLayout, Partials kPartials, int kRows, int kColumns, class T, class At, class RowOf>
DEVICE void load_rows(float (&values)[kRows][kColumns], const Tensor<T>& tensor, const At& at, const RowOf& row_of) {
    if constexpr (kPartials == Partials::kOne) {
        EACH(kRows, 1) load_row<kLayout>(values[i], tensor.at(row_of(i), 0), tensor.column_stride, at);
    } else {
        EACH(kRows, kColumns) values[i][j] = kIdentity<kPartials>;
#pragma unroll(kRows == 1 ? 8 : 2)
        for (int partial = at.member; partial < int(tensor.partials); partial += at.team) {
            float terms[kRows][kColumns];
            EACH(kRows, 1) load_row<kLayout>(terms[i], tensor.at(row_of(i), 0, partial), tensor.column_stride, at);
            EACH(kRows, kColumns) values[i][j] = combined<kPartials>(values[i][j], terms[i][j]);
        }
        EACH(kRows, kColumns) values[i][j] = warp_reduce<kPartials>(values[i][j], 1, at.team);
    }
}

template <Columns kLayout, Partials kPartials, int kRows, int kColumns, class T, class At>
DEVICE void load(float (&values)[kRows][kColumns], const Tensor<T>& tensor, const At& at) {
    load_rows<kLayout, kPartials>(values, tensor, at, [&](int i) { return at.row_to_read(i); });
}

// Row r is the tensor's row r − by, or zeros where it has no such row.
template <Columns kLayout, Partials kPartials, int kRows, int kColumns, class T, class At>
DEVICE void load_shifted(float (&values)[kRows][kColumns], const Tensor<T>& tensor, const At& at, Index by,
                         Index rows) {
    const auto exists = [&](int i) { return 0 <= at.row(i) - by && at.row(i) - by < rows; };
    load_rows<kLayout, kPartials>(values, tensor, at, [&](int i) { return exists(i) ? at.row(i) - by : 0; });
    EACH(kRows, kColumns) values[i][j] = exists(i) ? values[i][j] : 0.0f;
}

template <Columns, Partials kPartials, int kRows, int kColumns, class T, class At>
DEVICE void load_rolled(float (&values)[kRows][kColumns], const Tensor<T>& tensor, const At& at, Index by, Index rows) {
    EACH(kRows, kColumns) values[i][j] = kIdentity<kPartials>;
    for (int partial = 0; partial < (kPartials == Partials::kOne ? 1 : int(tensor.partials)); ++partial) {
        EACH(kRows, kColumns) {
            const Index column = at.column_to_read(j), row = rolled_row(at.row_to_read(i), column, by, rows);
            values[i][j] = combined<kPartials>(values[i][j], float(*tensor.at(row, column, partial)));
        }
    }
}

// Asks for the block's share of a column before a matmul, so that the epilogue does not wait for it row by row.
template <class T> DEVICE void prefetch(const Tensor<T>& column, const Block& block, int threads) {
#ifdef __CUDA_ARCH__
    for (Index row = block.rows.first + threadIdx.x; row < block.rows.end; row += threads)
        for (int partial = 0; partial < int(column.partials); ++partial)
            asm volatile("prefetch.global.L1 [%0];" ::"l"(column.at(row, 0, partial)));
#endif
}

// The start of an epilogue: reads the results that a matmul has left in shared memory.
template <int kRows, int kColumns, class At>
DEVICE void load_results(float (&values)[kRows][kColumns], const float* results, int pitch, const At& at) {
    EACH(kRows, 1) {
        const int row = at.row_to_read(i) - at.block.rows.first;
        const auto vector = vector_at<kColumns>(results + row * pitch + at.own_column * kColumns);
        for (int k = 0; k < kColumns; ++k)
            values[i][k] = vector.values[k];
    }
}

// With split-K, each split writes its own partial sum.
template <Columns kLayout, int kRows, int kColumns, class T, class At>
DEVICE void store(const Tensor<T>& tensor, const float (&values)[kRows][kColumns], const At& at) {
    EACH(kRows, 1) {
        if (at.member != 0 || !at.has_row(i) || !at.has_column(0) || (kLayout == Columns::kOne && at.own_column != 0))
            continue;
        T* row = tensor.at(at.row(i), 0, at.block.size_k.index);
        Vector<T, kColumns> vector;
#pragma unroll
        for (int k = 0; k < kColumns; ++k) {
            vector.values[k] = T(values[i][k]);
            if (kLayout != Columns::kAdjacent && at.has_column(k))
                row[(at.column + k) * tensor.column_stride] = vector.values[k];
        }
        if constexpr (kLayout == Columns::kAdjacent)
            *reinterpret_cast<Vector<T, kColumns>*>(row + at.column) = vector;
    }
}
