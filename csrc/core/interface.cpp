// The C interface: check the arguments, then call the active instruction set's kernel.
#include <unordered_map>
#include <vector>

#include "core/arguments.h"
#include "core/kernels.h"

using namespace headway;

namespace {

// Multiply product(group, first row, rows) for each group, cut off at `rows`. Returns the rows that they cover.
template <class MakeProduct>
Index multiply_groups(const hw_threads* threads, const int32_t* sizes, Index groups, Index rows,
                      const MakeProduct& product, bool has_few_rows = false) {
  std::vector<Product> products;
  Index first = 0;
  for (Index group = 0; group < groups; ++group) {
    const Index count = std::clamp<Index>(sizes[group], 0, rows - first);
    products.push_back(product(group, first, count));
    first += count;
  }
  (has_few_rows ? active_kernels().multiply_few : active_kernels().multiply)(threads, products.data(), groups);
  return first;
}

void zero_from(const Matrix& matrix, Index row) {
  const Index bytes = (matrix.rows - row) * matrix.columns * size_of(matrix.type);
  if (bytes > 0) std::memset(matrix.at(row), 0, bytes);
}

// Bound each query's keys by causality, by the window, and by where its segment begins and ends.
std::vector<KeyRange> key_ranges(const Attention& a, const int32_t* offsets, Index window) {
  std::vector<KeyRange> ranges(a.batch * a.queries, KeyRange{0, 0});
  for (Index row = 0; row < a.batch; ++row) {
    std::unordered_map<int32_t, KeyRange> extents;
    for (int32_t key = 0; key < a.keys; ++key) {
      const int32_t segment = a.key_segments[row * a.keys + key];
      if (segment != 0) extents.try_emplace(segment, KeyRange{key, key}).first->second.last = key + 1;
    }
    for (Index query = 0; query < a.queries; ++query) {
      const auto extent = extents.find(a.query_segments[row * a.queries + query]);
      if (extent == extents.end()) continue;
      const Index end = offsets[row] + query + 1;
      const Index first = std::max<Index>(extent->second.first, window > 0 ? end - window : 0);
      const Index last = std::min<Index>(extent->second.last, end);
      if (first < last) ranges[row * a.queries + query] = {static_cast<int32_t>(first), static_cast<int32_t>(last)};
    }
  }
  return ranges;
}

Attention describe_attention(Arguments& check, hw_tensor query, hw_tensor key, hw_tensor value,
                             hw_tensor query_segments, hw_tensor key_segments, hw_tensor output,
                             hw_tensor log_sum_exp, double scale, double soft_cap) {
  Attention a{};
  a.query = check.compute(query, "bqhd");
  a.key = check.compute(key, "bkgd");
  a.value = check.compute(value, "bkgv");
  a.output = check.compute(output, "bqhv");
  a.log_sum_exp = check.floats(log_sum_exp, "bqh").at<float>(0);
  a.query_segments = check.integers(query_segments, "bq");
  a.key_segments = check.integers(key_segments, "bk");
  a.batch = check['b'], a.queries = check['q'], a.keys = check['k'], a.heads = check['h'], a.kv_heads = check['g'];
  a.scale = scale, a.soft_cap = soft_cap;
  require(a.heads > 0 && check['d'] > 0 && check['v'] > 0, "there are no heads, or they are empty");
  require(a.kv_heads > 0 && a.heads % a.kv_heads == 0, "the key heads do not divide the heads");
  return a;
}

Convolution describe_convolution(Arguments& check, hw_tensor x, hw_tensor kernel, hw_tensor segments) {
  const Convolution c{check.compute(x, "blc"), check.floats(kernel, "tc"), check.integers(segments, "bl"), check['l']};
  require(c.length > 0 && c.kernel.rows > 0, "there are no tokens or no taps");
  return c;
}

DeltaRule describe_delta_rule(Arguments& check, hw_tensor mixed, hw_tensor rate, hw_tensor decay, hw_tensor memory) {
  DeltaRule r{};
  r.mixed = check.compute(mixed, "blc"), r.memory = check.floats(memory, "bhkv");
  r.rate = check.floats(rate, "blh").at<float>(0), r.decay = check.floats(decay, "blh").at<float>(0);
  r.batch = check['b'], r.length = check['l'], r.heads = check['h'], r.key_size = check['k'], r.value_size = check['v'];
  require(r.heads > 0 && r.key_size > 0 && r.value_size > 0, "there are no heads, or they are empty");
  const Index both = check['c'] - r.heads * r.value_size;
  r.key_heads = both / (2 * r.key_size);
  require(r.key_heads > 0 && both % (2 * r.key_size) == 0, "the channels are not whole queries, keys and values");
  require(r.heads % r.key_heads == 0, "the key heads do not divide the heads");
  return r;
}

// A row for each token, with all its heads' values.
Matrix by_token(const Matrix& by_head, Index heads) {
  return {by_head.data, by_head.type, by_head.rows / heads, heads * by_head.columns, heads * by_head.columns};
}

const char* gated(const hw_threads* threads, hw_tensor gate, hw_tensor up, hw_tensor y, Gate form) {
  return guarded([&] {
    Arguments check;
    active_kernels().gated(threads, check.compute(gate, "rc"), check.compute(up, "rc"), check.compute(y, "rc"), form);
  });
}

const char* gated_gradient(const hw_threads* threads, hw_tensor gate, hw_tensor up, hw_tensor d_y, hw_tensor d_gate,
                           hw_tensor d_up, Gate form) {
  return guarded([&] {
    Arguments check;
    active_kernels().gated_gradient(threads, check.compute(gate, "rc"), check.compute(up, "rc"),
                                    check.compute(d_y, "rc"), check.compute(d_gate, "rc"), check.compute(d_up, "rc"),
                                    form);
  });
}

GatedRows describe_gated_rows(Arguments& check, hw_tensor gate, hw_tensor up, hw_tensor shares, float linear,
                              float cubic) {
  return {check.compute(gate, "rc"), check.compute(up, "rc"), check.floats(shares, "r").at<float>(0), {linear, cubic}};
}

}  // namespace

