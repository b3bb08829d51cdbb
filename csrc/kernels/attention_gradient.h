// Attention's backward pass, which recomputes the probabilities once. A task owns a part of one key head's queries.
// It sums its gradients of keys and values in the workspace, and the parts are then added in order.
#pragma once

#include "core/scratch.h"
#include "core/threads.h"
#include "kernels/attention_tiles.h"

namespace headway::HW_TARGET {

constexpr Index kKeysInCache = 512;

struct BackwardTile : QueryTile {
  Packed queries, d_outputs;                // Summed over their features.
  Packed queries_across, d_outputs_across;  // Summed over the queries.
  Matrix d_queries;
  Floats log_sum_exp[kTileQueries / kLanes];
  Floats baseline[kTileQueries / kLanes];  // d_logit = probability * (d_probability - baseline)
};

template <class T>
float dot(const T* a, const T* b, Index size) {
  return sum_over(size, [=](Index i, Index left) HW_BODY { return load(a + i, left) * load(b + i, left); });
}

inline void prepare(BackwardTile& tile, const KeyHead& head, const AttentionGradient& g, Scratch& scratch) {
  const Attention& a = head.a;
  const auto pack_both_ways = [&](const Matrix& all, Packed& along, Packed& across) {
    Word* const along_buffer = scratch.take<Word>(packed_size(tile.count, all.columns));
    Word* const across_buffer = scratch.take<Word>(packed_size(all.columns, tile.count));
    Scratch briefly;
    const Matrix rows = tile.gather(all, briefly.take<float>(tile.count * all.columns));
    along = as_right(rows, head.format(), along_buffer);
    across = as_right(rows.transposed(), head.format(), across_buffer);
  };
  pack_both_ways(a.query, tile.queries, tile.queries_across);
  pack_both_ways(g.d_output, tile.d_outputs, tile.d_outputs_across);

  const Index padded = round_up(a.query.columns, kLanes);
  tile.d_queries = float_matrix(scratch.take<float>(tile.count * padded), tile.count, padded, padded);
  zero_rows(tile.d_queries);

  tile.log_sum_exp[tile.lanes / kLanes - 1] = tile.baseline[tile.lanes / kLanes - 1] = Floats{};
  with_type(a.output.type, [&](auto type) {
    using T = decltype(type);
    for (Index i = 0; i < tile.count; ++i) {
      const Index row = tile.rows[i];
      const float expected = dot(a.output.at<T>(row), g.d_output.at<T>(row), a.output.columns);
      tile.log_sum_exp[i / kLanes][i % kLanes] = a.log_sum_exp[row];
      tile.baseline[i / kLanes][i % kLanes] = expected - g.d_log_sum_exp[row];
    }
  });
}

// In place: the products become probabilities, and the probabilities' gradients become the products'.
inline void differentiate_softmax(const KeyHead& head, const BackwardTile& tile, const Matrix& products,
                                  const Matrix& gradients, Index first_key) {
  const Logits logits{head.a.scale, head.a.soft_cap};
  const int32_t* const segments = head.key_segments() + first_key;
  const Index keys = products.rows;
  const bool is_masked = !tile.all_see(first_key, segments, keys);
  for (Index v = 0; v < tile.lanes / kLanes; ++v) {
    float *product = products.at<float>(0, v * kLanes), *gradient = gradients.at<float>(0, v * kLanes);
    const Mask mask = tile.masks[v];
    const Floats log_sum_exp = tile.log_sum_exp[v], baseline = tile.baseline[v];
    for (Index key = 0; key < keys; ++key, product += kTileQueries, gradient += kTileQueries) {
      const Floats logit = logits.of(load(product));
      Floats probability = share_of(logit - log_sum_exp);
      if (is_masked) probability = mask.keep(first_key + key, segments[key], probability, Floats{});
      store(product, probability);
      store(gradient, probability * (load(gradient) - baseline) * logits.slope(logit));
    }
  }
}

// The left factors of the three gradients' products.
struct Factors {
  Left probabilities, d_products;  // [keys, queries]
  Left d_products_across;          // [queries, keys]
};

#ifdef HW_PAIRS
// The same for a tile that goes in pairs, with the results in `buffers`.
inline Factors differentiate_softmax_in_pairs(const KeyHead& head, const BackwardTile& tile, const Matrix& products,
                                              const Matrix& gradients, Index first_key, Word* const (&buffers)[3]) {
  const int32_t* const segments = head.key_segments() + first_key;
  const Index keys = products.rows;
  const float scale = head.a.scale;
  const float *const product = products.at<float>(0), *const gradient = gradients.at<float>(0);
  Word *const probabilities = buffers[0], *const d_products = buffers[1], *const across = buffers[2];
  for (Index v = 0; v < kTileQueries / kLanes; v += 2) {
    const Floats bases[] = {tile.log_sum_exp[v], tile.log_sum_exp[v + 1]};
    const Floats baselines[] = {tile.baseline[v] * scale, tile.baseline[v + 1] * scale};
    const auto one_key = [&](Index key, Floats(&d_product)[2]) HW_BODY {
      const Index at = key * kTileQueries + v * kLanes;
      Floats shares[2];
  HW_UNROLL for (int i = 0; i < 2; ++i) {
    shares[i] = rough_exp2((load(product + at + i * kLanes) * scale - bases[i]) * kLog2E);
  }
      if (!tile.all_see(first_key + key, segments[key])) {
        HW_UNROLL for (int i = 0; i < 2; ++i) {
          shares[i] = tile.masks[v + i].keep(first_key + key, segments[key], shares[i], Floats{});
        }
      }
      HW_UNROLL for (int i = 0; i < 2; ++i) {
        d_product[i] = shares[i] * (load(gradient + at + i * kLanes) * scale - baselines[i]);
      }
      write(probabilities + at / 2, to_bfloat16(shares[0], shares[1]));
      write(d_products + at / 2, to_bfloat16(d_product[0], d_product[1]));
    };
    for (Index key = 0; key < keys; key += 2) {
      Floats first[2], second[2] = {};
      one_key(key, first);
      if (key + 1 < keys) one_key(key + 1, second);
      HW_UNROLL for (int i = 0; i < 2; ++i) {
        write(across + key / 2 * kTileQueries + (v + i) * kLanes, to_pairs(first[i], second[i]));
      }
    }
  }
  return {{probabilities, kTileQueries / 2, 1}, {d_products, kTileQueries / 2, 1}, {across, 1, kTileQueries}};
}
#endif

inline Factors factors_of(const KeyHead& head, const BackwardTile& tile, const Matrix& products,
                          const Matrix& gradients, Index first_key, Word* const (&buffers)[3]) {
#ifdef HW_PAIRS
  if (goes_in_pairs(head, tile)) {
    return differentiate_softmax_in_pairs(head, tile, products, gradients, first_key, buffers);
  }
#endif
  differentiate_softmax(head, tile, products, gradients, first_key);
  return {as_left(products, head.format(), buffers[0]), as_left(gradients, head.format(), buffers[1]),
          as_left(gradients.transposed(), head.format(), buffers[2])};
}

// The gradients of keys and values that one task has summed.
struct PartialSums {
  Matrix both, d_keys, d_values;

