// The elementwise operations that are not rows of the table of functions, which is written into the generated code.
#pragma once

#include <cmath>

#include "cuda/stage.cuh"

namespace op {

DEVICE float if_positive(float test, float then, float otherwise) { return test > 0.0f ? then : otherwise; }

DEVICE float dropout_keep(Index row, Index column, DropoutKey key, unsigned threshold) {
    return odd_hash(unsigned(key.rows + row)) * odd_hash(unsigned(key.columns + column)) >= threshold ? 1.0f : 0.0f;
}

} // namespace op
