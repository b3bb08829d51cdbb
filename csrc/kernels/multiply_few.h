// Products with a few rows, as in decoding. Memory bounds them, so the weights are read once, where they lie and in
// their own type, and each element is a dot product along the lanes. No division among threads changes its bits.
#pragma once

#include "core/kernels.h"
#include "core/scratch.h"
#include "core/threads.h"
#include "kernels/tile.h"

namespace headway::HW_TARGET {

constexpr Index kDotColumns = kPanel / kLanes;

// The terms of `kLanes` neighbouring elements of a result's row, yet to be summed along the lanes.
using Terms = Floats[kLanes];

// `left` has whole vectors, padded with zeros. Columns past the end of `right` repeat its last one.
template <class T, bool kRounds, int kRows>
void dot_tile(const Matrix& left, const Matrix& right, Index first_column, Terms* terms) {
  const T* columns[kDotColumns];
  for (Index c = 0; c < kDotColumns; ++c) columns[c] = right.at<T>(min(first_column + c, right.rows - 1));
  const float* const rows = left.at<float>(0);
  const Index depth = right.columns, stride = left.row_stride, ahead = 2 * kDotColumns * right.row_stride;

  Floats sums[kRows][kDotColumns] = {};
  const auto add_vector = [&](Index k, const auto& weights_at) HW_BODY {
    Floats weights[kDotColumns];
    HW_UNROLL for (int c = 0; c < kDotColumns; ++c) {
      __builtin_prefetch(columns[c] + k + ahead);
      weights[c] = weights_at(columns[c] + k);
      if (kRounds) weights[c] = (Floats)rounded(weights[c]);
    }
    HW_UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats values = load(rows + row * stride + k);
      HW_UNROLL for (int c = 0; c < kDotColumns; ++c) sums[row][c] += values * weights[c];
    }
  };
  // First, so that its call does not push the sums out of their registers.
  const Index whole = depth / kLanes * kLanes;
  if (whole < depth) add_vector(whole, [&](const T* from) HW_BODY { return load_few(from, depth - whole); });
  for (Index k = 0; k < whole; k += kLanes) add_vector(k, [](const T* from) HW_BODY { return load(from); });
  HW_UNROLL for (int row = 0; row < kRows; ++row) {
    HW_UNROLL for (int c = 0; c < kDotColumns; ++c) terms[row][first_column % kLanes + c] = sums[row][c];
  }
}

template <class T, bool kRounds, int... kRows>
void dot_products(const Product& product, std::integer_sequence<int, kRows...>) {
  static constexpr decltype(&dot_tile<T, kRounds, 1>) kByRows[] = {dot_tile<T, kRounds, kRows + 1>...};
  const Matrix &left = product.left, &result = product.result;
  const Index tile_rows = even_block(result.rows, sizeof...(kRows));
  Terms terms[kFewRows];
  for (Index first = 0; first < result.columns; first += kLanes) {
    for (Index column = first; column < first + kLanes; column += kDotColumns) {
      for (Index row = 0; row < result.rows; row += tile_rows) {
        const Matrix tile = left.take_rows(row, tile_rows);
        kByRows[tile.rows - 1](tile, product.right, column, terms + row);
      }
    }
    with_type(result.type, [&](auto type) {
      for (Index row = 0; row < result.rows; ++row) {
        store(result.at<decltype(type)>(row, first), sums_of_lanes(terms[row]), result.columns - first);
      }
    });
  }
}

// Each product has at most `kFewRows` rows, a left factor in the compute type, and its depth along both factors' rows.
inline void multiply_few(const hw_threads* threads, const Product* products, Index count) {
  constexpr Index kWeightsInTask = 1 << 16;
  constexpr auto kTileHeights = std::make_integer_sequence<int, kTileRows>();
  for (const Product* product = products; product < products + count; ++product) {
    const Index rows = product->left.rows, depth = product->left.columns, stride = round_up(depth, kLanes);
    if (rows == 0) continue;
    Scratch scratch;
    const Matrix left = float_matrix(scratch.take<float>(rows * stride), rows, stride, stride);
    zero_rows(left);
    for (Index row = 0; row < rows; ++row) copy_row(product->left, row, left, row);

    const Index columns = round_up(ceil_div(kWeightsInTask, depth + 1), kLanes);
    parallel_for(threads, ceil_div(product->result.columns, columns), [&](Index task) {
      const Product part{left, product->right.take_rows(task * columns, columns),
                         product->result.take_columns(task * columns, columns), product->compute};
      if (part.right.type == HW_BFLOAT16) return dot_products<Bfloat16, false>(part, kTileHeights);
      if (part.compute == HW_BFLOAT16) return dot_products<float, true>(part, kTileHeights);
      dot_products<float, false>(part, kTileHeights);
    });
  }
}

}  // namespace headway::HW_TARGET
