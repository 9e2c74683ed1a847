// Rounds a bfloat16 matrix to codes and scales, for --quantization. Written once for both back
// ends, which give the same bits.
#pragma once

#include "fp8.h"
#include "quant_gemm.h"

namespace tandem {

// A thread group takes one row.
struct RoundWeight {
  const Bf16* weight;  // [rows, columns]
  int columns;
  QuantFormat format;  // integers, or kFp8 without groups
  PlainWeight out;     // integers have no row scales

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t row) const {
    if (!format.is_integer()) return round_fp8(threads, row);
    for (int group = threads.rank; group < format.groups(columns); group += threads.size) {
      round_integers(row, group);
    }
  }

  template <class ThreadGroup>
  HOST_DEVICE void round_fp8(const ThreadGroup& threads, int64_t row) const {
    const Bf16* own = weight + row * columns;
    float largest = 0;
    for (int i = threads.rank; i < columns; i += threads.size) {
      largest = fmaxf(largest, fabsf(to_float(own[i])));
    }
    const float scale =
        fp8_scale(threads.reduce(largest, [](float a, float b) { return fmaxf(a, b); }));
    if (threads.rank == 0) out.row_scales[row] = scale;
    for (int i = threads.rank; i < columns; i += threads.size) {
      static_cast<uint8_t*>(out.codes)[row * columns + i] = round_to_fp8(to_float(own[i]) / scale);
    }
  }

  HOST_DEVICE void round_integers(int64_t row, int group) const {
    const int first = group * format.group_size, half = format.element == Element::kInt4 ? 8 : 128;
    const int size = columns - first < format.group_size ? columns - first : format.group_size;
    const Bf16* own = weight + row * columns + first;
    float extreme = 0;
    for (int i = 0; i < size; ++i) {
      if (fabsf(to_float(own[i])) > fabsf(extreme)) extreme = to_float(own[i]);
    }
    const float scale = to_float(round_to_bf16(-extreme / half));
    out.scales[row * format.groups(columns) + group] = scale;
    out.zeros[row * format.groups(columns) + group] = half;
    for (int i = 0; i < size; ++i) {
      const float code = scale == 0 ? half : rintf(to_float(own[i]) / scale) + half;
      static_cast<uint8_t*>(out.codes)[row * columns + first + i] =
          fminf(fmaxf(code, 0), 2 * half - 1);
    }
  }
};

void round_weight(const RoundWeight& op, int rows);

}  // namespace tandem
