// What the GEMMs of all elements share: panels of rows, tasks, and the writing of results.
//
// As in BLAS, a weight is packed into panels, here of two vectors of rows. In a gated matrix the
// first vector is of gate rows, and the second is of the rows that go with them.
#pragma once

#include <algorithm>
#include <vector>

#include "../quant_gemm.h"
#include "thread_pool.h"
#include "vec.h"

namespace tandem {

constexpr int kPanel = 2 * kLanes;
constexpr int kTaskPanels = 4;
constexpr int kTaskTokens = 96;  // a multiple of kTileTokens
constexpr int kTileTokens = 6;   // 12 sums, 2 weights, an input and a mask fill 16 registers
constexpr int kPrefetch = 1024;  // bytes ahead

inline int panel_count(const MatrixShape& shape) {
  return ceil_div(shape.rows, kPanel * kTaskPanels) * kTaskPanels;
}

// The row in one of a panel's kPanel slots, or -1 for padding.
inline int row_in_slot(const MatrixShape& shape, int panel, int slot) {
  const int output = shape.is_gated ? panel * kLanes + slot % kLanes : panel * kPanel + slot;
  if (output >= shape.outputs()) return -1;
  return shape.is_gated ? slot / kLanes * shape.outputs() + output : output;
}

// A vector of 16-bit values, one for each slot, has those of both halves of the panel in each lane.
inline int interleaved(int slot) { return slot % kLanes * 2 + slot / kLanes; }

// Of such a vector of bfloat16. `half` is 0 for the first kLanes slots, and 1 for the others.
inline Vec floats_of(Bits words, int half) {
  return (Vec)(half ? words & 0xffff0000u : words << 16);
}

inline Bits words_at(const char* address) {
  Bits words;
  std::memcpy(&words, address, sizeof words);
  return words;
}

// The rows of one matrix's input from `first` to `end`, against kTaskPanels panels from `panel`.
struct GemmTask {
  int matrix, panel, first, end;
};

template <class Run>
void for_each_task(const QuantGemmParams& p, Run run) {
  std::vector<GemmTask> batches;
  for (int matrix = 0; matrix < p.weights.count; ++matrix) {
    for (int first = 0; first < p.size(matrix); first += kTaskTokens) {
      batches.push_back({matrix, 0, first, std::min(p.size(matrix), first + kTaskTokens)});
    }
  }
  const int per_batch = panel_count(p.weights) / kTaskPanels;
  parallel_for(per_batch * batches.size(), [&](int i) {
    GemmTask task = batches[i / per_batch];
    task.panel = i % per_batch * kTaskPanels;
    run(task);
  });
}

// `count` lanes of `sums`, plus the biases from that of `row` on.
inline Vec with_bias(Vec sums, const Bf16* bias, int row, int count) {
  if (!bias) return sums;
  float values[kLanes] = {};
  for (int i = 0; i < count; ++i) values[i] = to_float(bias[row + i]);
  return sums + load(values);
}

// Writes a panel's two vectors of sums to the output's row for a matrix's token.
inline void write_panel(const QuantGemmParams& p, int matrix, int token, int panel,
                        const Vec* sums) {
  const int64_t row = p.row(matrix, token);
  const Bf16* bias = p.bias_of(matrix);
  const int outputs = p.weights.outputs(), halves = p.weights.is_gated ? 1 : 2;
  for (int half = 0; half < halves; ++half) {
    const int first = (panel * halves + half) * kLanes, count = std::min(kLanes, outputs - first);
    if (count <= 0) return;
    Vec result = with_bias(sums[half], bias, first, count);
    if (p.weights.is_gated) {
      result = gated(p.activation, result, with_bias(sums[1], bias, outputs + first, count));
    }
    store(p.out + row * outputs + first, result, count);
  }
}

// Calls visit(row, order) for each row of the output, with its matrix's `input_order`.
template <class Visit>
void for_each_ordered_row(const QuantGemmParams& p, Visit visit) {
  parallel_for(p.weights.count, [&](int matrix) {
    const int* order = p.input_order + int64_t{matrix} * p.weights.columns;
    for (int i = 0; i < p.size(matrix); ++i) visit(p.row(matrix, i), order);
  });
}

inline void reorder(const float* input, const int* order, int columns, float* out) {
  for (int k = 0; k < columns; ++k) out[k] = order[k] < 0 ? 0 : input[order[k]];
}

// The bfloat16 cases of quant_gemm.h, in matmul.cc.
void pack_bf16(const Bf16* plain, const MatrixShape& shape, Bf16* packed);
void bf16_gemm(const QuantGemmParams& p);

}  // namespace tandem
