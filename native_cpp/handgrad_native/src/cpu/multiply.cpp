// The matmul alone, for its tests and its benchmark.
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
    matmul(multiplier->team, matrix(words[0]), matrix(words[1]), matrix(words[2]));
}
}
#pragma GCC visibility pop
