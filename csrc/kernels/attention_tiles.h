// How attention is cut up, forward and backward.
//
// The (position, head) pairs that share a key head are its "queries", and they lie along the lanes of the vectors.
// Logits are [keys, queries], so a softmax needs no sum across lanes, and grouped heads share each packed key.
#pragma once

#include "core/kernels.h"
#include "kernels/bytes.h"
#include "kernels/functions.h"
#include "kernels/rows.h"
#include "kernels/tile.h"

namespace headway::HW_TARGET {

constexpr Index kTileQueries = 64;
constexpr Index kTilesTogether = 4;  // They share the packing of a block of keys.
constexpr Index kQueriesTogether = kTilesTogether * kTileQueries;
constexpr Index kBlockKeys = 96;

inline bool is_empty(KeyRange range) { return range.first >= range.last; }

inline KeyRange covering(KeyRange a, KeyRange b) {
  if (is_empty(a) || is_empty(b)) return is_empty(a) ? b : a;
  return {a.first < b.first ? a.first : b.first, a.last > b.last ? a.last : b.last};
}

// One key head of one row of the batch.
struct KeyHead {
  const Attention& a;
  Index row, head;

  KeyHead(const Attention& attention, Index number)
      : a(attention), row(number / attention.kv_heads), head(number % attention.kv_heads) {}

  Index group() const { return a.heads / a.kv_heads; }
  Index token(Index query) const { return row * a.queries + query / group(); }
  const int32_t* key_segments() const { return a.key_segments + row * a.keys; }

  // This head's rows of the keys, the values or their gradients.
  Matrix of(const Matrix& all) const {
    return {all.at(row * a.keys * a.kv_heads + head), all.type, a.keys, all.columns, a.kv_heads * all.columns};
  }

  // What holds this head's queries from `first` to `end`, or their outputs or gradients: a row for each token.
  Matrix around(const Matrix& all, Index first, Index end) const {
    if (first >= end) return {all.data, all.type, 0, 0, 0};
    const Index tokens = token(end - 1) - token(first) + 1;
    return {all.at(token(first) * a.heads + head * group()), all.type, tokens, group() * all.columns,
            a.heads * all.columns};
  }

  // Without the dot-product instructions, rounding the probabilities would only cost time and accuracy.
  Format format() const {
    return a.query.type == HW_BFLOAT16 && kBfloat16Format == Format::kPairs ? Format::kPairs : Format::kFloat;
  }
};

// Which keys a vector of queries sees.
struct Mask {
  Ints first, last, segment;

  HW_INLINE Floats keep(int32_t key, int32_t key_segment, Floats visible, Floats hidden) const {
    return first <= key ? (last > key ? (segment == key_segment ? visible : hidden) : hidden) : hidden;
  }
};

struct QueryTile {
  Index first, count;
  Index lanes;    // The count, in whole vectors.
  KeyRange keys;  // What any of its queries sees.
  Mask masks[kTileQueries / kLanes];
  Index rows[kTileQueries];  // Each query's row in the matrices.
  KeyRange common;           // What all of them see, if they share a segment and it has those keys.

  void start(const KeyHead& head, Index first_query, Index end) {
    *this = {first_query, min(kTileQueries, end - first_query), 0, {0, 0}, {}, {}, {0, INT32_MAX}};
    lanes = round_up(count, kLanes);
    const Index group = head.group();
    for (Index i = 0, token = head.token(first), member = first % group; i < count; ++i) {
      const KeyRange range = head.a.ranges[token];
      Mask& mask = masks[i / kLanes];
      mask.first[i % kLanes] = range.first;
      mask.last[i % kLanes] = range.last;
      mask.segment[i % kLanes] = head.a.query_segments[token];
      keys = covering(keys, range);
      common = {static_cast<int32_t>(max(common.first, range.first)),
                static_cast<int32_t>(min(common.last, range.last))};
      if (head.a.query_segments[token] != masks[0].segment[0]) common.last = 0;
      rows[i] = token * head.a.heads + head.head * group + member;
      if (++member == group) member = 0, ++token;
    }
  }

