// Matmul with bfloat16 weights and float32 sums, and the layout of those weights.
//
// A panel has one vector for each input. Each output is a single chain of multiply-adds over the
// inputs in order, so neither the tile shape nor the batch changes a bit.
#include "gemm_panels.h"

namespace tandem {
namespace {

int64_t index_of(int64_t panel, int slot, int column, int columns) {
  return (panel * columns + column) * kPanel + interleaved(slot);
}

template <int Tokens, int Panels>
void multiply_tile(const QuantGemmParams& p, int matrix, int first, int panel) {
  const float* in[Tokens];
  for (int t = 0; t < Tokens; ++t) in[t] = p.input(p.row(matrix, first + t));
  const int64_t columns = p.weights.columns, stride = columns * sizeof(Bits);
  const char* at = p.weights.data + matrix * p.weights.stride + panel * stride;
  Vec sums[Tokens][Panels][2] = {};
  for (int64_t k = 0; k < columns; ++k, at += sizeof(Bits)) {
#pragma GCC unroll 4
    for (int i = 0; i < Panels; ++i) {
      __builtin_prefetch(at + i * stride + kPrefetch);
      const Bits words = words_at(at + i * stride);
      const Vec low = floats_of(words, 0), high = floats_of(words, 1);
#pragma GCC unroll 6
      for (int t = 0; t < Tokens; ++t) {
        const Vec input = splat(in[t][k]);
        sums[t][i][0] = multiply_add(input, low, sums[t][i][0]);
        sums[t][i][1] = multiply_add(input, high, sums[t][i][1]);
      }
    }
  }
#pragma GCC unroll 6
  for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 4
    for (int i = 0; i < Panels; ++i) {
      const Vec both[] = {sums[t][i][0], sums[t][i][1]};  // a copy, so that sums stay in registers
      write_panel(p, matrix, first + t, panel + i, both);
    }
  }
}

// Fewer tokens take more panels at once, to keep enough independent sums in flight.
template <int Tokens, int Panels>
void multiply_strip(const QuantGemmParams& p, const GemmTask& task) {
  for (int i = 0; i < kTaskPanels; i += Panels) {
    multiply_tile<Tokens, Panels>(p, task.matrix, task.first, task.panel + i);
  }
}

// The task's weights stay in L2 while its tokens stream past.
void multiply(const QuantGemmParams& p, GemmTask task) {
  for (; task.first + kTileTokens <= task.end; task.first += kTileTokens) {
    multiply_strip<kTileTokens, 1>(p, task);
  }
  switch (task.end - task.first) {
    case 1: return multiply_strip<1, 4>(p, task);
    case 2: return multiply_strip<2, 2>(p, task);
    case 3: return multiply_strip<3, 1>(p, task);
    case 4: return multiply_strip<4, 1>(p, task);
    case 5: return multiply_strip<5, 1>(p, task);
  }
}

}  // namespace

int row_multiple() { return kPanel * kTaskPanels; }

void pack_bf16(const Bf16* plain, const MatrixShape& shape, Bf16* packed) {
  parallel_for(panel_count(shape), [&](int panel) {
    for (int slot = 0; slot < kPanel; ++slot) {
      const int64_t row = row_in_slot(shape, panel, slot);
      for (int k = 0; row >= 0 && k < shape.columns; ++k) {
        packed[index_of(panel, slot, k, shape.columns)] = plain[row * shape.columns + k];
      }
    }
  });
}

void bf16_gemm(const QuantGemmParams& p) {
  QuantGemmParams ordered = p;
  if (p.input_order) {
    float* inputs = reinterpret_cast<float*>(p.scratch);
    for_each_ordered_row(p, [&](int64_t row, const int* order) {
      reorder(p.input(row), order, p.weights.columns, inputs + row * p.weights.columns);
    });
    ordered.x = inputs;
    ordered.width = p.weights.columns;
    ordered.rows_per_input = 1;
  }
  for_each_task(ordered, [&](const GemmTask& task) { multiply(ordered, task); });
}

void repack(const Bf16* plain, int rows, int columns, Bf16* repacked) {
  pack_bf16(plain, {{Element::kBf16, 0}, rows, columns, false}, repacked);
}

void embed(const int* ids, Matrix table, float scale, float* out, int tokens) {
  parallel_for(tokens, [&](int t) {
    for (int k = 0; k < table.columns; ++k) {
      out[int64_t{t} * table.columns + k] =
          scale *
          to_float(table.data[index_of(ids[t] / kPanel, ids[t] % kPanel, k, table.columns)]);
    }
  });
}

void matmul(const float* x, Matrix weight, const Bf16* bias, void* out, bool, int tokens,
            Workspace) {
  const MatrixShape shape{{Element::kBf16, 0}, weight.rows, weight.columns, false};
  const QuantWeights one{shape, reinterpret_cast<const char*>(weight.data), 0, 1};
  bf16_gemm(
      {x, weight.columns, nullptr, one, bias, static_cast<float*>(out), tokens, 1, 1, {}, nullptr});
}

}  // namespace tandem
