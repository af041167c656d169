// One vector register of floats. The compiler's vector types map it to AVX-512, AVX2, NEON, or whatever there is.
#pragma once

#include <cstring>
#include <utility>

#include "common.hpp"

#if defined(__AVX512F__)
#include <immintrin.h>
inline constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
#include <immintrin.h>
inline constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
#include <arm_neon.h>
inline constexpr int kLanes = 4, kRegisters = 32;
#else
#ifdef __SSE__
#include <xmmintrin.h>
#endif
inline constexpr int kLanes = 4, kRegisters = 16;
#endif

using Lanes = float __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedLanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using IntLanes = std::int32_t __attribute__((vector_size(4 * kLanes)));
using WordLanes = std::uint32_t __attribute__((vector_size(4 * kLanes)));

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE

// An array stays in registers only if the loops over it are unrolled.
#define UNROLL _Pragma("GCC unroll 16")

INLINE Lanes splat(float value) { return value - Lanes{}; }

INLINE IntLanes lane_numbers() {
    static constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    IntLanes numbers;
    std::memcpy(&numbers, kNumbers, sizeof numbers);
    return numbers;
}

INLINE Lanes larger(Lanes a, Lanes b) { return a > b ? a : b; }

// A bit for each lane that is not 0. NaN is not.
INLINE std::uint64_t nonzero_lanes(Lanes lanes) {
#if defined(__AVX512F__)
    return _mm512_cmp_ps_mask(lanes, Lanes{}, _CMP_NEQ_UQ);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((Lanes)(lanes != 0.0f));
#else
    const IntLanes bits = (lanes != 0.0f) & IntLanes{1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// The first `count` of `lanes`, and the others from `rest`.
INLINE Lanes first_lanes(Lanes lanes, Index count, Lanes rest) {
    if (count == kLanes)
        return lanes;
    return lane_numbers() < int(count) ? lanes : rest;
}

// The first `count` lanes. The others are 0, and their memory is not touched.
INLINE Lanes load_lanes(const float* source, Index count = kLanes) {
    if (count == kLanes)
        return *reinterpret_cast<const UnalignedLanes*>(source);
    Lanes lanes{};
#if defined(__AVX512F__)
    lanes = _mm512_maskz_loadu_ps((1u << count) - 1, source);
#elif defined(__AVX2__)
    lanes = _mm256_maskload_ps(source, __m256i(lane_numbers() < int(count)));
#else
    for (Index lane = 0; lane < count; ++lane)
        lanes[lane] = source[lane];
#endif
    return lanes;
}

INLINE void store_lanes(float* target, Lanes lanes, Index count = kLanes) {
    if (count == kLanes) {
        *reinterpret_cast<UnalignedLanes*>(target) = lanes;
        return;
    }
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(target, (1u << count) - 1, lanes);
#else
    for (Index lane = 0; lane < count; ++lane)
        target[lane] = lanes[lane];
#endif
}

// These lanes of a and b laid end to end.
template <int... kSource> INLINE Lanes shuffled(Lanes a, Lanes b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kSource...);
#else
    return __builtin_shuffle(a, b, IntLanes{kSource...});
#endif
}

template <int kFirst, int kStep, int... kLane>
INLINE Lanes pick(Lanes a, Lanes b, std::integer_sequence<int, kLane...>) {
    return shuffled<(kFirst + kStep * kLane)...>(a, b);
}

// In each four lanes: a[kFirst], b[kFirst], a[kFirst + 1], b[kFirst + 1].
template <int kFirst, int... kLane> INLINE Lanes interleaved(Lanes a, Lanes b, std::integer_sequence<int, kLane...>) {
    return shuffled<(kLane / 4 * 4 + kFirst + kLane % 4 / 2 + kLane % 2 * kLanes)...>(a, b);
}

// In each 2 kBlock lanes: the kBlock of a from kFirst on, and then the same of b.
template <int kBlock, int kFirst, int... kLane>
INLINE Lanes blocks(Lanes a, Lanes b, std::integer_sequence<int, kLane...>) {
    return shuffled<((kLane & ~kBlock) + kFirst + (kLane & kBlock ? kLanes : 0))...>(a, b);
}

constexpr std::make_integer_sequence<int, kLanes> kEveryLane;

INLINE Lanes evens(Lanes a, Lanes b) { return pick<0, 2>(a, b, kEveryLane); }

INLINE Lanes odds(Lanes a, Lanes b) { return pick<1, 2>(a, b, kEveryLane); }

INLINE Lanes reversed(Lanes a) { return pick<kLanes - 1, -1>(a, a, kEveryLane); }

// `count` floats that lie `stride` apart. Whole vectors at the usual strides need no load for each lane.
INLINE Lanes gather_lanes(const float* source, Index stride, Index count) {
    if (stride == 1)
        return load_lanes(source, count);
    if (count == kLanes && stride == -1)
        return reversed(load_lanes(source - (kLanes - 1)));
    if (count == kLanes && stride == 2)
        return evens(load_lanes(source), load_lanes(source + kLanes, kLanes - 1));
    Lanes lanes{};
    UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
        if (lane < count)
            lanes[lane] = source[lane * stride];
    return lanes;
}

INLINE void scatter_lanes(float* target, Lanes lanes, Index stride, Index count) {
    if (stride == 1)
        return store_lanes(target, lanes, count);
    for (Index lane = 0; lane < count; ++lane)
        target[lane * stride] = lanes[lane];
}

// Folds the upper half of the first kCount lanes onto the lower, until one is left.
template <int kCount = kLanes, class Combine> INLINE float fold(Lanes lanes, const Combine& combine) {
    if constexpr (kCount == 1)
        return lanes[0];
    else
        return fold<kCount / 2>(combine(lanes, pick<kCount / 2, 1>(lanes, lanes, kEveryLane)), combine);
}

// Lane i of the result is the sum of the lanes of `terms[i]`. Together they take a quarter of the work of one by one.
template <int kCount> INLINE Lanes sums_of(const Lanes* terms) {
    if constexpr (kCount == 1) {
        return terms[0];
    } else {
        const Lanes low = sums_of<kCount / 2>(terms), high = sums_of<kCount / 2>(terms + kCount / 2);
        return evens(low, high) + odds(low, high);
    }
}
