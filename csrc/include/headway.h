/* Headway's CPU kernels, behind an interface that knows no framework.
 *
 * Tensors are dense and row-major. A comment gives each one's dimensions; "compute" tensors share one type,
 * float32 or bfloat16, and a weight may be float32 beside bfloat16 ones. Sums are taken in float32.
 * A kernel returns NULL, or a message that stays valid until the thread's next call. Its result does not
 * depend on the number of threads. */
#ifndef HEADWAY_H
#define HEADWAY_H

#include <stdint.h>

#define HW_API __attribute__((visibility("default")))

/* Raised at every change after which a caller and a library of different ages would not work together. */
#define HW_INTERFACE_VERSION 3

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  HW_FLOAT32, HW_BFLOAT16, HW_INT32, HW_INT8, HW_BOOL, HW_FLOAT8_E4M3, HW_FLOAT8_E5M2, HW_UNSUPPORTED
} hw_type;

typedef struct {
  void* data;
  hw_type type;
  int32_t rank;
  const int64_t* shape;
} hw_tensor;

/* The host's threads. With neither function, the library starts `count` threads of its own. */
typedef struct {
  int32_t count;
  void* pool;
  /* The calling thread works too, so a scheduled job may start late. */
  void (*schedule)(void* pool, void (*job)(void*), void* argument);
  /* Like OpenMP's GOMP_parallel: runs the job on `count` threads, the caller among them, and waits for all. */
  void (*run_on_team)(void (*job)(void*), void* argument, unsigned count, unsigned flags);
} hw_threads;

HW_API int32_t hw_interface_version(void);

/* The instruction sets that this processor runs, best first, and NULL past the last. */
HW_API const char* hw_instruction_set(int32_t index);
HW_API const char* hw_active_instruction_set(void);
HW_API const char* hw_use_instruction_set(const char* name);
/* Whether the active instruction set has hw_int8_product, which needs VNNI. */
HW_API int32_t hw_has_int8_product(void);
/* Run every kernel on `count` threads of the library's own; 0 returns to the host's pool. */
HW_API void hw_use_threads(int32_t count);

/* y = x @ weight.T for each run of sizes[g] rows. Rows past the last group give zeros.
 * x [rows, inputs], weight [groups, outputs, inputs], sizes int32 [groups], y [rows, outputs] */
HW_API const char* hw_linear(const hw_threads*, hw_tensor x, hw_tensor weight, hw_tensor sizes, hw_tensor y);
HW_API const char* hw_linear_input_gradient(const hw_threads*, hw_tensor d_y, hw_tensor weight, hw_tensor sizes,
                                            hw_tensor d_x);
HW_API const char* hw_linear_weight_gradient(const hw_threads*, hw_tensor d_y, hw_tensor x, hw_tensor sizes,
                                             hw_tensor d_weight);

/* result = left @ right.T, or left @ right if `transposed`, summed exactly and then multiplied by both scales.
 * left int8 [rows, depth], right int8 [columns, depth] or [depth, columns], with a depth of at most 2^17,
 * row_scales float32 [rows], column_scales float32 [columns or 0], result [rows, columns] */
HW_API const char* hw_int8_product(const hw_threads*, hw_tensor left, hw_tensor right, hw_tensor row_scales,
                                   hw_tensor column_scales, hw_tensor result, int64_t transposed);

/* Query i of a row stands where key offsets[row] + i does. It sees the keys of its own non-zero segment up to
 * there, and at most `window` of them. A window or soft cap of 0 is none.
 * query [batch, queries, heads, head], key [batch, keys, kv_heads, head], value [batch, keys, kv_heads, value],
 * segments int32 [batch, queries] and [batch, keys], offsets int32 [batch],
 * output [batch, queries, heads, value], log_sum_exp float32 [batch, queries, heads] */
HW_API const char* hw_attention(const hw_threads*, hw_tensor query, hw_tensor key, hw_tensor value,
                                hw_tensor query_segments, hw_tensor key_segments, hw_tensor offsets,
                                hw_tensor output, hw_tensor log_sum_exp, double scale, int64_t window,
                                double soft_cap);
/* workspace float32 [batch, kv_heads, parts, keys, head + value, each rounded up to 16]. A row's queries are cut
 * into `parts` tasks. */
