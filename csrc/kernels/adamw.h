// The optimiser's two passes: one over the gradients for their norm, and one that takes a step of AdamW.
#pragma once

#include <numeric>

#include "core/kernels.h"
#include "kernels/functions.h"
#include "kernels/rows.h"

namespace headway::HW_TARGET {

inline float sum_of_squares(const hw_threads* threads, Matrix x) {
  // Summed in stretches, or small terms would be lost beside a large total.
  constexpr Index kPart = 1 << 16, kStretch = 128 * kLanes;
  const Index parts = ceil_div(x.columns, kPart);
  Scratch scratch;
  double* const sums = scratch.take<double>(parts);
  with_type(x.type, [&](auto type) {
    parallel_for(threads, parts, [&](Index part) {
      double sum = 0;
      for (Index first = part * kPart, end = min(first + kPart, x.columns); first < end; first += kStretch) {
        const auto* const values = x.at<decltype(type)>(0, first);
        sum += sum_over(min(kStretch, end - first), [=](Index i, Index left) HW_BODY {
          fetch_ahead(values + i);
          const Floats value = load(values + i, left);
          return value * value;
        });
      }
      sums[part] = sum;
    });
  });
  const double total = std::accumulate(sums, sums + parts, 0.0);
  return total > std::numeric_limits<float>::max() ? kInfinity : total;
}

inline void adamw(const hw_threads* threads, const AdamW& step) {
  with_type(step.weight.type, [&](auto weight_type) {
    with_type(step.gradient.type, [&](auto gradient_type) {
      const auto* const weights = step.weight.at<decltype(weight_type)>(0);
      auto* const new_weights = step.new_weight.at<decltype(weight_type)>(0);
      const auto* const gradients = step.gradient.at<decltype(gradient_type)>(0);
      for_each_vector(threads, step.weight.columns, [=, s = step](Index i, Index left) HW_BODY {
        fetch_ahead(weights + i, gradients + i, s.mean + i, s.variance + i);
        const Floats weight = load(weights + i, left), gradient = s.gradient_scale * load(gradients + i, left);
        const Floats mean = s.beta1 * load(s.mean + i, left) + s.rest1 * gradient;
        const Floats variance = s.beta2 * load(s.variance + i, left) + s.rest2 * gradient * gradient;
        const Floats update = mean * s.correction1 / (sqrt(variance * s.correction2) + s.epsilon);
        store(s.new_mean + i, mean, left);
        store(s.new_variance + i, variance, left);
        store(new_weights + i, weight - s.learning_rate * (update + s.weight_decay * weight), left);
      });
    });
  });
}

}  // namespace headway::HW_TARGET
