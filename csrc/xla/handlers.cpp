// XLA's foreign function interface to the C kernels. A kernel's tensors are the call's operands and then its
// results, in order; its numbers come from the attribute "options".
#include <algorithm>
#include <atomic>
#include <tuple>
#include <type_traits>

#include "headway.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using Options = ffi::Span<const double>;

hw_type as_type(ffi::DataType type) {
  switch (type) {
    case ffi::F32: return HW_FLOAT32;
    case ffi::BF16: return HW_BFLOAT16;
    case ffi::S32: return HW_INT32;
    case ffi::S8: return HW_INT8;
    case ffi::PRED: return HW_BOOL;
    case ffi::F8E4M3FN: return HW_FLOAT8_E4M3;
    case ffi::F8E5M2: return HW_FLOAT8_E5M2;
    default: return HW_UNSUPPORTED;
  }
}

hw_tensor as_tensor(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {buffer.untyped_data(), as_type(buffer.element_type()), static_cast<int32_t>(shape.size()), shape.begin()};
}

// Hands out a call's arguments in the order of the kernel's parameters.
struct Call {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  Options options;
  size_t tensor = 0, option = 0;

  template <class Parameter>
  Parameter next() {
    if constexpr (std::is_same_v<Parameter, hw_tensor>) {
      const size_t index = tensor++;
      if (index < operands.size()) return as_tensor(*operands.get<ffi::AnyBuffer>(index));
      return as_tensor(**results.get<ffi::AnyBuffer>(index - operands.size()));
    } else {
      return static_cast<Parameter>(options[option++]);
    }
  }
};

// While every thread of XLA's pool runs a device, no helper starts, and they pile up. A thread's queue holds 1,024.
// Past that the pool runs new tasks in place, and XLA's own matrix product then gives wrong numbers.
constexpr int kMostWaitingHelpers = 512;
std::atomic<int> waiting_helpers{0};

void schedule(void* pool, void (*job)(void*), void* argument) {
  if (waiting_helpers >= kMostWaitingHelpers) return job(argument);
  ++waiting_helpers;
  static_cast<ffi::ThreadPool*>(pool)->Schedule([=] {
    --waiting_helpers;
    job(argument);
  });
}

hw_threads threads_of(ffi::ThreadPool& pool) {
  return {static_cast<int32_t>(pool.num_threads()), &pool, schedule, nullptr};
}

ffi::Error as_error(const char* complaint) {
  return complaint ? ffi::Error::InvalidArgument(complaint) : ffi::Error::Success();
}

constexpr const char* kWrongCount = "the kernel got the wrong number of arguments";

template <class... Parameters>
ffi::Error invoke(const char* (*kernel)(const hw_threads*, Parameters...), ffi::ThreadPool& pool, Call call) {
  constexpr size_t kTensors = (std::is_same_v<Parameters, hw_tensor> + ...);
  if (call.operands.size() + call.results.size() != kTensors ||
      call.options.size() != sizeof...(Parameters) - kTensors) {
    return as_error(kWrongCount);
  }
  const hw_threads threads = threads_of(pool);
  // Braces evaluate from left to right.
  const std::tuple<const hw_threads*, Parameters...> arguments{&threads, call.next<Parameters>()...};
  return as_error(std::apply(kernel, arguments));
}

template <auto kKernel>
ffi::Error handle(ffi::ThreadPool pool, Options options, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  return invoke(kKernel, pool, {operands, results, options});
}

// The optimiser's two kernels take their gradients in any number of pieces, of any shape. XLA would copy an array to
// join it to others, and also to flatten one that is updated in place.
constexpr int64_t kLongestVector = 1 << 30;

// `size` elements from `first` on, as a vector whose shape is `size` itself.
hw_tensor stretch(const ffi::AnyBuffer& buffer, int64_t first, const int64_t& size) {
  char* const start = static_cast<char*>(buffer.untyped_data()) + first * ffi::ByteWidth(buffer.element_type());
  return {start, as_type(buffer.element_type()), 1, &size};
}

