// Quantized and grouped GEMM: weights of 16, 8 or 4 bits in a back end's own layout, and several
// matrices in one launch.
//
// Each output's inputs are cut into groups. A weight is
//
//   (value of its code - zero point of its group) * scale of its group * scale of its row.
#pragma once

#include <cmath>

#include "kernels.h"

namespace tandem {

// What a code stands for. Integers are unsigned. kFp8 is E4M3 without its NaN, and kFp4 is E2M1.
enum class Element { kBf16, kInt8, kInt4, kFp8, kFp4 };

struct QuantFormat {
  Element element;
  int group_size;  // 0 for no groups

  HOST_DEVICE int groups(int columns) const {
    return group_size ? ceil_div(columns, group_size) : 0;
  }
  HOST_DEVICE bool is_integer() const {
    return element == Element::kInt8 || element == Element::kInt4;
  }
  bool is_supported() const {
    if (is_integer()) return group_size >= 32 && !(group_size & (group_size - 1));
    if (element == Element::kFp4) return group_size == 16 || group_size == 32;
    return group_size == 0 || (element == Element::kFp8 && group_size == 128);
  }
};

// One matrix before it is packed.
struct PlainWeight {
  void* codes;        // [rows, columns] of Bf16, or else of one byte each
  float* scales;      // [rows, groups]; null without groups
  float* zeros;       // [rows, groups], which need not be whole numbers; null unless for integers
  float* row_scales;  // [rows]; null for ones
};

// A matrix has `rows` outputs and `columns` inputs. If it `is_gated`, its first half of rows is a
// gate and the second goes with it: the GEMM writes their product, with the bits of `swiglu`.
struct MatrixShape {
  QuantFormat format;
  int rows, columns;
  bool is_gated;

  HOST_DEVICE int outputs() const { return is_gated ? rows / 2 : rows; }
};

constexpr int kScaleBlockRows = 128;

// `count` packed matrices, `stride` bytes apart.
struct QuantWeights : MatrixShape {
  const char* data;
  int64_t stride;
  int count;
  // For kFp8: the groups' scales change only every kScaleBlockRows rows, in both halves if it is
  // gated. A kernel then need not read them all.
  bool has_scale_blocks;
};

// Which rows each matrix multiplies. `moe_route` or `moe_list_rows` fills it.
struct ExpertRows {
  int* counts;  // [matrices]
  int* rows;    // [matrices, capacity], of the output, in no particular order
  // [matrices]: the outputs that the first GEMM has finished, if its kernel counts them. The second
  // can then start on an expert before the first has ended.
  int* finished;
  int capacity;
  bool is_reused;  // the op before was a GEMM with the same lists, so they are complete already
  int experts;  // that the rows are spread over: more than the matrices, if other ranks have some
};

// Each token has `per_token` rows of output. Without `expert_rows`, its row m is for matrix m.
struct QuantGemmParams {
  const Act* x;  // [.., width]
  int width;     // without an `input_order` the columns, or for kBf16 also more, which are skipped
  // [matrices, columns] or null: the input that each column multiplies, or -1 for none
  const int* input_order;
  QuantWeights weights;
  const Bf16* bias;  // [rows], or [matrices, rows] with `expert_rows`, or null
  Act* out;          // [tokens * per_token, outputs]
  int tokens, per_token;
  int rows_per_input;  // neighbouring rows of the output that have the same row of x
  ExpertRows expert_rows;
  char* scratch;  // of `quant_scratch_bytes`
  GatedActivation activation = {};
  const float* input_scales = nullptr;  // [rows of x], if `round_to_fp8` has made x

  HOST_DEVICE const Bf16* bias_of(int matrix) const {
    return bias && expert_rows.counts ? bias + matrix * weights.rows : bias;
  }
  HOST_DEVICE bool has_foreign_rows() const { return expert_rows.experts > weights.count; }
  HOST_DEVICE int size(int matrix) const {
    return expert_rows.counts ? expert_rows.counts[matrix] : tokens;
  }
  HOST_DEVICE int row(int matrix, int i) const {
    return expert_rows.counts ? expert_rows.rows[matrix * expert_rows.capacity + i]
                              : i * per_token + matrix;
  }
  HOST_DEVICE const Act* input(int row) const { return x + int64_t{row / rows_per_input} * width; }
};

inline void write_normed_inputs(const ResidualNorm& norm, const QuantGemmParams& p) {
  rms_norm(norm, const_cast<Act*>(p.x), p.width, p.tokens);
}

HOST_DEVICE Bf16 round_to_bf16(float x) {
  if (std::isnan(x)) return {0x7fc0};  // rounding would carry a GPU's NaN into the sign
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

int64_t quant_weight_bytes(const MatrixShape& shape);
// Room for the inputs once they are reordered or quantized. Reordered ones have a row for each row
// of the output.
int64_t quant_scratch_bytes(const MatrixShape& shape, bool is_reordered, int input_rows,
                            int output_rows);
// Whether `quant_gemm` may round the inputs of kFp8 weights to E4M3 too. Each row then has its own
// scale: the least power of two that brings it within 448, times 1 + j / 32. The row's runs of 16
// inputs are dealt to 32 shares in turn, and j is the first that rounds the shares' largest best.
bool has_fp8_inputs();
inline int fp8_row_bytes(int columns) { return ceil_div(columns, 128) * 128; }
#ifdef TANDEM_CUDA
// That rounding by itself. `codes` is [rows, fp8_row_bytes(columns)].
void round_to_fp8(const Act* x, int rows, int columns, char* codes, float* scales);
#endif
// `packed` must hold zeros. The scales of kFp4 must be values of bfloat16, and those of kFp8 below
// 256. A GEMM reads its weights while earlier ops still run, so wait for this before one.
void pack_weight(const PlainWeight& plain, const MatrixShape& shape, char* packed);
void quant_gemm(const QuantGemmParams& p, Workspace workspace);
// `rms_norm` into x, and then `quant_gemm` with one matrix. If the inputs are rounded to FP8, x may
// stay as it is, and the norm may round otherwise.
void norm_quant_gemm(const ResidualNorm& norm, const QuantGemmParams& p, Workspace workspace);

}  // namespace tandem
