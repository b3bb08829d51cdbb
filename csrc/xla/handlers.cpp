// XLA's foreign function interface to the C kernels. A kernel's tensors are the call's operands and then its
// results, in order; its numbers come from the attribute "options".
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

template <class... Parameters>
ffi::Error invoke(const char* (*kernel)(const hw_threads*, Parameters...), ffi::ThreadPool& pool, Call call) {
  constexpr size_t kTensors = (std::is_same_v<Parameters, hw_tensor> + ...);
  if (call.operands.size() + call.results.size() != kTensors ||
      call.options.size() != sizeof...(Parameters) - kTensors) {
    return ffi::Error::InvalidArgument("the kernel got the wrong number of arguments");
  }
  const hw_threads threads{static_cast<int32_t>(pool.num_threads()), &pool, schedule, nullptr};
  // Braces evaluate from left to right.
  const std::tuple<const hw_threads*, Parameters...> arguments{&threads, call.next<Parameters>()...};
  const char* const complaint = std::apply(kernel, arguments);
  return complaint ? ffi::Error::InvalidArgument(complaint) : ffi::Error::Success();
}

template <auto kKernel>
ffi::Error handle(ffi::ThreadPool pool, Options options, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  return invoke(kKernel, pool, {operands, results, options});
}

auto binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<Options>("options").RemainingArgs().RemainingRets();
}

}  // namespace

#define HW_HANDLER(name)                                                       \
  extern "C" HW_API XLA_FFI_Error* hw_xla_##name(XLA_FFI_CallFrame* frame) {   \
    static auto* const handler = binding().To(&handle<hw_##name>).release();   \
    return handler->Call(frame);                                               \
  }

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