int32_t hw_interface_version(void) { return HW_INTERFACE_VERSION; }

const char* hw_linear(const hw_threads* threads, hw_tensor x, hw_tensor weight, hw_tensor sizes, hw_tensor y) {
  return guarded([&] {
    Arguments check;
    const Matrix in = check.compute(x, "ri"), out = check.compute(y, "ro"), weights = check.weight(weight, "goi");
    const auto product = [&](Index group, Index first, Index rows) {
      const Matrix own = weights.take_rows(group * out.columns, out.columns);
      return Product{in.take_rows(first, rows), own, out.take_rows(first, rows), in.type};
    };
    const int32_t* const group_sizes = check.integers(sizes, "g");
    zero_from(out, multiply_groups(threads, group_sizes, check['g'], in.rows, product, in.rows <= kFewRows));
  });
}

const char* hw_linear_input_gradient(const hw_threads* threads, hw_tensor d_y, hw_tensor weight, hw_tensor sizes,
                                     hw_tensor d_x) {
  return guarded([&] {
    Arguments check;
    const Matrix in = check.compute(d_y, "ro"), out = check.compute(d_x, "ri"), weights = check.weight(weight, "goi");
    const auto product = [&](Index group, Index first, Index rows) {
      const Matrix own = weights.take_rows(group * in.columns, in.columns);
      return Product{in.take_rows(first, rows), own.transposed(), out.take_rows(first, rows), in.type};
    };
    zero_from(out, multiply_groups(threads, check.integers(sizes, "g"), check['g'], in.rows, product));
  });
}

const char* hw_linear_weight_gradient(const hw_threads* threads, hw_tensor d_y, hw_tensor x, hw_tensor sizes,
                                      hw_tensor d_weight) {
  return guarded([&] {
    Arguments check;
    const Matrix left = check.compute(d_y, "ro"), right = check.compute(x, "ri"), out = check.weight(d_weight, "goi");
    const auto product = [&](Index group, Index first, Index rows) {
      return Product{left.take_rows(first, rows).transposed(), right.take_rows(first, rows).transposed(),
                     out.take_rows(group * left.columns, left.columns), left.type};
    };
    multiply_groups(threads, check.integers(sizes, "g"), check['g'], left.rows, product);
  });
}

