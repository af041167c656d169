// The elementwise functions.
#pragma once

#include "cuda/stage.cuh"

namespace op {

DEVICE float if_positive(float test, float then, float otherwise) { return test > 0.0f ? then : otherwise; }

DEVICE float abs(float x) { return fabsf(x); }

DEVICE float exp(float x) { return __expf(x); }

DEVICE float log(float x) { return logf(x); }

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

DEVICE float tanh(float x) { return tanhf(x); }

DEVICE float dropout_keep(Index row, Index column, DropoutKey key, unsigned threshold) {
    return odd_hash(unsigned(key.rows + row)) * odd_hash(unsigned(key.columns + column)) >= threshold ? 1.0f : 0.0f;
}

} // namespace op
