// Copies a trainer's tensor on the device into a weight, and notices values that are not finite.
#pragma once

#include "quant_gemm.h"

namespace tandem {

enum class FloatType { kBf16, kFloat16, kFloat32 };  // mirrors ops.kernels.FloatType

HOST_DEVICE float float16_value(uint16_t half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  const float magnitude = exponent == 31 ? NAN
                          : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                         : ldexpf(fraction, -24);
  return half >> 15 ? -magnitude : magnitude;
}

struct CastWeight {
  static constexpr int kSpan = 4096;  // the columns that a thread group takes

  const void* source;
  FloatType type;
  int64_t row_stride, column_stride;  // in values
  Bf16* out;                          // [rows, columns]
  int columns;
  float* has_non_finite;  // [1]: it becomes 1, or stays as it is

  HOST_DEVICE int spans() const { return ceil_div(columns, kSpan); }

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int index) const {
    const int64_t row = index / spans();
    const int first = index % spans() * kSpan;
    bool is_finite = true;
    for (int c = first + threads.rank; c < min_int(first + kSpan, columns); c += threads.size) {
      const Bf16 value = out[row * columns + c] = read(row * row_stride + c * column_stride);
      is_finite &= (value.bits & 0x7f80) != 0x7f80;
    }
    if (!is_finite) threads.atomic_store(has_non_finite, 1);
  }

  HOST_DEVICE Bf16 read(int64_t at) const {
    if (type == FloatType::kFloat32) return round_to_bf16(static_cast<const float*>(source)[at]);
    const uint16_t bits = static_cast<const uint16_t*>(source)[at];
    return type == FloatType::kBf16 ? Bf16{bits} : round_to_bf16(float16_value(bits));
  }
};

void cast_weight(const CastWeight& op, int rows);

}  // namespace tandem
