// What lies around the experts' products: moving rows between tokens and experts, and the gate with each row's share.
#pragma once

#include "kernels/elementwise.h"

namespace headway::HW_TARGET {

inline void sum_rows(const hw_threads* threads, Matrix x, const int32_t* places, Index terms, Matrix y) {
  with_type(x.type, [&](auto type) {
    using T = decltype(type);
    parallel_rows(threads, y.rows, terms * y.columns, [&](Index first, Index last) {
      Scratch scratch;
      const T** const sources = scratch.take<const T*>(terms);
      const RowWriter<T> rows(y, scratch);
      for (Index row = first; row < last; ++row) {
        Index count = 0;
        for (const int32_t* place = places + row * terms; place < places + (row + 1) * terms; ++place) {
          if (*place >= 0 && *place < x.rows) sources[count++] = x.at<T>(*place);
        }
        T* const out = rows.begin(row);
        along(y.columns, [&](Index i, Index left) HW_BODY {
          Floats sum{};
          for (Index term = 0; term < count; ++term) sum += load(sources[term] + i, left);
          store(out + i, sum, left);
        });
        rows.end(row);
      }
    });
  });
}

inline void gated_rows(const hw_threads* threads, const GatedRows& in, Matrix y) {
  with_type(y.type, [&](auto type) {
    using T = decltype(type);
    parallel_rows(threads, y.rows, y.columns, [&](Index first, Index last) {
      for (Index row = first; row < last; ++row) {
        const T *const gates = in.gate.at<T>(row), *const ups = in.up.at<T>(row);
        T* const out = y.at<T>(row);
        along(y.columns, [=, share = in.shares[row], form = in.form](Index i, Index left) HW_BODY {
          const Floats x = load(gates + i, left);
          store(out + i, x * opening(x, form).value * load(ups + i, left) * share, left);
        });
      }
    });
  });
}

inline void gated_rows_gradient(const hw_threads* threads, const GatedRows& in, Matrix d_y, Matrix d_gate, Matrix d_up,
                                float* d_shares) {
  with_type(d_y.type, [&](auto type) {
    using T = decltype(type);
    parallel_rows(threads, d_y.rows, d_y.columns, [&](Index first, Index last) {
      for (Index row = first; row < last; ++row) {
        const T *const gates = in.gate.at<T>(row), *const ups = in.up.at<T>(row), *const d_out = d_y.at<T>(row);
        T *const d_gates = d_gate.at<T>(row), *const d_ups = d_up.at<T>(row);
        d_shares[row] = sum_over(d_y.columns, [=, share = in.shares[row], form = in.form](Index i, Index left) HW_BODY {
          const Floats x = load(gates + i, left), other = load(ups + i, left), gradient = load(d_out + i, left);
          const Opening open = opening(x, form);
          store(d_gates + i, gradient * share * other * (open.value + x * open.slope), left);
          store(d_ups + i, gradient * share * x * open.value, left);
          return gradient * x * open.value * other;
        });
      }
    });
  });
}

}  // namespace headway::HW_TARGET
