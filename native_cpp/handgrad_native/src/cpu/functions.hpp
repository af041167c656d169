// The elementwise functions that have a fast form on all lanes at once. Each passes NaN on.
#pragma once

#include <cmath>

#include "cpu/lanes.hpp"

INLINE Lanes if_positive(Lanes test, Lanes then, Lanes otherwise) { return test > 0.0f ? then : otherwise; }

INLINE Lanes relu(Lanes x) { return x < 0.0f ? Lanes{} : x; }

INLINE Lanes abs(Lanes x) { return (Lanes)((IntLanes)x & 0x7FFFFFFF); }

INLINE Lanes sqrt(Lanes x) {
#if defined(__AVX512F__)
    return _mm512_maskz_sqrt_ps(0xFFFF, x); // without a mask, GCC 12 warns of a value that its own header leaves unset
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(x);
#elif defined(__SSE__)
    return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
    return vsqrtq_f32(x);
#else
    for (int lane = 0; lane < kLanes; ++lane)
        x[lane] = std::sqrt(x[lane]);
    return x;
#endif
}

INLINE Lanes rsqrt(Lanes x) { return 1.0f / sqrt(x); }

// exp(x) = 2ᵏ exp(r), with k = round(x / ln 2) and |r| ≤ ln(2) / 2, where a polynomial of degree 5 reaches 2e-7.
// x is first held within ±87, so that 2ᵏ is a normal float.
INLINE Lanes bounded_exp(Lanes x) {
    const Lanes least = splat(-87.0f), most = splat(87.0f);
    x = least > x ? least : x;
    x = most < x ? most : x;
    const float rounder = 12583039.0f; // 1.5 × 2²³ + 127: adding it leaves k + 127, the exponent of 2ᵏ, in the low bits
    const Lanes shifted = x * 1.44269504f + rounder, k = shifted - rounder;
    const Lanes r = x - k * 0.693359375f + k * 2.12194440e-4f; // ln 2 in two pieces; the first times k is exact
    const Lanes series =
        ((((0.00829031505f * r + 0.0418979302f) * r + 0.166676357f) * r + 0.499991506f) * r + 0.999999702f) * r + 1.0f;
    return series * (Lanes)((WordLanes)shifted << 23);
}

INLINE Lanes exp(Lanes x) { return x < -87.0f ? Lanes{} : bounded_exp(x); }

INLINE Lanes sigmoid(Lanes x) { return 1.0f / (1.0f + bounded_exp(-x)); }

// Near 0 the closed form cancels, so the Taylor series takes over.
INLINE Lanes tanh(Lanes x) {
    const Lanes square = x * x;
    const Lanes series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)));
    return square < 0.04f ? series : 1.0f - 2.0f / (1.0f + bounded_exp(x + x));
}
