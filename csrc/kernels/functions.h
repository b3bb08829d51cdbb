// Functions of vectors, good to a few units in the last place. NaN passes through.
#pragma once

#include "kernels/vectors.h"

namespace headway::HW_TARGET {

constexpr float kLog2E = 1.44269504f;

// e^x = power * (1 + rest), for x in [-87, 88].
struct Exponential {
  Floats power, rest;
};

HW_INLINE Exponential split_exponential(Floats x) {
  constexpr float kShift = 0x1.8p23f;  // Adding it leaves the nearest integer in the lowest bits.
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860682e-6f;
  const Floats shifted = x * kLog2E + kShift;
  const Floats exponent = shifted - kShift;
  const Floats r = x - exponent * kLn2High - exponent * kLn2Low;
  const Floats series = 1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))));
  return {(Floats)(((Words)shifted + 127) << 23), r + r * r * series};
}

// Exactly 0 below -87. The caller keeps x at or below 88.
HW_INLINE Floats exp(Floats x) {
  const Exponential e = split_exponential(x);
  return x < -87.f ? Floats{} : e.power + e.power * e.rest;
}

// e^x for a softmax, where x is at most about 0. It is cheaper than `exp`, and as good beside the largest share.
HW_INLINE Floats share_of(Floats x) {
#ifdef __AVX512F__
  const Floats power = x * kLog2E, f = _mm512_maskz_reduce_ps(0xffff, power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Floats series = 0.240164444f + f * (0.055799935f + f * (0.00901699997f + f * 0.00186714449f));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-87), _CMP_NLT_UQ), 1.f + f * (0.693151295f + f * series), power);
#else
  return exp(x);
#endif
}

HW_INLINE Floats sqrt(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  HW_UNROLL for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

HW_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(min(splat(87), -x))); }

HW_INLINE Floats normal_density(Floats x) { return 0.39894228f * exp(-0.5f * x * x); }

// Abramowitz and Stegun's 26.2.17, which is within 1e-7.
HW_INLINE Floats normal_distribution(Floats x) {
  const Floats t = 1.f / (1.f + 0.2316419f * max(x, -x));
  const Floats series = 0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const Floats tail = normal_density(x) * t * series;
  return x < 0 ? tail : 1.f - tail;
}

// From e^2x - 1, which keeps its relative accuracy near zero.
HW_INLINE Floats tanh(Floats x) {
  const Exponential e = split_exponential(2.f * min(splat(10), max(splat(-10), x)));
  const Floats less_one = e.power * e.rest + (e.power - 1.f);
  return less_one / (less_one + 2.f);
}

// How a dot product becomes a logit. A soft cap of 0 is none.
struct Logits {
  float scale, soft_cap;

  HW_INLINE Floats of(Floats product) const {
    return soft_cap > 0 ? soft_cap * tanh(product * (scale / soft_cap)) : product * scale;
  }

  // The derivative by the product, given the logit.
  HW_INLINE Floats slope(Floats logit) const {
    return soft_cap > 0 ? scale - logit * logit * (scale / (soft_cap * soft_cap)) : splat(scale);
  }
};

}  // namespace headway::HW_TARGET
