// What each instruction set implements. Arguments have been checked by the time that they arrive.
#pragma once

#include "core/matrix.h"

namespace headway {

// result[m, n] = left[m, k] @ right[n, k].T, with both factors rounded to the `compute` type.
struct Product {
  Matrix left, right, result;
  hw_type compute;
  bool accumulate = false;  // Add to a float32 result.
};

// With more rows than this, packing the weights pays.
constexpr Index kFewRows = 16;

// result[m, n] = left[m, k] @ right[n, k].T * row_scales[m] * column_scales[n]. The last may be null.
struct Int8Product {
  Matrix left, right, result;
  const float *row_scales, *column_scales;
};

// The keys that a query may see lie in [first, last).
struct KeyRange {
  int32_t first, last;
};

// Each matrix has a row for every (batch, position, head).
struct Attention {
  Index batch, queries, keys, heads, kv_heads;
  Matrix query, key, value, output;
  float* log_sum_exp;
  const int32_t *query_segments, *key_segments;
  const KeyRange* ranges;
  float scale, soft_cap;
};

struct AttentionGradient {
  Matrix d_output, d_query, d_key, d_value;
  const float* d_log_sum_exp;
  Matrix workspace;
  Index parts;
};
constexpr Index kWorkspacePadding = 16;

struct HeadLoss {
  Matrix hidden, head, d_hidden, d_head, workspace;
  const int32_t* targets;
  const float* weights;
  float* losses;
  float scale, soft_cap;
};

struct NormForm {
  float epsilon;
  bool centered;
};

// Here and below, what is absent is null or has no rows.
struct Norm {
  Matrix x, residual, y, total;
  const float *scale, *bias;
  float* inverse_scale;
  NormForm form;
};

struct NormGradient {
  Matrix x, d_y, d_total, d_x, d_scale, d_bias;
  const float* scale;
  NormForm form;
};

struct Softmax {
  Matrix x, y;
  Index heads, queries;
  const uint8_t* mask;
  Index mask_strides[3];
  float scale;
  bool causal;
};

struct AdamW {
  Matrix weight, gradient, new_weight;
  const float *mean, *variance;
  float *new_mean, *new_variance;
  float learning_rate, correction1, correction2, gradient_scale;
  float beta1, beta2, rest1, rest2;  // A rest is 1 - beta, taken before beta is rounded.
  float epsilon, weight_decay;
};

// `x` has a row for each token of the batch, and `kernel` one for each tap.
struct Convolution {
  Matrix x, kernel;
  const int32_t* segments;
  Index length;
};

// A memory has a row for every (batch, head, key feature).
struct DeltaRule {
  Index batch, length, heads, key_heads, key_size, value_size;
  Matrix mixed, memory;
  const float *rate, *decay;
};

struct DeltaRuleGradient {
  Matrix d_output, d_last_memory, d_mixed, d_memory;
  float *d_rate, *d_decay;
};

struct Gate {
  float linear, cubic;
  bool is_normal = false;  // The exact GELU, in place of a sigmoid.
};

struct GatedRows {
  Matrix gate, up;
  const float* shares;
  Gate form;
};

struct Kernels {
  void (*multiply)(const hw_threads*, const Product* products, Index count);
  void (*multiply_few)(const hw_threads*, const Product* products, Index count);  // Up to kFewRows rows.
  void (*multiply_int8)(const hw_threads*, const Int8Product&);  // Only where hw_has_int8_product().
  void (*attention)(const hw_threads*, const Attention&);
  void (*attention_gradient)(const hw_threads*, const Attention&, const AttentionGradient&);
  void (*head_loss)(const hw_threads*, const HeadLoss&);
  void (*norm)(const hw_threads*, const Norm&);
  void (*norm_gradient)(const hw_threads*, const NormGradient&);
  void (*gated)(const hw_threads*, Matrix gate, Matrix up, Matrix y, Gate);
  void (*gated_gradient)(const hw_threads*, Matrix gate, Matrix up, Matrix d_y, Matrix d_gate, Matrix d_up, Gate);
  void (*rope)(const hw_threads*, Matrix x, Matrix cos, Matrix sin, Matrix y, float direction);
  void (*sum_rows)(const hw_threads*, Matrix x, const int32_t* places, Index terms, Matrix y);
  void (*gated_rows)(const hw_threads*, const GatedRows&, Matrix y);
  void (*gated_rows_gradient)(const hw_threads*, const GatedRows&, Matrix d_y, Matrix d_gate, Matrix d_up,
                              float* d_shares);
  void (*convolve)(const hw_threads*, const Convolution&, Matrix y);
  void (*convolve_gradient)(const hw_threads*, const Convolution&, Matrix d_y, Matrix d_x, Matrix d_kernel);
  void (*delta_rule)(const hw_threads*, const DeltaRule&, Matrix output, Matrix last_memory);
  void (*delta_rule_gradient)(const hw_threads*, const DeltaRule&, const DeltaRuleGradient&);
  void (*softmax)(const hw_threads*, const Softmax&);
  void (*softmax_gradient)(const hw_threads*, Matrix y, Matrix d_y, Matrix d_x, float scale);
  void (*quantize)(const hw_threads*, Matrix x, const float* factors, Matrix values, float* inverse_scale);
  void (*largest_in_columns)(const hw_threads*, Matrix x, const float* factors, Matrix amax);
  void (*quantize_transposed)(const hw_threads*, Matrix x, const float* factors, const float* amax, Matrix values);
  void (*to_float8)(const hw_threads*, Matrix x, float scale, Matrix values);
  float (*sum_of_squares)(const hw_threads*, Matrix x);
  void (*adamw)(const hw_threads*, const AdamW&);
};

const Kernels& active_kernels();

}  // namespace headway
