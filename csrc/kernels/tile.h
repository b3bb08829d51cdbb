// The innermost loop of every matrix product: a tile of sums that stays in registers.
//
// With AVX-512 a tile is 6 rows by 4 vectors. Its 24 independent sums hide the latency of two multiply units (6
// cycles for the bfloat16 dot product of Zen 4 and 5), and it needs 10 loads for 24 multiplications.
#pragma once

#include "kernels/pack.h"

namespace headway::HW_TARGET {

constexpr Index kTileRows = 6;
constexpr Index kCacheLine = 64;

// Walks over the memory that will be packed next, so that it arrives while the multiply units are busy.
class Lookahead {
 public:
  Lookahead() = default;

  explicit Lookahead(const Matrix& next) {
    const Matrix lines = next.column_stride == 1 ? next : next.transposed();
    row_ = lines.at<char>(0);
    rows_ = lines.rows;
    stride_ = lines.row_stride * size_of(lines.type);
    bytes_ = lines.columns * size_of(lines.type);
  }

  bool is_done() const { return rows_ <= 0; }

  HW_INLINE void step() {
    if (is_done()) return;
    __builtin_prefetch(row_ + offset_, 0, 2);
    __builtin_prefetch(row_ + offset_ + kCacheLine, 0, 2);
    offset_ += 2 * kCacheLine;
    if (offset_ >= bytes_) offset_ = 0, row_ += stride_, --rows_;
  }

 private:
  const char* row_ = nullptr;
  Index rows_ = 0, stride_ = 0, bytes_ = 0, offset_ = 0;
};

// result = left @ right + addend, in whole vectors.
struct Tile {
  Left left;
  const Word* right;
  Index words;
  const float* addend;  // May be null.
  Index addend_stride;
  Matrix result;
  Lookahead* lookahead;  // Null where everything is in the cache.
};

template <Format kFormat>
HW_INLINE Floats multiply_add(Floats sum, Words a, Words b) {
#ifdef HW_PAIRS
  if constexpr (kFormat == Format::kPairs) return add_pair_products(sum, a, b);
#endif
  return sum + (Floats)a * (Floats)b;
}

template <Format kFormat, int kRows, int kVectors>
void multiply_tile(const Tile& tile) {
  Floats sums[kRows][kVectors] = {};
  const Word *left = tile.left.data, *right = tile.right;
  const Index row_stride = tile.left.row_stride, word_stride = tile.left.word_stride;

  const auto add_words = [&](Index count) __attribute__((always_inline)) {
    _Pragma("GCC unroll 2") for (Index word = 0; word < count; ++word) {
      Words columns[kVectors];
      HW_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = read<Words>(right + v * kLanes);
      HW_UNROLL for (int row = 0; row < kRows; ++row) {
        const Words factor = left[row * row_stride] + Words{};
        HW_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = multiply_add<kFormat>(sums[row][v], factor, columns[v]);
        }
      }
      left += word_stride, right += kPanel;
    }
  };

  Index words = tile.words;
  if (tile.lookahead) {
    constexpr Index kWordsBetweenPrefetches = 8;
    for (Index turn = 0; words >= kWordsBetweenPrefetches; words -= kWordsBetweenPrefetches, ++turn) {
      if (turn < kRows) {
        const char* row = tile.addend ? reinterpret_cast<const char*>(tile.addend + turn * tile.addend_stride)
                                      : tile.result.at<char>(turn);
        const Index bytes = kVectors * kLanes * (tile.addend ? sizeof(float) : size_of(tile.result.type));
        for (Index byte = 0; byte < bytes; byte += kCacheLine) __builtin_prefetch(row + byte, 0, 2);
      } else if (tile.lookahead->is_done()) {
        break;
      } else {
        tile.lookahead->step();
      }
      add_words(kWordsBetweenPrefetches);
    }
  }
  add_words(words);

  if (const float* addend = tile.addend) {
    HW_UNROLL for (int row = 0; row < kRows; ++row, addend += tile.addend_stride) {
      HW_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += load(addend + v * kLanes);
    }
  }
  const auto store_sums = [&](auto* result) __attribute__((always_inline)) {
    const Index stride = tile.result.row_stride;
    HW_UNROLL for (int row = 0; row < kRows; ++row, result += stride) {
      HW_UNROLL for (int v = 0; v < kVectors; ++v) store(result + v * kLanes, sums[row][v]);
    }
  };
  tile.result.type == HW_BFLOAT16 ? store_sums(tile.result.at<Bfloat16>(0)) : store_sums(tile.result.at<float>(0));
}

template <Format kFormat, int... kShape>
HW_INLINE void multiply_tile_of_any_shape(const Tile& tile, std::integer_sequence<int, kShape...>) {
  static constexpr void (*kByShape[])(const Tile&) = {
      multiply_tile<kFormat, kShape % kTileRows + 1, kShape / kTileRows + 1>...};
  kByShape[(ceil_div(tile.result.columns, kLanes) - 1) * kTileRows + tile.result.rows - 1](tile);
}

inline void multiply_whole_vectors(const Tile& tile, [[maybe_unused]] Format format) {
  constexpr auto kShapes = std::make_integer_sequence<int, kTileRows * kPanel / kLanes>();
#ifdef HW_PAIRS
  if (format == Format::kPairs) return multiply_tile_of_any_shape<Format::kPairs>(tile, kShapes);
#endif
  multiply_tile_of_any_shape<Format::kFloat>(tile, kShapes);
}

// A tile whose last vector would run past the result goes through a padded copy.
HW_NOINLINE inline void multiply_ragged(Tile tile, Format format) {
  const Matrix result = tile.result;
  float padded[kTileRows * kPanel] = {};
  tile.result = float_matrix(padded, result.rows, result.columns, kPanel);
  if (tile.addend) {
    for (Index row = 0; row < result.rows; ++row) {
      std::memcpy(padded + row * kPanel, tile.addend + row * tile.addend_stride, result.columns * sizeof(float));
    }
    tile.addend = padded, tile.addend_stride = kPanel;
  }
  multiply_whole_vectors(tile, format);
  for (Index row = 0; row < result.rows; ++row) copy_row(tile.result, row, result, row);
}

// result = left @ right + addend, a float32 matrix that may be null or the result itself.
inline void multiply_packed(const Left& left, const Packed& right, Index depth, Format format, const Matrix& result,
                            const Matrix* addend = nullptr, Lookahead* lookahead = nullptr) {
  Tile tile{left, nullptr, words_for(depth, format), nullptr, addend ? addend->row_stride : 0, result, lookahead};
  for (Index row = 0; row < result.rows; row += kTileRows) {
    tile.left = left.from(row);
    tile.result.rows = min(kTileRows, result.rows - row);
    for (Index column = 0; column < result.columns; column += kPanel) {
      tile.right = right.at(0, column);
      tile.addend = addend ? addend->at<float>(row, column) : nullptr;
      tile.result.data = result.at(row, column);
      tile.result.columns = min(kPanel, result.columns - column);
      tile.result.columns % kLanes == 0 ? multiply_whole_vectors(tile, format) : multiply_ragged(tile, format);
    }
  }
}

}  // namespace headway::HW_TARGET