const char* hw_int8_product(const hw_threads* threads, hw_tensor left, hw_tensor right, hw_tensor row_scales,
                            hw_tensor column_scales, hw_tensor result, int64_t transposed) {
  return guarded([&] {
    Arguments check;
    Int8Product p{};
    p.left = check.of_type(HW_INT8, left, "rk");
    p.right = transposed ? check.of_type(HW_INT8, right, "kc").transposed() : check.of_type(HW_INT8, right, "ck");
    p.result = check.compute(result, "rc");
    p.row_scales = check.floats(row_scales, "r").at<float>(0);
    p.column_scales = check.optional_floats(column_scales, 'c');
    require(check['k'] <= 1 << 17, "the sums might overflow");
    require(hw_has_int8_product(), "this instruction set has no int8 product");
    active_kernels().multiply_int8(threads, p);
  });
}

const char* hw_attention(const hw_threads* threads, hw_tensor query, hw_tensor key, hw_tensor value,
                         hw_tensor query_segments, hw_tensor key_segments, hw_tensor offsets, hw_tensor output,
                         hw_tensor log_sum_exp, double scale, int64_t window, double soft_cap) {
  return guarded([&] {
    Arguments check;
    Attention a = describe_attention(check, query, key, value, query_segments, key_segments, output, log_sum_exp, scale,
                                     soft_cap);
    const std::vector<KeyRange> ranges = key_ranges(a, check.integers(offsets, "b"), window);
    a.ranges = ranges.data();
    active_kernels().attention(threads, a);
  });
}

const char* hw_attention_gradient(const hw_threads* threads, hw_tensor query, hw_tensor key, hw_tensor value,
                                  hw_tensor query_segments, hw_tensor key_segments, hw_tensor offsets,
                                  hw_tensor output, hw_tensor log_sum_exp, hw_tensor d_output,
                                  hw_tensor d_log_sum_exp, hw_tensor d_query, hw_tensor d_key, hw_tensor d_value,
                                  hw_tensor workspace, double scale, int64_t window, double soft_cap) {
  return guarded([&] {
    Arguments check;
    Attention a = describe_attention(check, query, key, value, query_segments, key_segments, output, log_sum_exp, scale,
                                     soft_cap);
    const std::vector<KeyRange> ranges = key_ranges(a, check.integers(offsets, "b"), window);
    a.ranges = ranges.data();

    AttentionGradient g{};
    g.d_output = check.compute(d_output, "bqhv");
    g.d_query = check.compute(d_query, "bqhd");
    g.d_key = check.compute(d_key, "bkgd");
    g.d_value = check.compute(d_value, "bkgv");
    g.d_log_sum_exp = check.floats(d_log_sum_exp, "bqh").at<float>(0);
    g.workspace = check.floats(workspace, "bgpkw");
    g.parts = check['p'];
    const Index width = round_up(check['d'], kWorkspacePadding) + round_up(check['v'], kWorkspacePadding);
    require(g.parts > 0 && check['w'] == width, "the workspace has the wrong shape");
    active_kernels().attention_gradient(threads, a, g);
  });
}

const char* hw_head_loss(const hw_threads* threads, hw_tensor hidden, hw_tensor head, hw_tensor targets,
                         hw_tensor weights, hw_tensor losses, hw_tensor d_hidden, hw_tensor d_head,
                         hw_tensor workspace, double scale, double soft_cap) {
  return guarded([&] {
    Arguments check;
    HeadLoss h{};
    h.hidden = check.compute(hidden, "te");
    h.head = check.weight(head, "ve");
    h.targets = check.integers(targets, "t");
    h.weights = check.floats(weights, "t").at<float>(0);
    h.losses = check.floats(losses, "t").at<float>(0);
    h.d_hidden = check.floats(d_hidden, "ae");
    h.d_head = check.floats(d_head, "be");
    h.workspace = check.floats(workspace, "cw");
    h.scale = scale, h.soft_cap = soft_cap;
    require(check['v'] > 0 && check['e'] > 0, "the head is empty");
    require(check['a'] == 0 || check['a'] == check['t'], "the gradient of hidden has the wrong shape");
    require(check['b'] == 0 || check['b'] == check['v'], "the gradient of the head has the wrong shape");
    require(check['c'] > 0 && check['w'] >= check['v'], "the workspace is too small");
    active_kernels().head_loss(threads, h);
  });
}