  PartialSums(const Attention& a, const AttentionGradient& g, Index key_head, Index part) {
    both = g.workspace.take_rows((key_head * g.parts + part) * a.keys, a.keys);
    const Index split = round_up(a.key.columns, kWorkspacePadding);
    d_keys = both.take_columns(0, round_up(a.key.columns, kLanes));
    d_values = both.take_columns(split, round_up(a.value.columns, kLanes));
  }
};

// Takes one stretch of queries, from `first`. The task's queries stop at `task_end`.
inline void attend_backward(const KeyHead& head, const AttentionGradient& g, const PartialSums& sums, Index first,
                            Index task_end) {
  const Index end = min(first + kQueriesTogether, task_end), next_end = min(end + kQueriesTogether, task_end);
  const Attention& a = head.a;
  const Format format = head.format();
  const Index size = a.key.columns, value_size = a.value.columns;
  Scratch scratch;
  Word* const key_buffer = scratch.take<Word>(packed_size(kBlockKeys, size));
  Word* const across_buffer = scratch.take<Word>(packed_size(size, kBlockKeys));
  Word* const value_buffer = scratch.take<Word>(packed_size(kBlockKeys, value_size));
  Word* left_buffers[3];
  for (Word*& buffer : left_buffers) buffer = scratch.take<Word>(kBlockKeys * kTileQueries);
  float* const product_buffer = scratch.take<float>(kBlockKeys * kTileQueries);
  float* const gradient_buffer = scratch.take<float>(kBlockKeys * kTileQueries);

  BackwardTile tiles[kTilesTogether];
  const Index tile_count = ceil_div(end - first, kTileQueries);
  KeyRange all{0, 0};
  for (Index t = 0; t < tile_count; ++t) {
    tiles[t].start(head, first + t * kTileQueries, end);
    prepare(tiles[t], head, g, scratch);
    all = covering(all, tiles[t].keys);
  }

  Upcoming upcoming;
  upcoming.set(3, head.around(g.d_query, first, end));
  upcoming.set(4, head.around(a.query, end, next_end));
  upcoming.set(5, head.around(g.d_output, end, next_end));
  upcoming.set(6, head.around(a.output, end, next_end));
  for (Index block = all.first; block < all.last; block += kBlockKeys) {
    const Index block_keys = min(kBlockKeys, all.last - block);
    // Short rows stay in the cache from one stretch to the next.
    if (const Index next = block + block_keys; all.last - all.first > kKeysInCache) {
      upcoming.set(0, head.of(a.key).take_rows(next, min(kBlockKeys, all.last - next)));
      upcoming.set(1, head.of(a.value).take_rows(next, min(kBlockKeys, all.last - next)));
      upcoming.set(2, sums.both.take_rows(next, min(kBlockKeys, all.last - next)));
    }
    const Matrix key_rows = head.of(a.key).take_rows(block, block_keys);
    const Left keys = as_left(key_rows, format, key_buffer);
    const Packed keys_across = as_right(key_rows.transposed(), format, across_buffer);
    const Left values = as_left(head.of(a.value).take_rows(block, block_keys), format, value_buffer);
    for (Index t = 0; t < tile_count; ++t) {
      const BackwardTile& tile = tiles[t];
      const KeyRange seen = tile.keys_in(block, block_keys);
      if (is_empty(seen)) continue;
      const Index count = seen.last - seen.first, first_key = block + seen.first;
      const Matrix products = float_matrix(product_buffer, count, tile.lanes, kTileQueries);
      const Matrix gradients = float_matrix(gradient_buffer, count, tile.lanes, kTileQueries);
      upcoming.multiply(keys.from(seen.first), tile.queries, size, format, products);
      upcoming.multiply(values.from(seen.first), tile.d_outputs, value_size, format, gradients);
      const Factors factors = factors_of(head, tile, products, gradients, first_key, left_buffers);
      const Matrix d_values = sums.d_values.take_rows(first_key, count);
      const Matrix d_keys = sums.d_keys.take_rows(first_key, count);
      upcoming.multiply(factors.probabilities, tile.d_outputs_across, tile.count, format, d_values, true);
      upcoming.multiply(factors.d_products, tile.queries_across, tile.count, format, d_keys, true);
      upcoming.multiply(factors.d_products_across, from_depth(keys_across, seen.first, format), count, format,
                        tile.d_queries, true);
    }
  }

  for (Index t = 0; t < tile_count; ++t) tiles[t].scatter(tiles[t].d_queries, nullptr, g.d_query);
}

inline void attention_gradient(const hw_threads* threads, const Attention& a, const AttentionGradient& g) {
  const Index queries = a.queries * (a.heads / a.kv_heads), key_heads = a.batch * a.kv_heads;
  const Index part_queries = round_up(ceil_div(queries, g.parts), kTileQueries);
  Scratch scratch;
  KeyRange* const touched = scratch.take<KeyRange>(key_heads * g.parts);

  parallel_for(threads, key_heads * g.parts, [&](Index task) {
    const Index key_head = task % key_heads, part = g.parts - 1 - task / key_heads;
    const KeyHead head(a, key_head);
    const Index first = part * part_queries, end = min(first + part_queries, queries);
    KeyRange keys{0, 0};
    for (Index query = first; query < end; ++query) keys = covering(keys, a.ranges[head.token(query)]);
    touched[key_head * g.parts + part] = keys;
    zero_rows(g.workspace.take_rows((key_head * g.parts + part) * a.keys + keys.first, keys.last - keys.first));
    const PartialSums sums(a, g, key_head, part);
    for (Index query = first; query < end; query += kQueriesTogether) {
      attend_backward(head, g, sums, query, end);
    }
  });

  // Blocks of keys are added up in the cache, a part at a time.
  constexpr Index kKeysTogether = 32;
  const Index width = g.workspace.columns, blocks = ceil_div(a.keys, kKeysTogether);
  parallel_rows(threads, key_heads * blocks, width * kKeysTogether, [&](Index first, Index last) {
    Scratch own;
    float* const buffer = own.take<float>(kKeysTogether * width);
    for (Index block = first; block < last; ++block) {
      const Index key_head = block / blocks, start = block % blocks * kKeysTogether;
      const Matrix totals = float_matrix(buffer, min(kKeysTogether, a.keys - start), width, width);
      std::memset(buffer, 0, totals.rows * width * sizeof(float));
      for (Index part = key_head * g.parts; part < (key_head + 1) * g.parts; ++part) {
        const float* const partial = g.workspace.at<float>(part * a.keys + start);
        const Index from = max(touched[part].first - start, 0), to = min(touched[part].last - start, totals.rows);
        for (Index i = from * width; i < to * width; i += kLanes) {
          store(buffer + i, load(buffer + i) + load(partial + i));
        }
      }
      const KeyHead head(a, key_head);
      const Matrix d_keys = head.of(g.d_key), d_values = head.of(g.d_value);
      const Matrix value_totals = totals.take_columns(round_up(a.key.columns, kWorkspacePadding), width);
      for (Index key = 0; key < totals.rows; ++key) {
        copy_row(totals, key, d_keys, start + key);
        copy_row(value_totals, key, d_values, start + key);
      }
    }
  });
}

}  // namespace headway::HW_TARGET
