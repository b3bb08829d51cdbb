// The gated delta rule, token by token. For each token, with the memory M [key, value]:
//
//   found = key @ M;  write = rate * (value - decay * found);  M = decay * M + key x write;  output = query @ M
//
// The memory's columns do not affect each other, so a strip of them stays in the cache for a whole row of the batch.
// The backward pass keeps no memories from the forward one. It makes them again, from one in every `kStretch`.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/kernels.h"
#include "core/scratch.h"
#include "kernels/pack.h"
#include "kernels/rows.h"

namespace headway::HW_TARGET::delta {

constexpr Index kStretch = 16;
constexpr Index kVectors = kPanel / kLanes;
constexpr float kEpsilon = 1e-6f;

// A row of a strip. Columns past the head's last hold zeros.
struct Strip {
  Floats at[kVectors];

  Matrix as_row() { return float_matrix(reinterpret_cast<float*>(at), 1, kPanel, kPanel); }

  static Strip of(const Matrix& matrix, Index row) {
    Strip strip{};
    if (row >= 0 && row < matrix.rows) copy_row(matrix, row, strip.as_row(), 0);
    return strip;
  }

  void put(const Matrix& matrix, Index row) { copy_row(as_row(), 0, matrix, row); }

  // An assignment would go through the stack.
  HW_INLINE void copy_to(Strip& other) const { HW_UNROLL for (int v = 0; v < kVectors; ++v) other.at[v] = at[v]; }

  HW_INLINE Strip times(float factor) const {
    Strip result;
    HW_UNROLL for (int v = 0; v < kVectors; ++v) result.at[v] = at[v] * factor;
    return result;
  }

  HW_INLINE Strip times(float factor, const Strip& added) const {
    Strip result;
    HW_UNROLL for (int v = 0; v < kVectors; ++v) result.at[v] = at[v] * factor + added.at[v];
    return result;
  }

  // The lanes of the result add up to the dot product.
  HW_INLINE Floats dot(const Strip& other, Floats sum = Floats{}) const {
    HW_UNROLL for (int v = 0; v < kVectors; ++v) sum += at[v] * other.at[v];
    return sum;
  }
};

// A head's queries or keys at the length `scale`, and their gradients. Tokens -1 and `length` are zeros.
class Directions {
 public:
  const Index size;  // In whole vectors.

  Directions(const Matrix& given, float scale, bool has_gradient, Scratch& scratch)
      : size(round_up(given.columns, kLanes)), scale_(scale), factors_(scratch.take<float>(given.rows)) {
    const Index all = (given.rows + 2) * size, room = has_gradient ? 2 * all : all;
    float* const memory = scratch.take<float>(room);
    std::fill_n(memory, room, 0.f);
    values_ = float_matrix(memory + size, given.rows, size, size), gradient_offset_ = all;
    for (Index token = 0; token < given.rows; ++token) {
      copy_row(given, token, values_, token);
      factors_[token] = scale / std::sqrt(dot(of(token), of(token)) + kEpsilon);
      copy_row(values_, token, values_, token, factors_[token]);
    }
  }

  float* of(Index token) const { return values_.at<float>(token); }
  float* gradient_of(Index token) const { return of(token) + gradient_offset_; }

  // The gradient of what was given.
  void put_gradient(const Matrix& d_given) const {
    for (Index token = 0; token < d_given.rows; ++token) {
      float *const own = of(token), *const gradient = gradient_of(token);
      const float along_itself = dot(own, gradient) / (scale_ * scale_);
      for (Index i = 0; i < size; i += kLanes) store(gradient + i, load(gradient + i) - along_itself * load(own + i));
      copy_row(float_matrix(gradient, 1, size, size), 0, d_given, token, factors_[token]);
    }
  }

 private:
  float dot(const float* a, const float* b) const {
    return sum_over(size, [=](Index i, Index) HW_BODY { return load(a + i) * load(b + i); });
  }

  float scale_, *factors_;
  Matrix values_;
  Index gradient_offset_;
};

// One key head of one row of the batch.
struct Task {
  const DeltaRule& rule;
  const Index row, key_head;
  const Directions queries, keys;

  Task(const DeltaRule& r, Index number, bool has_gradient, Scratch& scratch)
      : rule(r), row(number / r.key_heads), key_head(number % r.key_heads),
        queries(features(r.mixed, 0), 1 / std::sqrt(static_cast<float>(r.key_size)), has_gradient, scratch),
        keys(features(r.mixed, 1), 1, has_gradient, scratch) {}

