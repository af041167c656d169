// The type of x, the parameters and the operands of matmuls. The build sets OPERAND.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/stage.cuh"

using Operand = OPERAND;

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

// Neighbours that move in one instruction for every 16 bytes. They must be aligned to that, or to their own size.
template <class T, int kCount> struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
    T values[kCount];
};

template <int kCount, class T> DEVICE Vector<T, kCount> vector_at(const T* source) {
    return *reinterpret_cast<const Vector<T, kCount>*>(source);
}