// Call body(vector, the elements before it) along the operands from `first` on, until one complains.
template <class Body>
ffi::Error along_pieces(ffi::RemainingArgs operands, size_t first, const Body& body) {
  int64_t before = 0;
  for (size_t index = first; index < operands.size(); ++index) {
    const ffi::AnyBuffer piece = *operands.get<ffi::AnyBuffer>(index);
    const int64_t count = piece.element_count();
    for (int64_t done = 0; done < count; done += kLongestVector) {
      const int64_t size = std::min(kLongestVector, count - done);
      if (const char* complaint = body(stretch(piece, done, size), before + done)) return as_error(complaint);
    }
    before += count;
  }
  return ffi::Error::Success();
}

// From the pieces to one float32 number.
ffi::Error sum_of_squares(ffi::ThreadPool pool, Options, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  auto result = results.get<ffi::BufferR0<ffi::F32>>(0);
  if (!result) return result.error();
  const hw_threads threads = threads_of(pool);
  const int64_t one = 1;
  float& total = *(*result)->typed_data() = 0;
  return along_pieces(operands, 0, [&](hw_tensor piece, int64_t) {
    float own = 0;
    const char* const complaint = hw_sum_of_squares(&threads, piece, {&own, HW_FLOAT32, 1, &one});
    total += own;
    return complaint;
  });
}

// From the weight, both moments, the schedule and the gradient's pieces, to the next weight and moments.
ffi::Error adamw(ffi::ThreadPool pool, Options options, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  constexpr size_t kFirstPiece = 4;
  if (operands.size() <= kFirstPiece || results.size() != 3 || options.size() != 4) return as_error(kWrongCount);
  const auto in = [&](size_t index) { return *operands.get<ffi::AnyBuffer>(index); };
  const auto out = [&](size_t index) { return **results.get<ffi::AnyBuffer>(index); };
  size_t size = 0;
  for (size_t index = kFirstPiece; index < operands.size(); ++index) size += in(index).element_count();
  for (size_t index = 0; index < results.size(); ++index) {
    if (in(index).element_count() != size || out(index).element_count() != size) {
      return as_error("the tensors' shapes do not agree");
    }
  }
  const hw_threads threads = threads_of(pool);
  return along_pieces(operands, kFirstPiece, [&](hw_tensor gradient, int64_t first) {
    const auto own = [&](const ffi::AnyBuffer& whole) { return stretch(whole, first, *gradient.shape); };
    return hw_adamw(&threads, own(in(0)), gradient, own(in(1)), own(in(2)), as_tensor(in(3)), own(out(0)), own(out(1)),
                    own(out(2)), options[0], options[1], options[2], options[3]);
  });
}

auto binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<Options>("options").RemainingArgs().RemainingRets();
}

}  // namespace

#define HW_BIND(name, function)                                              \
  extern "C" HW_API XLA_FFI_Error* hw_xla_##name(XLA_FFI_CallFrame* frame) { \
    static auto* const handler = binding().To(&function).release();          \
    return handler->Call(frame);                                             \
  }
#define HW_HANDLER(name) HW_BIND(name, handle<hw_##name>)

HW_HANDLER(linear)
HW_HANDLER(linear_input_gradient)
HW_HANDLER(linear_weight_gradient)
HW_HANDLER(attention)
HW_HANDLER(attention_gradient)
HW_HANDLER(head_loss)
HW_HANDLER(gated)
HW_HANDLER(gated_gradient)
HW_HANDLER(gated_gelu)
HW_HANDLER(gated_gelu_gradient)
HW_HANDLER(rope)
HW_HANDLER(sum_rows)
HW_HANDLER(gated_rows)
HW_HANDLER(gated_rows_gradient)
HW_HANDLER(convolve)
HW_HANDLER(convolve_gradient)
HW_HANDLER(delta_rule)
HW_HANDLER(delta_rule_gradient)
HW_HANDLER(norm)
HW_HANDLER(norm_gradient)
HW_HANDLER(softmax)
HW_HANDLER(softmax_gradient)
HW_HANDLER(quantize)
HW_HANDLER(largest_in_columns)
HW_HANDLER(quantize_transposed)
HW_HANDLER(to_float8)
HW_HANDLER(int8_product)
HW_HANDLER(adamw)
HW_BIND(sum_of_squares, sum_of_squares)
HW_BIND(adamw_in_pieces, adamw)