  Matrix tokens(const Matrix& all) const { return all.take_rows(row * rule.length, rule.length); }

  // The queries (0) or keys (1) in `mixed` or its gradient.
  Matrix features(const Matrix& mixed, Index kind) const {
    return tokens(mixed).take_columns((kind * rule.key_heads + key_head) * rule.key_size, rule.key_size);
  }

  template <class Body>
  void for_each_strip(const Body& body) const {
    const Index sharers = rule.heads / rule.key_heads;
    for (Index head = key_head * sharers; head < (key_head + 1) * sharers; ++head) {
      for (Index column = 0; column < rule.value_size; column += kPanel) body(head, column);
    }
  }
};

// A strip of one head's memory on its way through the tokens. Token `length` exists too, and changes nothing.
struct Walk {
  const Task& task;
  const Index head, column;
  const DeltaRule& rule = task.rule;
  const Matrix values = columns(rule.mixed);

  // This strip of each token's values, in a matrix whose last columns are all the heads' values.
  Matrix columns(const Matrix& all) const {
    const Index first = all.columns - (rule.heads - head) * rule.value_size;
    return task.tokens(all).take_columns(first, rule.value_size).take_columns(column, kPanel);
  }

  Matrix own(const Matrix& memories) const {
    return memories.take_rows((task.row * rule.heads + head) * rule.key_size, rule.key_size).take_columns(column, kPanel);
  }

  void load_memory(const Matrix& memories, Strip* to) const {
    for (Index i = 0; i < task.keys.size; ++i) to[i] = Strip::of(own(memories), i);
  }

  void put_memory(Strip* from, const Matrix& memories) const {
    for (Index i = 0; i < rule.key_size; ++i) from[i].put(own(memories), i);
  }

  Index place(Index token) const { return (task.row * rule.length + token) * rule.heads + head; }
  float rate(Index token) const { return token < rule.length ? rule.rate[place(token)] : 0; }
  float decay(Index token) const { return token < rule.length ? rule.decay[place(token)] : 1; }
  Strip error(Index token, const Strip& found) const { return found.times(-decay(token), Strip::of(values, token)); }

  // What the token's key finds in the memory before it.
  Strip find(const Strip* memory, Index token) const {
    Strip found{};
    for (Index i = 0; i < task.keys.size; ++i) found = memory[i].times(task.keys.of(token)[i], found);
    return found;
  }

  // Take in one token, and return what the next one's key finds. `after` may be `before`.
  template <bool kHasOutput>
  HW_NOINLINE Strip advance(const Strip* before, Strip* after, Index token, const Strip& found, Strip* output) const {
    fetch(values, token + 2);
    const Strip write = error(token, found).times(rate(token));
    const float *const query = task.queries.of(token), *const key = task.keys.of(token), left = decay(token);
    const Index size = task.keys.size;
    Strip next{}, read{};
    for (Index i = 0; i < size; ++i) {
      const Strip memory = before[i].times(left, write.times(key[i]));
      memory.copy_to(after[i]);
      next = memory.times(key[size + i], next);
      if (kHasOutput) read = memory.times(query[i], read);
    }
    if (kHasOutput) *output = read;
    return next;
  }

