// The head and its loss, for a chunk of the target tokens at a time. A chunk's logits are turned into their own
// gradient where they lie, so the forward and backward passes together take three matrix products.
#pragma once

#include "kernels/functions.h"
#include "kernels/multiply.h"

namespace headway::HW_TARGET {

// One token's cross-entropy, from its products with the head. Unless `gradient` is null, it gets `weight` times the
// derivative by each product; it may overlap the products, from the same start.
template <class T>
float cross_entropy(float* products, Index vocab, int32_t target, const Logits logits, float weight, T* gradient) {
  const Ints lanes = lane_numbers();
  const auto logits_at = [&](Index i) {
    const Floats values = load(products + i, vocab - i);
    return vocab - i >= kLanes ? values : lanes < static_cast<int32_t>(vocab - i) ? values : splat(-kInfinity);
  };
  Floats peaks = splat(-kInfinity);
  for (Index i = 0; i < vocab; i += kLanes) {
    store(products + i, logits.of(load(products + i, vocab - i)), vocab - i);
    peaks = max(logits_at(i), peaks);
  }
  const float peak = max_of_lanes(peaks);

  // Summed in stretches, or small terms would be lost beside a large one.
  constexpr Index kStretch = 32 * kLanes;
  double total = 0;
  for (Index first = 0; first < vocab; first += kStretch) {
    Floats sum{};
    for (Index i = first; i < min(first + kStretch, vocab); i += kLanes) sum += share_of(logits_at(i) - peak);
    total += sum_of_lanes(sum);
  }
  const float chosen = target >= 0 && target < vocab ? products[target] : __builtin_nanf("");

  const float inverse = 1 / total;
  for (Index i = 0; gradient && i < vocab; i += kLanes) {
    const Floats logit = load(products + i, vocab - i);
    const Floats probability = share_of(logit - peak) * inverse;
    const Floats error = lanes + static_cast<int32_t>(i) == target ? probability - 1.f : probability;
    store(gradient + i, error * (weight * logits.slope(logit)), vocab - i);
  }
  return (peak - chosen) + __builtin_log(total);
}

inline void head_loss(const hw_threads* threads, const HeadLoss& h) {
  const Index vocab = h.head.rows, embed = h.head.columns;
  const hw_type compute = h.hidden.type;
  const bool differentiates = h.d_hidden.rows > 0 || h.d_head.rows > 0;
  Scratch scratch;

  Index* const tokens = scratch.take<Index>(h.hidden.rows);
  Index count = 0;
  for (Index token = 0; token < h.hidden.rows; ++token) {
    h.losses[token] = 0;
    if (h.weights[token] != 0) tokens[count++] = token;
  }
  zero_rows(h.d_hidden);
  if (count == 0) return zero_rows(h.d_head);

  const Index chunk = even_block(count, h.workspace.rows);
  float* const hidden_buffer = scratch.take<float>(chunk * embed);
  float* const d_hidden_buffer = scratch.take<float>(chunk * embed);
  const auto run = [&](const Product& product) { multiply(threads, &product, 1); };

  for (Index first = 0; first < count; first += chunk) {
    const Index rows = min(chunk, count - first);
    const Matrix hidden{hidden_buffer, compute, rows, embed, embed};
    for (Index row = 0; row < rows; ++row) copy_row(h.hidden, tokens[first + row], hidden, row);

    const Matrix products = h.workspace.take_rows(0, rows).take_columns(0, vocab);
    const Matrix gradient{products.data, compute, rows, vocab, products.row_stride * 4 / size_of(compute)};
    run({hidden, h.head, products, compute});
    parallel_for(threads, rows, [&](Index row) {
      with_type(compute, [&](auto type) {
        const Index token = tokens[first + row];
        auto* const destination = differentiates ? gradient.at<decltype(type)>(row) : nullptr;
        h.losses[token] = h.weights[token] * cross_entropy(products.at<float>(row), vocab, h.targets[token],
                                                           {h.scale, h.soft_cap}, h.weights[token], destination);
      });
    });

    if (h.d_head.rows > 0) run({gradient.transposed(), hidden.transposed(), h.d_head, compute, first > 0});
    if (h.d_hidden.rows > 0) {
      const Matrix d_hidden = float_matrix(d_hidden_buffer, rows, embed, embed);
      run({gradient, h.head.transposed(), d_hidden, compute});
      for (Index row = 0; row < rows; ++row) copy_row(d_hidden, row, h.d_hidden, tokens[first + row]);
    }
  }
}

}  // namespace headway::HW_TARGET
