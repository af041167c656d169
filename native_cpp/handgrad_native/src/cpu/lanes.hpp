// Arithmetic on one vector register of floats. The compiler's vector types map it to AVX-512, AVX, NEON or SSE.
#pragma once

#include "stage.hpp"

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Lanes = float __attribute__((vector_size(4 * kLanes)));
using IntLanes = std::int32_t __attribute__((vector_size(4 * kLanes)));
using WordLanes = std::uint32_t __attribute__((vector_size(4 * kLanes)));

INLINE Lanes splat(float value) { return value - Lanes{}; }

INLINE IntLanes lane_numbers() {
    alignas(64) static constexpr std::int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    IntLanes numbers;
    __builtin_memcpy(&numbers, kNumbers, sizeof numbers);
    return numbers;
}

// The first `count` lanes, from floats that lie `step` apart. The other lanes are 0, and their memory is not touched.
INLINE Lanes load_lanes(const float* source, Index step = 1, Index count = kLanes) {
    Lanes lanes{};
    if (step == 1 && count == kLanes)
        __builtin_memcpy(&lanes, source, sizeof lanes);
    else
        for (Index lane = 0; lane < count; ++lane)
            lanes[lane] = source[lane * step];
    return lanes;
}

INLINE void store_lanes(float* target, Lanes lanes, Index step = 1, Index count = kLanes) {
    if (step == 1 && count == kLanes)
        __builtin_memcpy(target, &lanes, sizeof lanes);
    else
        for (Index lane = 0; lane < count; ++lane)
            target[lane * step] = lanes[lane];
}

INLINE Lanes larger(Lanes a, Lanes b) { return a > b ? a : b; }

INLINE float sum_of(Lanes lanes) {
    using Quad = float __attribute__((vector_size(16)));
    Quad quads[kLanes / 4], total{};
    __builtin_memcpy(quads, &lanes, sizeof lanes);
#pragma GCC unroll 4
    for (Quad quad : quads)
        total += quad;
    return (total[0] + total[2]) + (total[1] + total[3]);
}

INLINE float max_of(Lanes lanes) {
    float most = lanes[0];
    for (int lane = 1; lane < kLanes; ++lane)
        most = lanes[lane] > most ? lanes[lane] : most;
    return most;
}

// The elementwise ops of the op contract. All of them pass NaN on.
namespace op {

INLINE Lanes if_positive(Lanes test, Lanes then, Lanes otherwise) { return test > 0.0f ? then : otherwise; }

INLINE Lanes abs(Lanes x) { return (Lanes)((IntLanes)x & 0x7FFFFFFF); }

// exp(x) = 2ᵏ exp(r), with k = round(x / ln 2) and |r| ≤ ln(2) / 2, where seven Taylor terms reach 2e-7.
// It is 0 below −87, where the result would be subnormal and slow, and it stops growing at 88.
INLINE Lanes exp(Lanes x) {
    const Lanes bounded = x > 88.0f ? splat(88.0f) : x < -87.0f ? splat(-87.0f) : x;
    const float rounder = 12582912.0f; // 1.5 × 2²³: adding it leaves the nearest integer in the low bits
    const Lanes shifted = bounded * 1.44269504f + rounder, k = shifted - rounder;
    const Lanes r = bounded - k * 0.693359375f + k * 2.12194440e-4f; // ln 2 in two pieces; the first times k is exact
    Lanes series = splat(1.0f / 720);
    series = ((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f;
    const Lanes power = (Lanes)(((WordLanes)shifted + 127u) << 23);
    return x < -87.0f ? Lanes{} : (series * r + 1.0f) * power;
}

INLINE Lanes log(Lanes x) {
    for (int lane = 0; lane < kLanes; ++lane)
        x[lane] = __builtin_logf(x[lane]);
    return x;
}

INLINE Lanes sigmoid(Lanes x) { return 1.0f / (1.0f + exp(-x)); }

// Near 0 the closed form cancels, so the Taylor series takes over.
INLINE Lanes tanh(Lanes x) {
    const Lanes square = x * x;
    const Lanes series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)));
    return square < 0.04f ? series : 1.0f - 2.0f / (1.0f + exp(x + x));
}

} // namespace op
