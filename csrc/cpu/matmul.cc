// Matmul and quantized GEMM with float32 sums, and the weight layout that they read.
//
// As in BLAS, a weight is packed into panels, here of 2 * kLanes outputs. Each lane of a vector
// holds two outputs' weights, for 16 / Bits inputs, which shifts and masks extract. Below 16 bits,
// a vector of scales precedes each group. Each output is a single chain of multiply-adds over the
// inputs in order, so neither the tile shape nor the batch changes a bit.
#include <algorithm>
#include <stdexcept>
#include <vector>

#include "../quant_gemm.h"
#include "thread_pool.h"
#include "vec.h"

namespace tandem {
namespace {

constexpr int kQuantGroupSize = 64;
constexpr int kPanel = 2 * kLanes;
constexpr int kTaskPanels = 4;   // their weights stay in L2 while tokens stream past
constexpr int kTaskTokens = 96;  // a multiple of kTileTokens
constexpr int kTileTokens = 6;   // 12 sums, 2 weights, an input and the mask fill 16 registers
constexpr int kPrefetch = 1024;  // bytes ahead

typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

constexpr int64_t group_vectors(int bits) { return 1 + kQuantGroupSize * bits / 16; }

int64_t panel_vectors(int columns, int bits) {
  return bits == 16 ? columns : ceil_div(columns, kQuantGroupSize) * group_vectors(bits);
}

// The index, counted in 16-bit values, of a row's element in one of its panel's vectors.
int64_t index_of(int row, int64_t vector, int64_t vectors) {
  return (row / kPanel * vectors + vector) * kPanel + row % kLanes * 2 + row % kPanel / kLanes;
}

Bits words_at(const char* address) {
  __builtin_prefetch(address + kPrefetch);
  Bits words;
  std::memcpy(&words, address, sizeof words);
  return words;
}

// `half` is 0 for a panel's first kLanes outputs, and 1 for the others.
Vec floats_of(Bits words, int half) { return (Vec)(half ? words & 0xffff0000u : words << 16); }

template <int Width>
Vec integers_of(Bits words, int half, int input) {
  const Bits raised = words << (32 - 16 * half - Width * (input + 1));
  return __builtin_convertvector((Ints)raised >> (32 - Width), Vec);
}

template <int Width, int Tokens, int Panels>
struct Tile {
  const float* in[Tokens];
  Vec sums[Tokens][2 * Panels] = {};

  __attribute__((always_inline)) void add(int p, int64_t k, Vec low, Vec high) {
#pragma GCC unroll 6
    for (int t = 0; t < Tokens; ++t) {
      const Vec input = splat(in[t][k]);
      sums[t][2 * p] = multiply_add(input, low, sums[t][2 * p]);
      sums[t][2 * p + 1] = multiply_add(input, high, sums[t][2 * p + 1]);
    }
  }

  __attribute__((always_inline)) void sum(const char* at, int64_t stride, int64_t columns) {
    if constexpr (Width == 16) {
      for (int64_t k = 0; k < columns; ++k, at += sizeof(Bits)) {
#pragma GCC unroll 4
        for (int p = 0; p < Panels; ++p) {
          const Bits words = words_at(at + p * stride);
          add(p, k, floats_of(words, 0), floats_of(words, 1));
        }
      }
    } else {
      for (int64_t k = 0; k < columns;
           k += kQuantGroupSize, at += group_vectors(Width) * sizeof(Bits)) {
        sum_group(at, stride, k, std::min(k + kQuantGroupSize, columns));
      }
    }
  }

  __attribute__((always_inline)) void sum_group(const char* at, int64_t stride, int64_t k,
                                                int64_t end) {
    Vec scales[2 * Panels];
    for (int v = 0; v < 2 * Panels; ++v) {
      scales[v] = floats_of(words_at(at + v / 2 * stride), v % 2);
    }
    for (; k < end; k += 16 / Width) {
      at += sizeof(Bits);
#pragma GCC unroll 4
      for (int p = 0; p < Panels; ++p) {
        const Bits words = words_at(at + p * stride);
#pragma GCC unroll 4
        for (int i = 0; i < 16 / Width; ++i) {
          if (k + i >= end) break;
          add(p, k + i, integers_of<Width>(words, 0, i) * scales[2 * p],
              integers_of<Width>(words, 1, i) * scales[2 * p + 1]);
        }
      }
    }
  }
};

// Some of one matrix's rows of input, against kTaskPanels of its panels.
template <int Width>
struct Task {
  const QuantGemmParams& p;
  int matrix, panel;

