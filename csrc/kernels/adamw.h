// One step of AdamW, in one pass over the weight, its gradient and both moments.
#pragma once

#include "core/kernels.h"
#include "kernels/functions.h"
#include "kernels/rows.h"

namespace headway::HW_TARGET {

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
