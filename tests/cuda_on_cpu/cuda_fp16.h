#pragma once

#include "cuda_runtime.h"

using __half = _Float16;
inline __half __float2half(float value) { return value; }
