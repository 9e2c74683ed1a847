// Matmul with bfloat16 weights and float32 sums, and the weight layout that it reads.
//
// A weight is stored as panels of 2 * kLanes outputs: [panel][input][lane][2]. One vector load then
// gives two vectors of floats, by a shift and by a mask. Each output is a single chain of
// multiply-adds over the inputs in order, so neither the tile shape nor the batch changes a bit.
#include <algorithm>

#include "threads.h"
#include "vec.h"

namespace tandem {
namespace {

constexpr int kPanel = 2 * kLanes;
constexpr int kTaskPanels = 4;   // their weights stay in L2 while tokens stream past
constexpr int kTaskTokens = 96;  // a multiple of kTileTokens
constexpr int kTileTokens = 6;   // 12 sums, 2 weights, an input and the mask fill 16 registers
constexpr int kPrefetch = 512;   // weights ahead

int64_t index_of(int row, int column, int columns) {
  const int64_t panel = row / kPanel;
  return (panel * columns + column) * kPanel + row % kLanes * 2 + row % kPanel / kLanes;
}

struct Product {
  const float* x;
  Matrix weight;
  const Bf16* bias;
  float* out;

  template <int Tokens, int Panels>
  void tile(int token, int panel) const {
    const int64_t columns = weight.columns;
    const float* in = x + token * columns;
    const Bf16* weights = weight.data + panel * columns * kPanel;
    Vec sums[Tokens][2 * Panels] = {};
    for (int64_t k = 0; k < columns; ++k) {
#pragma GCC unroll 4
      for (int p = 0; p < Panels; ++p) {
        const Bf16* at = weights + (p * columns + k) * kPanel;
        __builtin_prefetch(at + kPrefetch);
        Bits pairs;
        std::memcpy(&pairs, at, sizeof pairs);
        const Vec low = (Vec)(pairs << 16), high = (Vec)(pairs & 0xffff0000u);
#pragma GCC unroll 6
        for (int t = 0; t < Tokens; ++t) {
          const Vec input = splat(in[t * columns + k]);
          sums[t][2 * p] = multiply_add(input, low, sums[t][2 * p]);
          sums[t][2 * p + 1] = multiply_add(input, high, sums[t][2 * p + 1]);
        }
      }
    }
#pragma GCC unroll 6
    for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 8
      for (int v = 0; v < 2 * Panels; ++v) write(token + t, panel * kPanel + v * kLanes, sums[t][v]);
    }
  }

  void write(int token, int row, Vec sum) const {
    const int count = std::min(kLanes, weight.rows - row);
    if (count <= 0) return;
    float* to = out + int64_t{token} * weight.rows + row;
    store(to, sum, count);
    for (int i = 0; bias && i < count; ++i) to[i] += widen(bias[row + i]);
  }

  // Fewer tokens take more panels at once, to keep enough independent sums in flight.
  template <int Tokens, int Panels>
  void strip(int token, int panel) const {
    for (int p = 0; p < kTaskPanels; p += Panels) tile<Tokens, Panels>(token, panel + p);
  }

  void task(int token, int end, int panel) const {
    for (; token + kTileTokens <= end; token += kTileTokens) strip<kTileTokens, 1>(token, panel);
    switch (end - token) {
      case 1: return strip<1, 4>(token, panel);
      case 2: return strip<2, 2>(token, panel);
      case 3: return strip<3, 1>(token, panel);
      case 4: return strip<4, 1>(token, panel);
      case 5: return strip<5, 1>(token, panel);
    }
  }
};

}  // namespace

int row_multiple() { return kPanel * kTaskPanels; }

void arrange(const Bf16* plain, int rows, int columns, Bf16* arranged) {
  parallel_for(ceil_div(rows, kPanel), [&](int panel) {
    for (int row = panel * kPanel; row < std::min(rows, (panel + 1) * kPanel); ++row) {
      for (int k = 0; k < columns; ++k) {
        arranged[index_of(row, k, columns)] = plain[int64_t{row} * columns + k];
      }
    }
  });
}

void embed(const int* ids, Matrix table, float* out, int tokens) {
  parallel_for(tokens, [&](int t) {
    for (int k = 0; k < table.columns; ++k) {
      out[int64_t{t} * table.columns + k] = widen(table.data[index_of(ids[t], k, table.columns)]);
    }
  });
}

void matmul(const float* x, Matrix weight, const Bf16* bias, void* out, bool, int tokens,
            Workspace) {
  const Product product{x, weight, bias, static_cast<float*>(out)};
  const int groups = ceil_div(weight.rows, row_multiple());
  parallel_for(groups * ceil_div(tokens, kTaskTokens), [&](int i) {
    const int token = i / groups * kTaskTokens;
    product.task(token, std::min(tokens, token + kTaskTokens), i % groups * kTaskPanels);
  });
}

}  // namespace tandem