  template <int Tokens, int Panels>
  void tile(int first, int panel) const {
    Tile<Width, Tokens, Panels> tile;
    int64_t rows[Tokens];
    for (int t = 0; t < Tokens; ++t) tile.in[t] = p.input(rows[t] = p.row(matrix, first + t));
    const int64_t stride = panel_vectors(p.weights.columns, Width) * sizeof(Bits);
    tile.sum(p.weights.data + matrix * p.weights.stride + panel * stride, stride,
             p.weights.columns);
#pragma GCC unroll 6
    for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 8
      for (int v = 0; v < 2 * Panels; ++v) {
        write(rows[t], panel * kPanel + v * kLanes, tile.sums[t][v]);
      }
    }
  }

  void write(int64_t row, int output, Vec sum) const {
    const int count = std::min(kLanes, p.weights.rows - output);
    if (count <= 0) return;
    float* to = p.out + row * p.weights.rows + output;
    store(to, sum, count);
    for (int i = 0; p.bias && i < count; ++i) to[i] += to_float(p.bias[output + i]);
  }

  // Fewer tokens take more panels at once, to keep enough independent sums in flight.
  template <int Tokens, int Panels>
  void strip(int first) const {
    for (int i = 0; i < kTaskPanels; i += Panels) tile<Tokens, Panels>(first, panel + i);
  }

  void run(int first, int end) const {
    for (; first + kTileTokens <= end; first += kTileTokens) strip<kTileTokens, 1>(first);
    switch (end - first) {
      case 1: return strip<1, 4>(first);
      case 2: return strip<2, 2>(first);
      case 3: return strip<3, 1>(first);
      case 4: return strip<4, 1>(first);
      case 5: return strip<5, 1>(first);
    }
  }
};

template <int Width>
void multiply(const QuantGemmParams& p) {
  std::vector<std::pair<int, int>> runs;  // a matrix, and the first of its rows
  for (int matrix = 0; matrix < p.weights.count; ++matrix) {
    for (int first = 0; first < p.size(matrix); first += kTaskTokens) {
      runs.push_back({matrix, first});
    }
  }
  const int groups = ceil_div(p.weights.rows, row_multiple());
  parallel_for(groups * runs.size(), [&](int i) {
    const auto [matrix, first] = runs[i / groups];
    const Task<Width> task{p, matrix, i % groups * kTaskPanels};
    task.run(first, std::min(p.size(matrix), first + kTaskTokens));
  });
}

void quantize_row(const Bf16* plain, int row, int columns, int bits, Bf16* quantized) {
  const int64_t vectors = panel_vectors(columns, bits);
  for (int k = 0; bits == 16 && k < columns; ++k) quantized[index_of(row, k, vectors)] = plain[k];
}

}  // namespace

int row_multiple() { return kPanel * kTaskPanels; }

int64_t quant_weight_bytes(const MatrixShape& shape) {
  if (shape.format.element != Element::kBf16 || shape.is_gated)
    throw std::invalid_argument("format");
  return ceil_div(shape.rows, row_multiple()) * kTaskPanels * panel_vectors(shape.columns, 16) *
         sizeof(Bits);
}

int64_t quant_scratch_bytes(const MatrixShape&, bool, int, int) { return 0; }

bool has_fp8_inputs() { return false; }

static void quantize_weight(const Bf16* plain, int rows, int columns, int bits, char* quantized) {
  parallel_for(ceil_div(rows, kPanel), [&](int panel) {
    for (int row = panel * kPanel; row < std::min(rows, (panel + 1) * kPanel); ++row) {
      quantize_row(plain + int64_t{row} * columns, row, columns, bits,
                   reinterpret_cast<Bf16*>(quantized));
    }
  });
}

void pack_weight(const PlainWeight& plain, const MatrixShape& shape, char* packed) {
  quantize_weight(static_cast<const Bf16*>(plain.codes), shape.rows, shape.columns, 16, packed);
}

void repack(const Bf16* plain, int rows, int columns, Bf16* repacked) {
  quantize_weight(plain, rows, columns, 16, reinterpret_cast<char*>(repacked));
}

void embed(const int* ids, Matrix table, float* out, int tokens) {
  parallel_for(tokens, [&](int t) {
    for (int k = 0; k < table.columns; ++k) {
      out[int64_t{t} * table.columns + k] =
          to_float(table.data[index_of(ids[t], k, table.columns)]);
    }
  });
}

void quant_gemm(const QuantGemmParams& p, Workspace) { multiply<16>(p); }

void matmul(const float* x, Matrix weight, const Bf16* bias, void* out, bool, int tokens,
            Workspace) {
  const QuantWeights one{{{Element::kBf16, 0}, weight.rows, weight.columns, false},
                         reinterpret_cast<const char*>(weight.data),
                         0,
                         1};
  multiply<16>(
      {x, weight.columns, nullptr, one, bias, static_cast<float*>(out), tokens, 1, 1, {}, nullptr});
}

}  // namespace tandem