const char* hw_norm(const hw_threads* threads, hw_tensor x, hw_tensor residual, hw_tensor scale, hw_tensor bias,
                    hw_tensor y, hw_tensor total, hw_tensor inverse_scale, double epsilon, int64_t centered) {
  return guarded([&] {
    Arguments check;
    Norm n{};
    n.x = check.compute(x, "re");
    n.residual = check.compute(residual, "ae");
    n.total = check.compute(total, "ae");
    n.y = y.type == HW_INT8 ? check.of_type(HW_INT8, y, "re") : check.compute(y, "re");
    n.scale = check.floats(scale, "e").at<float>(0);
    n.bias = check.optional_floats(bias, 'e');
    n.inverse_scale = check.floats(inverse_scale, y.type == HW_INT8 ? "r" : "b").at<float>(0);
    n.form = {static_cast<float>(epsilon), centered != 0};
    check.has('a', 'r');
    require(check['e'] > 0, "the rows are empty");
    active_kernels().norm(threads, n);
  });
}

const char* hw_norm_gradient(const hw_threads* threads, hw_tensor total, hw_tensor scale, hw_tensor d_y,
                             hw_tensor d_total, hw_tensor d_x, hw_tensor d_scale, hw_tensor d_bias, double epsilon,
                             int64_t centered) {
  return guarded([&] {
    Arguments check;
    NormGradient g{};
    g.x = check.compute(total, "re");
    g.scale = check.floats(scale, "e").at<float>(0);
    g.d_y = check.compute(d_y, "re");
    g.d_total = check.compute(d_total, "ae");
    g.d_x = check.compute(d_x, "re");
    g.d_scale = check.floats(d_scale, "pe");
    g.d_bias = check.floats(d_bias, "be");
    g.form = {static_cast<float>(epsilon), centered != 0};
    check.has('a', 'r'), check.has('b', 'p');
    require(check['p'] > 0, "the gradient of the scale has no parts");
    active_kernels().norm_gradient(threads, g);
  });
}

const char* hw_gated(const hw_threads* threads, hw_tensor gate, hw_tensor up, hw_tensor y, double linear,
                     double cubic) {
  return gated(threads, gate, up, y, {static_cast<float>(linear), static_cast<float>(cubic)});
}

const char* hw_gated_gradient(const hw_threads* threads, hw_tensor gate, hw_tensor up, hw_tensor d_y,
                              hw_tensor d_gate, hw_tensor d_up, double linear, double cubic) {
  return gated_gradient(threads, gate, up, d_y, d_gate, d_up, {static_cast<float>(linear), static_cast<float>(cubic)});
}

const char* hw_gated_gelu(const hw_threads* threads, hw_tensor gate, hw_tensor up, hw_tensor y) {
  return gated(threads, gate, up, y, {0, 0, true});
}

const char* hw_gated_gelu_gradient(const hw_threads* threads, hw_tensor gate, hw_tensor up, hw_tensor d_y,
                                   hw_tensor d_gate, hw_tensor d_up) {
  return gated_gradient(threads, gate, up, d_y, d_gate, d_up, {0, 0, true});
}

const char* hw_gated_rows(const hw_threads* threads, hw_tensor gate, hw_tensor up, hw_tensor shares, hw_tensor y,
                          double linear, double cubic) {
  return guarded([&] {
    Arguments check;
    const GatedRows in = describe_gated_rows(check, gate, up, shares, linear, cubic);
    active_kernels().gated_rows(threads, in, check.compute(y, "rc"));
  });
}

const char* hw_gated_rows_gradient(const hw_threads* threads, hw_tensor gate, hw_tensor up, hw_tensor shares,
                                   hw_tensor d_y, hw_tensor d_gate, hw_tensor d_up, hw_tensor d_shares, double linear,
                                   double cubic) {
  return guarded([&] {
    Arguments check;
    const GatedRows in = describe_gated_rows(check, gate, up, shares, linear, cubic);
    active_kernels().gated_rows_gradient(threads, in, check.compute(d_y, "rc"), check.compute(d_gate, "rc"),
                                         check.compute(d_up, "rc"), check.floats(d_shares, "r").at<float>(0));
  });
}

