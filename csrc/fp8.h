// E4M3, the 8-bit float of FP8 weights, inputs and KV caches, in code for either back end.
#pragma once

#include <cmath>

#include "kernels.h"

namespace tandem {

constexpr float kMaxFp8 = 448;

// The nearest code, with ties to even. Anything larger becomes the largest, and so does a NaN.
HOST_DEVICE uint8_t round_to_fp8(float x) {
  const float size = fminf(fabsf(x), kMaxFp8);
  uint32_t bits;
  memcpy(&bits, &size, sizeof bits);
  const int code = size < 0x1p-6f ? static_cast<int>(rintf(size * 0x1p9f))
                                  : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return code | (std::signbit(x) ? 0x80 : 0);
}

HOST_DEVICE float fp8_to_float(uint8_t code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float size = exponent ? ldexpf(8 + mantissa, exponent - 10) : mantissa * 0x1p-9f;
  return code & 0x80 ? -size : size;
}

// The least power of two that brings `largest` down to kMaxFp8. With such a scale a value rounds
// alike whatever shares the scale with it, unless it is over 2^14 times smaller than `largest`.
HOST_DEVICE float fp8_scale(float largest) {
  int exponent;
  const float fraction = frexpf(fmaxf(largest, 0x1p-100f), &exponent);
  return ldexpf(1, exponent - (fraction > kMaxFp8 / 512 ? 8 : 9));
}

}  // namespace tandem