  HW_INLINE bool all_see(Index key, int32_t key_segment) const {
    return key >= common.first && key < common.last && key_segment == masks[0].segment[0];
  }

  // Whether no query needs its mask for any of `count` keys.
  bool all_see(Index first_key, const int32_t* key_segments, Index count) const {
    if (first_key < common.first || first_key + count > common.last) return false;
    int32_t others = 0;
    for (Index key = 0; key < count; ++key) others |= key_segments[key] ^ masks[0].segment[0];
    return others == 0;
  }

  // The keys to visit in the block that starts at `block`, counted from there. They start on a whole word.
  KeyRange keys_in(Index block, Index block_keys) const {
    const Index from = max(keys.first - block, 0), to = min(keys.last - block, block_keys);
    return from < to ? KeyRange{static_cast<int32_t>(from / 2 * 2), static_cast<int32_t>(to)} : KeyRange{0, 0};
  }

  // This tile's rows of `all`, side by side in `buffer`.
  Matrix gather(const Matrix& all, void* buffer) const {
    const Matrix together{buffer, all.type, count, all.columns, all.columns};
    const Index bytes = all.columns * size_of(all.type);
    for (Index i = 0; i < count; ++i) {
      const char* const from = all.at<char>(rows[i]);
      char* const to = static_cast<char*>(buffer) + i * bytes;
      for (Index at = 0; at < bytes; at += sizeof(Words))
        write(to + at, read<Words>(from + at, bytes - at), bytes - at);
    }
    return together;
  }

  // The reverse, with each row multiplied by its factor. They may be null.
  void scatter(const Matrix& sums, const float* factors, const Matrix& all) const {
    with_type(all.type, [&](auto type) {
      for (Index i = 0; i < count; ++i) {
        const float* const from = sums.at<float>(i);
        auto* const to = all.at<decltype(type)>(rows[i]);
        const float factor = factors ? factors[i] : 1;
        along(all.columns, [=](Index at, Index left) HW_BODY { store(to + at, load(from + at) * factor, left); });
      }
    });
  }
};

// Memory that is needed soon, the most urgent first. A little is fetched before each tile of a product.
struct Upcoming {
  static constexpr int kParts = 7;
  Lookahead parts[kParts];
  int current = 0;

  void set(int part, const Matrix& memory) { parts[part] = Lookahead(memory), current = 0; }

  HW_INLINE void step() {
    while (current < kParts && parts[current].is_done()) ++current;
    if (current < kParts) parts[current].step(), parts[current].step();
  }

  // As `multiply_packed`, for a float32 result of whole vectors. With `accumulate`, the product is added to it.
  void multiply(const Left& left, const Packed& right, Index depth, Format format, const Matrix& result,
                bool accumulate = false) {
    Tile tile{left, nullptr, words_for(depth, format), nullptr, result.row_stride, result, nullptr};
    for (Index row = 0; row < result.rows; row += kTileRows) {
      tile.left = left.from(row);
      tile.result.rows = min(kTileRows, result.rows - row);
      for (Index column = 0; column < result.columns; column += kPanel) {
        float* const sums = static_cast<float*>(result.data) + row * result.row_stride + column;
        tile.right = right.at(0, column), tile.result.data = sums, tile.addend = accumulate ? sums : nullptr;
        tile.result.columns = min(kPanel, result.columns - column);
        step();
        multiply_whole_vectors(tile, format);
      }
    }
  }
};

// Whether a tile takes the short way of bfloat16: exponentials of its precision, written straight into pairs.
inline bool goes_in_pairs(const KeyHead& head, const QueryTile& tile) {
  return head.format() == Format::kPairs && tile.count == kTileQueries && head.a.soft_cap == 0 && head.a.scale > 0;
}

// A packed factor from the depth `first` on.
inline Packed from_depth(Packed packed, Index first, Format format) {
  packed.data += first / depth_in_word(format) * packed.line_stride;
  return packed;
}

}  // namespace headway::HW_TARGET