const char* hw_sum_rows(const hw_threads* threads, hw_tensor x, hw_tensor places, hw_tensor y) {
  return guarded([&] {
    Arguments check;
    const Matrix in = check.compute(x, "rc"), out = check.compute(y, "sc");
    const int32_t* const rows = check.integers(places, "st");
    active_kernels().sum_rows(threads, in, rows, check['t'], out);
  });
}

const char* hw_rope(const hw_threads* threads, hw_tensor x, hw_tensor cos, hw_tensor sin, hw_tensor y,
                    double direction) {
  return guarded([&] {
    Arguments check;
    const Matrix in = check.compute(x, "thd"), cosines = check.floats(cos, "ta");
    require(2 * check['a'] <= check['d'], "there are more angles than pairs of features");
    active_kernels().rope(threads, in, cosines, check.floats(sin, "ta"), check.compute(y, "thd"), direction);
  });
}

const char* hw_convolve(const hw_threads* threads, hw_tensor x, hw_tensor kernel, hw_tensor segments, hw_tensor y) {
  return guarded([&] {
    Arguments check;
    active_kernels().convolve(threads, describe_convolution(check, x, kernel, segments), check.compute(y, "blc"));
  });
}

const char* hw_convolve_gradient(const hw_threads* threads, hw_tensor x, hw_tensor kernel, hw_tensor segments,
                                 hw_tensor d_y, hw_tensor d_x, hw_tensor d_kernel) {
  return guarded([&] {
    Arguments check;
    active_kernels().convolve_gradient(threads, describe_convolution(check, x, kernel, segments),
                                       check.compute(d_y, "blc"), check.compute(d_x, "blc"),
                                       check.floats(d_kernel, "btc"));
  });
}

const char* hw_delta_rule(const hw_threads* threads, hw_tensor mixed, hw_tensor rate, hw_tensor decay, hw_tensor memory,
                          hw_tensor output, hw_tensor last_memory) {
  return guarded([&] {
    Arguments check;
    const DeltaRule rule = describe_delta_rule(check, mixed, rate, decay, memory);
    active_kernels().delta_rule(threads, rule, by_token(check.compute(output, "blhv"), rule.heads),
                                check.floats(last_memory, "bhkv"));
  });
}

const char* hw_delta_rule_gradient(const hw_threads* threads, hw_tensor mixed, hw_tensor rate, hw_tensor decay,
                                   hw_tensor memory, hw_tensor d_output, hw_tensor d_last_memory, hw_tensor d_mixed,
                                   hw_tensor d_rate, hw_tensor d_decay, hw_tensor d_memory) {
  return guarded([&] {
    Arguments check;
    const DeltaRule rule = describe_delta_rule(check, mixed, rate, decay, memory);
    const DeltaRuleGradient gradient{by_token(check.compute(d_output, "blhv"), rule.heads),
                                     check.floats(d_last_memory, "bhkv"),
                                     check.compute(d_mixed, "blc"),
                                     check.floats(d_memory, "bhkv"),
                                     check.floats(d_rate, "blh").at<float>(0),
                                     check.floats(d_decay, "blh").at<float>(0)};
    active_kernels().delta_rule_gradient(threads, rule, gradient);
  });
}

const char* hw_softmax(const hw_threads* threads, hw_tensor x, hw_tensor mask, hw_tensor y, double scale,
                       int64_t causal) {
  return guarded([&] {
    Arguments check;
    Softmax s{};
    s.x = check.compute(x, "bhqk");
    s.y = check.compute(y, "bhqk");
    s.heads = check['h'], s.queries = check['q'], s.scale = scale, s.causal = causal;
    const Matrix kept = check.of_type(HW_BOOL, mask, "lmnk");
    if (mask.shape[0] > 0) {
      s.mask = kept.at<uint8_t>(0);
      for (Index axis = 2, stride = check['k']; axis >= 0; stride *= mask.shape[axis--]) {
        require(mask.shape[axis] == 1 || mask.shape[axis] == x.shape[axis], "the mask does not broadcast");
        s.mask_strides[axis] = mask.shape[axis] == 1 ? 0 : stride;
      }
    }
    active_kernels().softmax(threads, s);
  });
}

