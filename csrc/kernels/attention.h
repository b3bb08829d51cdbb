// Attention's forward pass, with a softmax that is updated for one block of keys after another.
#pragma once

#include "core/scratch.h"
#include "core/threads.h"
#include "kernels/attention_tiles.h"

namespace headway::HW_TARGET {

struct ForwardTile : QueryTile {
  Packed queries;
  Matrix sums;  // [queries, value]: the output, before it is divided by the total.
  Floats peak[kTileQueries / kLanes], total[kTileQueries / kLanes];
};

// Rescale what one vector of queries has summed so far to its new peak, and add this block's total.
HW_INLINE void raise_peak(ForwardTile& tile, Index v, Floats peak, Floats total) {
  const Floats decay = exp(tile.peak[v] - (peak == -kInfinity ? Floats{} : peak));
  const Floats change = tile.total[v] == 0 ? splat(1) : decay;
  if (max_of_lanes(1.f - change) > 0) {
    const Index columns = tile.sums.columns, lanes = min(kLanes, tile.count - v * kLanes);
    float* sums = tile.sums.at<float>(v * kLanes);
    for (Index lane = 0; lane < lanes; ++lane, sums += columns) {
      for (Index i = 0; i < columns; i += kLanes) store(sums + i, load(sums + i) * change[lane]);
    }
  }
  tile.peak[v] = peak;
  tile.total[v] = tile.total[v] * decay + total;
}

// Turn the products [keys, queries] into exponentials less the new peak, and rescale what was summed before.
inline void update_softmax(const KeyHead& head, ForwardTile& tile, const Matrix& products, Index first_key) {
  const Logits logits{head.a.scale, head.a.soft_cap};
  const int32_t* const segments = head.key_segments() + first_key;
  const Index keys = products.rows;
  const bool is_masked = !tile.all_see(first_key, segments, keys);
  for (Index v = 0; v < tile.lanes / kLanes; ++v) {
    float* const column = products.at<float>(0, v * kLanes);
    const Mask mask = tile.masks[v];
    // In two chains, so that one's latency hides behind the other.
    Floats peak = tile.peak[v], other = peak;
    for (Index key = 0; key < keys; ++key) {
      Floats logit = logits.of(load(column + key * kTileQueries));
      if (is_masked) logit = mask.keep(first_key + key, segments[key], logit, splat(-kInfinity));
      store(column + key * kTileQueries, logit);
      other = std::exchange(peak, max(logit, other));
    }
    peak = max(peak, other);
    const Floats base = peak == -kInfinity ? Floats{} : peak;
    Floats total{};
    for (Index key = 0; key < keys; ++key) {
      const Floats share = share_of(load(column + key * kTileQueries) - base);
      store(column + key * kTileQueries, share);
      total += share;
    }
    raise_peak(tile, v, peak, total);
  }
}

#ifdef HW_PAIRS
// The same for a tile that goes in pairs. Returns the exponentials [queries, keys], which it writes to `buffer`.
inline Left update_softmax_in_pairs(const KeyHead& head, ForwardTile& tile, const Matrix& products, Index first_key,
                                    Word* buffer) {
  constexpr int kVectors = kTileQueries / kLanes;
  const int32_t* const segments = head.key_segments() + first_key;
  const Index keys = products.rows;
  const float scale = head.a.scale;
  float* const all = products.at<float>(0);

  Floats peaks[kVectors], bases[kVectors], totals[kVectors] = {};
  HW_UNROLL for (int v = 0; v < kVectors; ++v) peaks[v] = splat(-kInfinity);
  for (Index key = 0; key < keys; ++key) {
    float* const row = all + key * kTileQueries;
    if (!tile.all_see(first_key + key, segments[key])) {
      HW_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats product = load(row + v * kLanes);
        store(row + v * kLanes, tile.masks[v].keep(first_key + key, segments[key], product, splat(-kInfinity)));
      }
    }
    HW_UNROLL for (int v = 0; v < kVectors; ++v) peaks[v] = max(load(row + v * kLanes), peaks[v]);
  }
  HW_UNROLL for (int v = 0; v < kVectors; ++v) {
    peaks[v] = max(peaks[v] * scale, tile.peak[v]);
    bases[v] = peaks[v] == -kInfinity ? Floats{} : peaks[v];
    if (keys % 2) store(all + keys * kTileQueries + v * kLanes, splat(-kInfinity));
  }
  for (Index key = 0; key < keys; key += 2) {
    HW_UNROLL for (int v = 0; v < kVectors; ++v) {
      const float* const column = all + key * kTileQueries + v * kLanes;
      const Floats first = rough_exp2((load(column) * scale - bases[v]) * kLog2E);
      const Floats second = rough_exp2((load(column + kTileQueries) * scale - bases[v]) * kLog2E);
      totals[v] += first + second;
      write(buffer + key / 2 * kTileQueries + v * kLanes, to_pairs(first, second));
    }
  }
  for (int v = 0; v < kVectors; ++v) raise_peak(tile, v, peaks[v], totals[v]);
  return {buffer, 1, kTileQueries};
}
#endif

