// Matmul with bfloat16 weights and float32 sums, and the layout of those weights.
//
// A panel has one vector for each input. Each output is a single chain of multiply-adds over the
// inputs in order, so neither the tile shape nor the batch changes a bit.
#include <array>

#include "gemm_panels.h"

namespace tandem {
namespace {

int64_t index_of(int64_t panel, int slot, int column, int columns) {
  return (panel * columns + column) * kPanel + interleaved(slot);
}

// Weights that one tile reads stay out of the last cache, which then keeps the rest of the process
// from one step to the next. That has been timed only on AMD's Zen, which this macro stands for.
#ifdef __CLZERO__
constexpr int kStreamLocality = 0, kStreamDistance = kPrefetch;
#else
constexpr int kStreamLocality = 3, kStreamDistance = kPrefetch / 2;
#endif

// What a tile prefetches while it runs: from so far past its own weights, so many bytes for each
// input.
struct Prefetch {
  int64_t distance = kStreamDistance, step = sizeof(Bits);
};

// The tile's panels lie `apart`.
template <int Tokens, int Panels = 1>
void multiply_tile(const QuantGemmParams& p, int matrix, int first, int panel, Prefetch prefetch,
                   int apart = 0) {
  const float* in[Tokens];
  for (int t = 0; t < Tokens; ++t) in[t] = p.input(p.row(matrix, first + t));
  const int64_t columns = p.weights.columns, stride = columns * sizeof(Bits);
  const char* at = p.weights.data + matrix * p.weights.stride + panel * stride;
  const char* ahead = at + prefetch.distance;
  // Or the stores would wait for lines that lie far apart.
  const int output = panel * (p.weights.is_gated ? kLanes : kPanel);
  for (int t = 0; t < Tokens; ++t) {
    __builtin_prefetch(p.out + int64_t{p.row(matrix, first + t)} * p.weights.outputs() + output, 1);
  }
  Vec sums[Tokens][Panels][2] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < columns; ++k, at += sizeof(Bits), ahead += prefetch.step) {
#pragma GCC unroll 4
    for (int i = 0; i < Panels; ++i) {
      __builtin_prefetch(ahead + i * apart * stride, 0, Panels > 1 ? kStreamLocality : 3);
      const Bits words = words_at(at + i * apart * stride);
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
      write_panel(p, matrix, first + t, panel + i * apart, both);
    }
  }
}

// Panels that lie in a row, against some of one matrix's tokens.
struct Task {
  int matrix, first, tokens, panel, panels;
};

// One or two tokens take several panels at once, to keep enough independent sums in flight. Each of
// those is part of a long stream.
template <int Tokens, int Panels>
void multiply_streams(const QuantGemmParams& p, const Task& task) {
  const int each = task.panels / Panels;
  for (int i = 0; i < each; ++i) {
    multiply_tile<Tokens, Panels>(p, task.matrix, task.first, task.panel + i, {}, each);
  }
}

// A group of panels stays in the cache while all tokens pass. Each tile of those prefetches its
// share of the next group, so that memory is busy all the while. A lone tile just streams.
void multiply_groups(const QuantGemmParams& p, const Task& task) {
  static constexpr std::array kTiles{multiply_tile<1>, multiply_tile<2>,
                                     multiply_tile<3>, multiply_tile<4>,
                                     multiply_tile<5>, multiply_tile<kTileTokens>};
  const int tiles = ceil_div(task.tokens, kTileTokens), group = tiles > 4 ? kTaskPanels : 1;
  const int64_t stride = p.weights.columns * sizeof(Bits), step = ceil_div(sizeof(Bits), tiles);
  for (int panel = task.panel, end = panel + task.panels; panel < end; panel += group) {
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = tile * task.tokens / tiles,
                count = (tile + 1) * task.tokens / tiles - first;
      const int64_t share = panel + group < end ? group * stride + tile * stride / tiles : 0;
      const Prefetch next{tiles > 1 ? share : 4 * kPrefetch, step};
      for (int i = panel; i < std::min(panel + group, end); ++i) {
        kTiles[count - 1](p, task.matrix, task.first + first, i, next, 0);
      }
    }
  }
}

void multiply(const QuantGemmParams& p, const Task& task) {
  if (task.tokens > 2) return multiply_groups(p, task);
  if (task.tokens == 2) return multiply_streams<2, 2>(p, task);
  task.panels % 4 ? multiply_streams<1, 2>(p, task) : multiply_streams<1, 4>(p, task);
}

// Long tasks stream well. They get shorter towards the end, so that the threads finish together.
std::vector<Task> divide(const QuantGemmParams& p) {
  const int panels = panel_count(p.weights), shares = 2 * thread_count();
  int64_t left = 0;
  for (int matrix = 0; matrix < p.weights.count; ++matrix) {
    left += int64_t{panels} * ceil_div(p.size(matrix), kTaskTokens);
  }
  std::vector<Task> tasks;
  for (int matrix = 0; matrix < p.weights.count; ++matrix) {
    for (int first = 0; first < p.size(matrix); first += kTaskTokens) {
      const int tokens = std::min(p.size(matrix) - first, kTaskTokens);
      for (int panel = 0, count; panel < panels; panel += count, left -= count) {
        const int64_t wanted = left < 3 * shares ? 2 : (left / shares + 3) / 4 * 4;
        count = std::min<int64_t>(wanted, panels - panel);
        tasks.push_back({matrix, first, tokens, panel, count});
      }
    }
  }
  return tasks;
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
  const std::vector<Task> tasks = divide(ordered);
  parallel_for(tasks.size(), [&](int i) { multiply(ordered, tasks[i]); });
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
