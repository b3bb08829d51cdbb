// Compiled once for each instruction set. HW_TABLE names the result, and HW_TARGET keeps the builds' code apart.
#include "core/kernels.h"

#include "kernels/adamw.h"
#include "kernels/attention.h"
#include "kernels/attention_gradient.h"
#include "kernels/convolve.h"
#include "kernels/delta_rule.h"
#include "kernels/elementwise.h"
#include "kernels/experts.h"
#include "kernels/head_loss.h"
#include "kernels/multiply.h"
#include "kernels/multiply_few.h"
#include "kernels/multiply_int8.h"
#include "kernels/norm.h"
#include "kernels/quantize.h"
#include "kernels/softmax.h"

namespace headway {

using namespace HW_TARGET;

extern const Kernels HW_TABLE = {
    multiply, multiply_few, multiply_int8, attention, attention_gradient, head_loss,
    norm, norm_gradient, gated, gated_gradient, rope, sum_rows, gated_rows, gated_rows_gradient,
    convolve, convolve_gradient, delta::forward, delta::backward, softmax, softmax_gradient,
    quantize, largest_in_columns, quantize_transposed, to_float8, sum_of_squares, adamw,
};

}  // namespace headway
