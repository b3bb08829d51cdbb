// Vectors as wide as the instruction set being compiled for, in the vector extensions of GCC and Clang.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include "core/matrix.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define HW_INLINE inline __attribute__((always_inline))
#define HW_NOINLINE __attribute__((noinline))
#define HW_BODY __attribute__((always_inline))  // For a lambda that is the body of a loop.
#define HW_UNROLL _Pragma("GCC unroll 16")

namespace headway::HW_TARGET {

#if defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX2__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The unit of a matrix product's operands: one float32, or two bfloat16 that are neighbours in the sum.
using Word = uint32_t;
enum class Bfloat16 : uint16_t {};

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef Word Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

template <class Vector>
HW_INLINE Vector read(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
HW_INLINE void write(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

HW_INLINE Floats splat(float value) { return value - Floats{}; }
HW_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
HW_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
HW_INLINE Index max(Index a, Index b) { return a > b ? a : b; }
HW_INLINE Index min(Index a, Index b) { return a < b ? a : b; }

HW_INLINE Ints lane_numbers() {
  Ints numbers{};
  HW_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The lanes of a's and b's lower halves (or upper halves), in turn.
template <int kHalf, int... kLane>
HW_INLINE Words interleave(Words a, Words b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Words{(kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

template <int kHalf>
HW_INLINE Words interleave(Words a, Words b) {
  return interleave<kHalf>(a, b, std::make_integer_sequence<int, kLanes>());
}

HW_INLINE void transpose(Words (&square)[kLanes]) {
  HW_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Words next[kLanes];
    HW_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = interleave<1>(square[i], square[i + kLanes / 2]);
    }
    HW_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

HW_INLINE float sum_of_lanes(Floats vector) {
  HW_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    vector = (Floats)interleave<0>((Words)vector, (Words)vector) + (Floats)interleave<1>((Words)vector, (Words)vector);
  }
  return vector[0];
}

// Lane i of the result is the sum of the lanes of vector i.
HW_INLINE Floats sums_of_lanes(Floats (&vectors)[kLanes]) {
  HW_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    HW_UNROLL for (int i = 0; i < half; ++i) {
      const Words a = (Words)vectors[i], b = (Words)vectors[i + half];
      vectors[i] = (Floats)interleave<0>(a, b) + (Floats)interleave<1>(a, b);
    }
  }
  return vectors[0];
}

HW_INLINE float max_of_lanes(Floats vector) {
  float largest = vector[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = vector[lane] > largest ? vector[lane] : largest;
  return largest;
}

// The forms with a full mask compile to the same instructions, without a false warning from GCC 12.
HW_INLINE Words widen(Halves halves) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

HW_INLINE Halves narrow(Words words) {
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)words);
#else
  return __builtin_convertvector(words, Halves);
#endif
}

// The nearest bfloat16, ties to even, as a float32.
HW_INLINE Words rounded(Floats values) {
  const Words bits = (Words)values;
  return (values == values ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000) & 0xffff0000;
}

}  // namespace headway::HW_TARGET
