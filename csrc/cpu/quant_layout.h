// Where the parts of a packed matrix of 8 or 4 bits lie.
//
// A header holds the matrix's ScaleKind, and its panels follow. A panel is two vectors of row
// scales and then its spans of columns, each as scales followed by codes. A span is a group, or
// kMaxSpan columns of a longer one.
#pragma once

#include "gemm_panels.h"

namespace tandem {

constexpr int kHeaderBytes = 64;
constexpr int kMinSpan = 16;
constexpr int kMaxSpan = 128;
constexpr int kColumnMultiple = 32;  // the last span is padded to it

// What precedes a span's codes.
enum class ScaleKind : int {
  kNone,   // FP8 without groups
  kBf16,   // FP4: one interleaved vector
  kFloat,  // FP8: two vectors
  // Integers, if that loses nothing: two vectors, with a scale's first 19 bits, which hold any
  // float16 or bfloat16, and then its zero point in fixed point.
  kWithZero,
  kFloatAndZero,  // other integers: two vectors of scales, and two of zero points
};

constexpr uint32_t kZeroMask = (1 << 13) - 1;

struct QuantLayout {
  ScaleKind kind;
  int bits, span, columns;  // with padding

  // With the kind that any scales of the format fit.
  explicit QuantLayout(const MatrixShape& shape) {
    const auto [element, group_size] = shape.format;
    kind = shape.format.is_integer()  ? ScaleKind::kFloatAndZero
           : element == Element::kFp4 ? ScaleKind::kBf16
           : group_size               ? ScaleKind::kFloat
                                      : ScaleKind::kNone;
    bits = element == Element::kInt4 || element == Element::kFp4 ? 4 : 8;
    span = group_size ? std::min(group_size, kMaxSpan) : kMaxSpan;
    columns = ceil_div(shape.columns, kColumnMultiple) * kColumnMultiple;
  }

  int spans() const { return ceil_div(columns, span); }
  // The fixed-point zero points reach twice the largest code.
  float zero_step() const { return bits == 4 ? 0x1p-8f : 0x1p-4f; }

  int scale_bytes() const {
    constexpr int kVectors[] = {0, 1, 2, 2, 4};
    return kVectors[static_cast<int>(kind)] * sizeof(Vec);
  }
  // From a panel's start to the scales of the span that starts at `column`.
  int64_t span_offset(int column) const {
    return 2 * sizeof(Vec) + ceil_div(column, span) * scale_bytes() + column * (kPanel * bits / 8);
  }
  int64_t panel_bytes() const { return span_offset(columns); }
  int64_t panel_offset(int panel) const { return kHeaderBytes + panel * panel_bytes(); }
};

}  // namespace tandem