HW_API const char* hw_attention_gradient(const hw_threads*, hw_tensor query, hw_tensor key, hw_tensor value,
                                         hw_tensor query_segments, hw_tensor key_segments, hw_tensor offsets,
                                         hw_tensor output, hw_tensor log_sum_exp, hw_tensor d_output,
                                         hw_tensor d_log_sum_exp, hw_tensor d_query, hw_tensor d_key,
                                         hw_tensor d_value, hw_tensor workspace, double scale, int64_t window,
                                         double soft_cap);

/* The weighted cross-entropy of each token, and the gradients of their sum. A gradient with no rows is skipped.
 * hidden [tokens, embed], head [vocab, embed], targets int32 [tokens], weights and losses float32 [tokens],
 * d_hidden float32 [tokens or 0, embed], d_head float32 [vocab or 0, embed],
 * workspace float32 [tokens at a time, at least vocab] */
HW_API const char* hw_head_loss(const hw_threads*, hw_tensor hidden, hw_tensor head, hw_tensor targets,
                                hw_tensor weights, hw_tensor losses, hw_tensor d_hidden, hw_tensor d_head,
                                hw_tensor workspace, double scale, double soft_cap);

/* total = x + residual, and y = its norm * scale + bias: LayerNorm if `centered`, and RMSNorm if not.
 * x and y [rows, embed], residual and total [rows or 0, embed], scale float32 [embed], bias float32 [embed or 0].
 * inverse_scale is float32 [0], or [rows] for a y of int8, which is then as hw_quantize would make it. */
HW_API const char* hw_norm(const hw_threads*, hw_tensor x, hw_tensor residual, hw_tensor scale, hw_tensor bias,
                           hw_tensor y, hw_tensor total, hw_tensor inverse_scale, double epsilon, int64_t centered);
/* d_total [rows or 0, embed] is added to d_x. The rows of d_scale, float32 [parts, embed], add up to the gradient,
 * as do those of d_bias, float32 [parts or 0, embed]. */
HW_API const char* hw_norm_gradient(const hw_threads*, hw_tensor total, hw_tensor scale, hw_tensor d_y,
                                    hw_tensor d_total, hw_tensor d_x, hw_tensor d_scale, hw_tensor d_bias,
                                    double epsilon, int64_t centered);

/* y = gate * sigmoid(linear * gate + cubic * gate^3) * up, which covers SiLU and the tanh form of GELU.
 * All are [rows, columns]. */
HW_API const char* hw_gated(const hw_threads*, hw_tensor gate, hw_tensor up, hw_tensor y, double linear,
                            double cubic);
HW_API const char* hw_gated_gradient(const hw_threads*, hw_tensor gate, hw_tensor up, hw_tensor d_y,
                                     hw_tensor d_gate, hw_tensor d_up, double linear, double cubic);
/* The same with the exact GELU. */
HW_API const char* hw_gated_gelu(const hw_threads*, hw_tensor gate, hw_tensor up, hw_tensor y);
HW_API const char* hw_gated_gelu_gradient(const hw_threads*, hw_tensor gate, hw_tensor up, hw_tensor d_y,
                                          hw_tensor d_gate, hw_tensor d_up);

/* hw_gated, with each row multiplied by its share. shares and d_shares float32 [rows] */
HW_API const char* hw_gated_rows(const hw_threads*, hw_tensor gate, hw_tensor up, hw_tensor shares, hw_tensor y,
                                 double linear, double cubic);
HW_API const char* hw_gated_rows_gradient(const hw_threads*, hw_tensor gate, hw_tensor up, hw_tensor shares,
                                          hw_tensor d_y, hw_tensor d_gate, hw_tensor d_up, hw_tensor d_shares,
                                          double linear, double cubic);

/* Each row of y is the sum of the rows of x at its places. A place outside x adds nothing.
 * x [rows, columns], places int32 [sums, terms], y [sums, columns] */
HW_API const char* hw_sum_rows(const hw_threads*, hw_tensor x, hw_tensor places, hw_tensor y);

/* Rotate feature i with feature half + i, by the angle times `direction`: 1, or -1 for the gradient.
 * x and y [tokens, heads, head], cos and sin float32 [tokens, half] */
HW_API const char* hw_rope(const hw_threads*, hw_tensor x, hw_tensor cos, hw_tensor sin, hw_tensor y,
                           double direction);