  // Tokens lie too far apart for the processor to foresee.
  static void fetch(const Matrix& matrix, Index token) {
    if (token < 0 || token >= matrix.rows) return;
    for (Index i = 0; i < matrix.columns; i += kLanes) __builtin_prefetch(matrix.at(token, i));
  }
};

// Turn `d_memory` from the gradient of the memory after this token into that of the memory `before` it, and
// `d_write` from this token's into the previous one's.
HW_NOINLINE inline void retreat(const Walk& walk, const DeltaRuleGradient& g, Index token, const Strip* before,
                                const Strip& found, Strip* d_memory, Strip& d_write) {
  const Directions &queries = walk.task.queries, &keys = walk.task.keys;
  const Matrix d_outputs = walk.columns(g.d_output), d_values = walk.columns(g.d_mixed);
  Walk::fetch(d_outputs, token - 3), Walk::fetch(d_values, token - 2);
  const float rate = walk.rate(token), decay = walk.decay(token);
  Strip d_value = d_write.times(rate);
  const Strip error = walk.error(token, found), write = error.times(rate), d_found = d_value.times(-decay);
  const Strip d_output = Strip::of(d_outputs, token - 1);
  const float *const key = keys.of(token), *const last_key = keys.of(token - 1), *const last_query = queries.of(token - 1);
  float *const d_key = keys.gradient_of(token), *const d_last_query = queries.gradient_of(token - 1);

  Strip d_last_write{}, d_decay{};
  for (Index first = 0; first < keys.size; first += kLanes) {
    Floats of_key[kLanes], of_query[kLanes];
    for (Index lane = 0, i = first; lane < kLanes; ++lane, ++i) {
      const Strip memory = before[i], after = d_memory[i];
      of_key[lane] = after.dot(write, memory.dot(d_found));
      of_query[lane] = memory.dot(d_output);
      const Strip earlier = d_output.times(last_query[i], after.times(decay, d_found.times(key[i])));
      HW_UNROLL for (int v = 0; v < kVectors; ++v) d_decay.at[v] += after.at[v] * memory.at[v];
      earlier.copy_to(d_memory[i]);
      d_last_write = earlier.times(last_key[i], d_last_write);
    }
    store(d_key + first, load(d_key + first) + sums_of_lanes(of_key));
    store(d_last_query + first, load(d_last_query + first) + sums_of_lanes(of_query));
  }
  if (token < walk.rule.length) {
    Floats total = -d_value.dot(found);
    for (const Floats& part : d_decay.at) total += part;
    g.d_decay[walk.place(token)] += sum_of_lanes(total);
    g.d_rate[walk.place(token)] += sum_of_lanes(d_write.dot(error));
    d_value.put(d_values, token);
  }
  d_write = d_last_write;
}

inline void forward(const hw_threads* threads, const DeltaRule& rule, Matrix output, Matrix last_memory) {
  parallel_for(threads, rule.batch * rule.key_heads, [&](Index number) {
    Scratch scratch;
    const Task task(rule, number, false, scratch);
    Strip* const memory = scratch.take<Strip>(task.keys.size);
    task.for_each_strip([&](Index head, Index column) {
      const Walk walk{task, head, column};
      const Matrix outputs = walk.columns(output);
      walk.load_memory(rule.memory, memory);
      Strip found = walk.find(memory, 0), read;
      for (Index token = 0; token < rule.length; ++token) {
        Walk::fetch(outputs, token + 2);
        found = walk.advance<true>(memory, memory, token, found, &read);
        read.put(outputs, token);
      }
      walk.put_memory(memory, last_memory);
    });
  });
}

inline void backward(const hw_threads* threads, const DeltaRule& rule, const DeltaRuleGradient& g) {
  for (float* sums : {g.d_rate, g.d_decay}) std::fill_n(sums, rule.batch * rule.length * rule.heads, 0.f);
  parallel_for(threads, rule.batch * rule.key_heads, [&](Index number) {
    Scratch scratch;
    const Task task(rule, number, true, scratch);
    const Index size = task.keys.size, stretches = rule.length / kStretch + 1;
    Strip *const starts = scratch.take<Strip>(stretches * size), *const inside = scratch.take<Strip>(kStretch * size);
    Strip *const d_memory = scratch.take<Strip>(size), *const found = scratch.take<Strip>(rule.length + 1);
    // The memory before a token, while its stretch is at hand.
    const auto before = [=](Index token) {
      return token % kStretch ? inside + token % kStretch * size : starts + token / kStretch * size;
    };
    task.for_each_strip([&](Index head, Index column) {
      const Walk walk{task, head, column};
      walk.load_memory(rule.memory, starts);
      found[0] = walk.find(starts, 0);
      for (Index token = 0; token < rule.length; ++token) {
        const Strip* const from = token % kStretch ? inside : before(token);
        Strip* const to = (token + 1) % kStretch ? inside : before(token + 1);
        found[token + 1] = walk.advance<false>(from, to, token, found[token], nullptr);
      }
      walk.load_memory(g.d_last_memory, d_memory);
      Strip d_write{};
      for (Index first = (stretches - 1) * kStretch; first >= 0; first -= kStretch) {
        const Index last = min(first + kStretch - 1, rule.length);
        for (Index token = first; token < last; ++token) {
          walk.advance<false>(before(token), before(token + 1), token, found[token], nullptr);
        }
        for (Index token = last; token >= first; --token) {
          retreat(walk, g, token, before(token), found[token], d_memory, d_write);
        }
      }
      walk.put_memory(d_memory, g.d_memory);
    });
    task.queries.put_gradient(task.features(g.d_mixed, 0));
    task.keys.put_gradient(task.features(g.d_mixed, 1));
  });
}

}  // namespace headway::HW_TARGET::delta
