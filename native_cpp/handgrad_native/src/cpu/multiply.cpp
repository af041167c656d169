// Lone matmuls, for tests, benchmarks and controls: ours, and a textbook's.
#include "cpu/matmul.hpp"

#pragma GCC visibility push(default)
extern "C" {

struct Multiplier {
    ThreadPool pool;
    Team team{pool};
};

Multiplier* open_multiplier(int threads) { return new Multiplier{ThreadPool(threads)}; }

// Each matrix is five words: its address, its shape and its strides.
void multiply(Multiplier* multiplier, const Index (*words)[5]) {
    const auto matrix = [](const Index* word) {
        return Matrix(reinterpret_cast<float*>(word[0]), word[1], word[2], word[3], word[4]);
    };
    const FlushSubnormals mode;
    matmul(multiplier->team, matrix(words[0]), matrix(words[1]), matrix(words[2]));
}

// The control for what blocking and vectors are worth. Rows are dense.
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