/* y = SiLU of each channel's convolution over a token and the earlier ones of its segment. The last tap is its own.
 * x and y [batch, length, channels], kernel float32 [taps, channels], segments int32 [batch, length] */
HW_API const char* hw_convolve(const hw_threads*, hw_tensor x, hw_tensor kernel, hw_tensor segments, hw_tensor y);
/* d_kernel float32 [batch, taps, channels] adds up to the gradient. */
HW_API const char* hw_convolve_gradient(const hw_threads*, hw_tensor x, hw_tensor kernel, hw_tensor segments,
                                        hw_tensor d_y, hw_tensor d_x, hw_tensor d_kernel);

/* The gated delta rule. A token's channels are each key head's query, then their keys, then each head's values.
 * Keys are scaled to the length 1, and queries to 1 / sqrt(key). A decay of 0 starts an example.
 * mixed [batch, length, channels], rate and decay float32 [batch, length, heads],
 * memory and last_memory float32 [batch, heads, key, value], output [batch, length, heads, value] */
HW_API const char* hw_delta_rule(const hw_threads*, hw_tensor mixed, hw_tensor rate, hw_tensor decay, hw_tensor memory,
                                 hw_tensor output, hw_tensor last_memory);
HW_API const char* hw_delta_rule_gradient(const hw_threads*, hw_tensor mixed, hw_tensor rate, hw_tensor decay,
                                          hw_tensor memory, hw_tensor d_output, hw_tensor d_last_memory,
                                          hw_tensor d_mixed, hw_tensor d_rate, hw_tensor d_decay, hw_tensor d_memory);

/* The softmax of scale * x over the keys that the mask keeps. If `causal`, the last query stands at the last key,
 * and none sees a later one. A query that sees no key gets zeros.
 * x and y [batch, heads, queries, keys], mask bool [batch or 1 or 0, heads or 1, queries or 1, keys] */
HW_API const char* hw_softmax(const hw_threads*, hw_tensor x, hw_tensor mask, hw_tensor y, double scale,
                              int64_t causal);
/* All are [rows, keys]. */
HW_API const char* hw_softmax_gradient(const hw_threads*, hw_tensor y, hw_tensor d_y, hw_tensor d_x, double scale);

/* Round x * factors to int8, with a scale for each row.
 * x and values [rows, columns], factors float32 [columns or 0], inverse_scale float32 [rows] */
HW_API const char* hw_quantize(const hw_threads*, hw_tensor x, hw_tensor factors, hw_tensor values,
                               hw_tensor inverse_scale);
/* The largest magnitude of x * factors in each column is the largest in that column of amax. NaN is largest.
 * x [rows, columns], factors float32 [rows or 0], amax float32 [parts, columns] */
HW_API const char* hw_largest_in_columns(const hw_threads*, hw_tensor x, hw_tensor factors, hw_tensor amax);
/* Round x * factors to int8 so that each column's amax becomes 127, and transpose it.
 * x [rows, columns], factors float32 [rows or 0], amax float32 [columns], values int8 [columns, rows] */
HW_API const char* hw_quantize_transposed(const hw_threads*, hw_tensor x, hw_tensor factors, hw_tensor amax,
                                          hw_tensor values);
/* Round x * scale to either FP8 type, and saturate. x and values [rows, columns], scale float32 [1] */
HW_API const char* hw_to_float8(const hw_threads*, hw_tensor x, hw_tensor scale, hw_tensor values);

/* x [size], total float32 [1] */
HW_API const char* hw_sum_of_squares(const hw_threads*, hw_tensor x, hw_tensor total);

/* One step of AdamW. All are [size], the moments are float32, and each result may be its own input's memory.
 * schedule is float32 [3 or 4]: the learning rate, 1 / (1 - beta1^step), 1 / (1 - beta2^step), and any factor on
 * the gradient. */
HW_API const char* hw_adamw(const hw_threads*, hw_tensor weight, hw_tensor gradient, hw_tensor mean,
                            hw_tensor variance, hw_tensor schedule, hw_tensor new_weight, hw_tensor new_mean,
                            hw_tensor new_variance, double beta1, double beta2, double epsilon, double weight_decay);

#ifdef __cplusplus
}
#endif

#endif
