// The type of x, the parameters and the operands of products. The build sets OPERAND to __half or __nv_bfloat16.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/stage.cuh"

using Operand = OPERAND;

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;
