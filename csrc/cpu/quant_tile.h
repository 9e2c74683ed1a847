// The inner loops of the GEMM with weights of 8 or 4 bits.
//
// Scales and zero points stay out of the innermost. For each span of columns in order, an output
// takes one chain of multiply-adds of inputs and codes' values, and then
//
//   total += scale * (chain - zero point * sum of the span's inputs).
//
// One function does this for any tile, from packed or decoded weights, so neither the tile shape
// nor the batch changes a bit.
#pragma once

#include "quant_codes.h"
#include "quant_layout.h"

namespace tandem {

// A span's scales and zero points for half of a panel.
struct Scales {
  Vec scale, minus_zero;
};

inline Scales scales_at(const QuantLayout& layout, const char* at, int half) {
  const char* own = at + half * sizeof(Vec);
  switch (layout.kind) {
    case ScaleKind::kBf16: return {floats_of(words_at(at), half), Vec{}};
    case ScaleKind::kFloat: return {(Vec)words_at(own), Vec{}};
    case ScaleKind::kWithZero:
      return {(Vec)(words_at(own) & ~kZeroMask),
              to_floats(words_at(own) & kZeroMask) * -layout.zero_step()};
    case ScaleKind::kFloatAndZero:
      return {(Vec)words_at(own), -(Vec)words_at(own + 2 * sizeof(Vec))};
    default: return {splat(1), Vec{}};
  }
}

// A place in neighbouring panels as they are packed.
template <class PackedCodes>
struct PackedPanels {
  using Codes = PackedCodes;
  QuantLayout layout;
  const char* at;
  int64_t stride;

  Scales scales(int panel, int half) const { return scales_at(layout, at + panel * stride, half); }
  void load(int panel, Codes& codes) const {
    __builtin_prefetch(at + panel * stride + kPrefetch);
    codes.load(at + panel * stride);
  }
  void skip_scales() { at += layout.scale_bytes(); }
  void skip_codes() { at += sizeof(Bits); }
};

// A place in a block of one panel that `decode` has turned into floats.
struct DecodedPanel {
  static constexpr int kColumns = 16384 / sizeof(Halves);  // so that a block stays in L1
  static constexpr int kMaxVectors = 2 * kColumns + 4 * kColumns / kMinSpan;
  static_assert(kColumns % kMaxSpan == 0);

  struct Codes {
    static constexpr int kInputs = 1;
    Halves floats;
    Halves values(int) const { return floats; }
  };
  const Vec* at;

  Scales scales(int, int half) const { return {at[2 * half], at[2 * half + 1]}; }
  void load(int, Codes& codes) const { codes.floats = {at[0], at[1]}; }
  void skip_scales() { at += 4; }
  void skip_codes() { at += 2; }
};

template <class Codes>
void decode(PackedPanels<Codes> panel, int columns, Vec* out) {
  for (int first = 0; first < columns; first += panel.layout.span) {
    for (int half = 0; half < 2; ++half) {
      const Scales scales = panel.scales(0, half);
      *out++ = scales.scale;
      *out++ = scales.minus_zero;
    }
    panel.skip_scales();
    const int size = std::min(panel.layout.span, columns - first);
    for (int k = 0; k < size; k += Codes::kInputs, panel.skip_codes()) {
      Codes codes;
      panel.load(0, codes);
#pragma GCC unroll 4
      for (int i = 0; i < Codes::kInputs; ++i) {
        const auto [low, high] = codes.values(i);
        *out++ = low;
        *out++ = high;
      }
    }
  }
}

// One of a task's tokens.
struct TokenSums {
  const float* in;    // padded, and times the codes' factors
  const float* sums;  // of each span's inputs
  Vec totals[2 * kTaskPanels];
};

// The columns of one or more whole spans, in panels from `panel` of a task.
struct Block {
  int panel, first, end, span;
};

template <int Tokens, int Panels, bool HasZeros, class Weights>
__attribute__((noinline)) void multiply_tile(Weights weights, Block block, TokenSums* tokens) {
  using Codes = typename Weights::Codes;
  const float* in[Tokens];
  for (int t = 0; t < Tokens; ++t) in[t] = tokens[t].in;
  for (int64_t k = block.first, span = block.first / block.span; k < block.end; ++span) {
    const Weights start = weights;
    weights.skip_scales();
    Vec chains[Tokens][2 * Panels] = {};
    const int64_t stop = std::min<int64_t>(k + block.span, block.end);
    do {
      Codes codes[Panels];
#pragma GCC unroll 4
      for (int p = 0; p < Panels; ++p) weights.load(p, codes[p]);
#pragma GCC unroll 16
      for (int n = 0; n < Panels * Codes::kInputs; ++n) {
        // One token has registers to spare for taking the panels in turn, which hides latency.
        const int p = Tokens == 1 ? n % Panels : n / Codes::kInputs;
        const int i = Tokens == 1 ? n / Panels : n % Codes::kInputs;
        const auto [low, high] = codes[p].values(i);
#pragma GCC unroll 6
        for (int t = 0; t < Tokens; ++t) {
          const Vec input = splat(in[t][k + i]);
          chains[t][2 * p] = multiply_add(input, low, chains[t][2 * p]);
          chains[t][2 * p + 1] = multiply_add(input, high, chains[t][2 * p + 1]);
        }
      }
      weights.skip_codes();
    } while ((k += Codes::kInputs) < stop);
#pragma GCC unroll 8
    for (int v = 0; v < 2 * Panels; ++v) {
      const Scales scales = start.scales(v / 2, v % 2);
#pragma GCC unroll 6
      for (int t = 0; t < Tokens; ++t) {
        Vec sum = chains[t][v];
        if (HasZeros) sum = multiply_add(scales.minus_zero, splat(tokens[t].sums[span]), sum);
        Vec& total = tokens[t].totals[2 * block.panel + v];
        total = multiply_add(scales.scale, sum, total);
      }
    }
  }
}

}  // namespace tandem
