// The matmul as a textbook writes it: the control for what blocking and vectors are worth. Rows are dense.
#include "common.hpp"

#pragma GCC visibility push(default)
extern "C" {

void loops_ijk(const float* a, const float* b, float* out, Index rows, Index size_k, Index columns) {
    for (Index i = 0; i < rows; ++i)
        for (Index j = 0; j < columns; ++j) {
            float sum = 0;
            for (Index k = 0; k < size_k; ++k)
                sum += a[i * size_k + k] * b[k * columns + j];
            out[i * columns + j] = sum;
        }
}

void loops_ikj(const float* a, const float* b, float* out, Index rows, Index size_k, Index columns) {
    for (Index i = 0; i < rows; ++i) {
        for (Index j = 0; j < columns; ++j)
            out[i * columns + j] = 0;
        for (Index k = 0; k < size_k; ++k)
            for (Index j = 0; j < columns; ++j)
                out[i * columns + j] += a[i * size_k + k] * b[k * columns + j];
    }
}
}
#pragma GCC visibility pop
