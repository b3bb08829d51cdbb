// SiLU of each channel's convolution over a token and those before it in its example.
#pragma once

#include "core/kernels.h"
#include "core/scratch.h"
#include "kernels/elementwise.h"

namespace headway::HW_TARGET {

// Of the tokens at distances 0 to `taps` - 1 from one token, those in its example: each one's row and its factors.
template <class T>
struct Neighbours {
  const T** rows;
  Index* taps;
  Index count = 0;

  Neighbours(Scratch& scratch, Index most) : rows(scratch.take<const T*>(most)), taps(scratch.take<Index>(most)) {}

  // `direction` is -1 for the earlier tokens and 1 for the later ones.
  template <class RowOf>
  void find(const Convolution& c, Index token, Index direction, const RowOf& row_of) {
    const Index room = direction < 0 ? token % c.length + 1 : c.length - token % c.length;
    count = 0;
    for (Index distance = 0; distance < min(room, c.kernel.rows); ++distance) {
      const Index other = token + direction * distance;
      if (c.segments[other] == c.segments[token]) rows[count] = row_of(other), taps[count++] = c.kernel.rows - 1 - distance;
    }
  }

  HW_INLINE Floats sum(const float* factors, Index stride, Index i, Index left) const {
    Floats total{};
    for (Index n = 0; n < count; ++n) total += load(rows[n] + i, left) * load(factors + taps[n] * stride + i, left);
    return total;
  }
};

inline void convolve(const hw_threads* threads, const Convolution& c, Matrix y) {
  with_type(c.x.type, [&](auto type) {
    using T = decltype(type);
    parallel_rows(threads, y.rows, y.columns, [&](Index first, Index last) {
      Scratch scratch;
      Neighbours<T> earlier(scratch, c.kernel.rows);
      const float* const factors = c.kernel.at<float>(0);
      for (Index token = first; token < last; ++token) {
        earlier.find(c, token, -1, [&](Index other) { return c.x.at<T>(other); });
        T* const out = y.at<T>(token);
        along(y.columns, [=](Index i, Index left) HW_BODY {
          const Floats sum = earlier.sum(factors, y.columns, i, left);
          store(out + i, sum * sigmoid(sum), left);
        });
      }
    });
  });
}

// A task takes some channels of one row of the batch backwards, and remembers the last few gradients of the sums.
inline void convolve_gradient(const hw_threads* threads, const Convolution& c, Matrix d_y, Matrix d_x, Matrix d_kernel) {
  constexpr Index kChannels = 512;
  const Index taps = c.kernel.rows, stride = c.kernel.columns, blocks = ceil_div(stride, kChannels);
  zero_rows(d_kernel);
  with_type(c.x.type, [&](auto type) {
    using T = decltype(type);
    parallel_for(threads, c.x.rows / c.length * blocks, [&](Index task) {
      const Index row = task / blocks, column = task % blocks * kChannels, size = min(kChannels, stride - column);
      Scratch scratch;
      Neighbours<T> earlier(scratch, taps);
      Neighbours<float> later(scratch, taps);
      float* const d_sums = scratch.take<float>(taps * kChannels);
      const auto d_sums_of = [=](Index token) { return d_sums + token % taps * kChannels; };
      const float* const factors = c.kernel.at<float>(0, column);
      float* const d_factors = d_kernel.at<float>(row * taps, column);
      for (Index token = (row + 1) * c.length - 1; token >= row * c.length; --token) {
        earlier.find(c, token, -1, [&](Index other) { return c.x.at<T>(other, column); });
        later.find(c, token, 1, d_sums_of);
        const Index soon = max(0, token - taps - 1);
        const T *const d_out = d_y.at<T>(token, column), *const soon_in = c.x.at<T>(soon, column),
                *const soon_out = d_y.at<T>(soon, column), *const soon_written = d_x.at<T>(soon, column);
        T* const d_in = d_x.at<T>(token, column);
        float* const own = d_sums_of(token);
        along(size, [=](Index i, Index left) HW_BODY {
          for (const T* place : {soon_in, soon_out, soon_written}) __builtin_prefetch(place + i, 0, 2);
          const Floats sum = earlier.sum(factors, stride, i, left);
          const Opening open = opening(sum, {1, 0});
          const Floats d_sum = load(d_out + i, left) * (open.value + sum * open.slope);
          store(own + i, d_sum);
          for (Index n = 0; n < earlier.count; ++n) {
            float* const total = d_factors + earlier.taps[n] * stride + i;
            store(total, load(total, left) + d_sum * load(earlier.rows[n] + i, left), left);
          }
          store(d_in + i, later.sum(factors, stride, i, left), left);
        });
      }
    });
  });
}

}  // namespace headway::HW_TARGET