const char* hw_softmax_gradient(const hw_threads* threads, hw_tensor y, hw_tensor d_y, hw_tensor d_x, double scale) {
  return guarded([&] {
    Arguments check;
    active_kernels().softmax_gradient(threads, check.compute(y, "rk"), check.compute(d_y, "rk"),
                                      check.compute(d_x, "rk"), scale);
  });
}

const char* hw_quantize(const hw_threads* threads, hw_tensor x, hw_tensor factors, hw_tensor values,
                        hw_tensor inverse_scale) {
  return guarded([&] {
    Arguments check;
    const Matrix in = check.compute(x, "rc");
    active_kernels().quantize(threads, in, check.optional_floats(factors, 'c'), check.of_type(HW_INT8, values, "rc"),
                              check.floats(inverse_scale, "r").at<float>(0));
  });
}

const char* hw_largest_in_columns(const hw_threads* threads, hw_tensor x, hw_tensor factors, hw_tensor amax) {
  return guarded([&] {
    Arguments check;
    const Matrix in = check.compute(x, "rc"), parts = check.floats(amax, "pc");
    require(parts.rows > 0, "amax has no parts");
    active_kernels().largest_in_columns(threads, in, check.optional_floats(factors, 'r'), parts);
  });
}

const char* hw_quantize_transposed(const hw_threads* threads, hw_tensor x, hw_tensor factors, hw_tensor amax,
                                   hw_tensor values) {
  return guarded([&] {
    Arguments check;
    const Matrix in = check.compute(x, "rc");
    active_kernels().quantize_transposed(threads, in, check.optional_floats(factors, 'r'),
                                         check.floats(amax, "c").at<float>(0), check.of_type(HW_INT8, values, "cr"));
  });
}

const char* hw_to_float8(const hw_threads* threads, hw_tensor x, hw_tensor scale, hw_tensor values) {
  return guarded([&] {
    Arguments check;
    const Matrix in = check.compute(x, "rc"), factor = check.floats(scale, "s");
    const Matrix out = check.of_type(values.type == HW_FLOAT8_E5M2 ? HW_FLOAT8_E5M2 : HW_FLOAT8_E4M3, values, "rc");
    require(check['s'] == 1, "there must be one scale");
    active_kernels().to_float8(threads, in, *factor.at<float>(0), out);
  });
}

const char* hw_sum_of_squares(const hw_threads* threads, hw_tensor x, hw_tensor total) {
  return guarded([&] {
    Arguments check;
    const Matrix in = check.compute(x, "n"), out = check.floats(total, "t");
    require(check['t'] == 1, "there must be one total");
    *out.at<float>(0) = active_kernels().sum_of_squares(threads, in);
  });
}

const char* hw_adamw(const hw_threads* threads, hw_tensor weight, hw_tensor gradient, hw_tensor mean,
                     hw_tensor variance, hw_tensor schedule, hw_tensor new_weight, hw_tensor new_mean,
                     hw_tensor new_variance, double beta1, double beta2, double epsilon, double weight_decay) {
  return guarded([&] {
    Arguments check;
    AdamW a{};
    a.weight = check.compute(weight, "n");
    a.new_weight = check.compute(new_weight, "n");
    a.gradient = check.weight(gradient, "n");
    a.mean = check.floats(mean, "n").at<float>(0);
    a.variance = check.floats(variance, "n").at<float>(0);
    a.new_mean = check.floats(new_mean, "n").at<float>(0);
    a.new_variance = check.floats(new_variance, "n").at<float>(0);
    const float* const scheduled = check.floats(schedule, "s").at<float>(0);
    require(check['s'] == 3 || check['s'] == 4, "the schedule must have three or four numbers");
    a.gradient_scale = check['s'] == 4 ? scheduled[3] : 1;
    a.learning_rate = scheduled[0], a.correction1 = scheduled[1], a.correction2 = scheduled[2];
    a.beta1 = beta1, a.beta2 = beta2, a.rest1 = 1 - beta1, a.rest2 = 1 - beta2;
    a.epsilon = epsilon, a.weight_decay = weight_decay;
    active_kernels().adamw(threads, a);
  });
}