inline Left shares_of(const KeyHead& head, ForwardTile& tile, const Matrix& products, Index first_key, Word* buffer) {
#ifdef HW_PAIRS
  if (goes_in_pairs(head, tile)) return update_softmax_in_pairs(head, tile, products, first_key, buffer);
#endif
  update_softmax(head, tile, products, first_key);
  return as_left(products.transposed(), head.format(), buffer);
}

inline void attend(const KeyHead& head, Index first, Index end) {
  const Attention& a = head.a;
  const Format format = head.format();
  const Index size = a.key.columns, value_size = a.value.columns, padded_value = round_up(value_size, kLanes);
  Scratch scratch;
  float* const gathered = scratch.take<float>(kTileQueries * size);
  Word* const key_buffer = scratch.take<Word>(packed_size(kBlockKeys, size));
  Word* const value_buffer = scratch.take<Word>(packed_size(value_size, kBlockKeys));
  Word* const share_buffer = scratch.take<Word>(kBlockKeys * kTileQueries);
  float* const product_buffer = scratch.take<float>(kBlockKeys * kTileQueries);

  ForwardTile tiles[kTilesTogether];
  const Index tile_count = ceil_div(end - first, kTileQueries);
  KeyRange all{0, 0};
  for (Index t = 0; t < tile_count; ++t) {
    ForwardTile& tile = tiles[t];
    tile.start(head, first + t * kTileQueries, end);
    all = covering(all, tile.keys);
    tile.queries = as_right(tile.gather(a.query, gathered), format, scratch.take<Word>(packed_size(tile.count, size)));
    tile.sums = float_matrix(scratch.take<float>(tile.count * padded_value), tile.count, padded_value, padded_value);
    zero_rows(tile.sums);
    for (Floats& peak : tile.peak) peak = splat(-kInfinity);
    for (Floats& total : tile.total) total = Floats{};
  }

  Upcoming upcoming;
  upcoming.set(2, head.around(a.output, first, end));
  for (Index block = all.first; block < all.last; block += kBlockKeys) {
    const Index block_keys = min(kBlockKeys, all.last - block);
    const Index next = block + block_keys, next_keys = min(kBlockKeys, all.last - next);
    upcoming.set(0, head.of(a.key).take_rows(next, next_keys));
    upcoming.set(1, head.of(a.value).take_rows(next, next_keys));
    const Left keys = as_left(head.of(a.key).take_rows(block, block_keys), format, key_buffer);
    const Packed values = as_right(head.of(a.value).take_rows(block, block_keys).transposed(), format, value_buffer);
    for (Index t = 0; t < tile_count; ++t) {
      ForwardTile& tile = tiles[t];
      const KeyRange seen = tile.keys_in(block, block_keys);
      if (is_empty(seen)) continue;
      const Matrix products = float_matrix(product_buffer, seen.last - seen.first, tile.lanes, kTileQueries);
      upcoming.multiply(keys.from(seen.first), tile.queries, size, format, products);
      const Left shares = shares_of(head, tile, products, block + seen.first, share_buffer);
      upcoming.multiply(shares, from_depth(values, seen.first, format), products.rows, format, tile.sums, true);
    }
  }

  for (Index t = 0; t < tile_count; ++t) {
    const ForwardTile& tile = tiles[t];
    float inverses[kTileQueries];
    for (Index i = 0; i < tile.count; ++i) {
      const float peak = tile.peak[i / kLanes][i % kLanes], total = tile.total[i / kLanes][i % kLanes];
      inverses[i] = total == 0 ? 0 : 1 / total;
      a.log_sum_exp[tile.rows[i]] = peak + __builtin_logf(total);
    }
    tile.scatter(tile.sums, inverses, a.output);
  }
}

inline void attention(const hw_threads* threads, const Attention& a) {
  const Index queries = a.queries * (a.heads / a.kv_heads), key_heads = a.batch * a.kv_heads;
  const Index stretches = ceil_div(queries, kQueriesTogether);
  parallel_for(threads, key_heads * stretches, [&](Index task) {
    // The last queries see the most keys, so they start first.
    const Index first = (stretches - 1 - task / key_heads) * kQueriesTogether;
    attend(KeyHead(a, task % key_heads), first, min(first + kQueriesTogether, queries));
  });
}

}  // namespace headway::HW_TARGET
