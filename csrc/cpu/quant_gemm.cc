// GEMM with weights of 8 or 4 bits, float32 inputs and float32 sums.
//
// Scales and zero points stay out of the inner loop. For each span of columns in order, an output
// takes one chain of multiply-adds of inputs and codes' values, and then
//
//   total += scale * (chain - zero point * sum of the span's inputs).
//
// A few tokens decode the codes in registers. More tokens share a block that is decoded once. The
// arithmetic is the same, so neither the tile shape nor the batch changes a bit.
#include "quant_codes.h"
#include "quant_layout.h"

namespace tandem {
namespace {

constexpr int kBlockColumns = 16384 / (2 * sizeof(Vec));  // decoded, they stay in L1
constexpr int kPreparedRows = 8;                          // in a task
static_assert(kBlockColumns % kMaxSpan == 0);

// A prepared row is the padded inputs times their codes' factors, and then each span's sum.
int64_t prepared_width(const QuantLayout& layout) { return layout.columns + layout.spans(); }

template <class Codes>
void prepare_row(const float* input, const int* order, int columns, const QuantLayout& layout,
                 float* out) {
  order ? reorder(input, order, columns, out) : void(std::copy_n(input, columns, out));
  std::fill(out + columns, out + layout.columns, 0.0f);
  Vec factors;
  for (int i = 0; i < kLanes; ++i) factors[i] = Codes::factor(i % Codes::kInputs);
  float* sums = out + layout.columns;
  for (int first = 0; first < layout.columns; first += layout.span) {
    Vec sum{};
    for (int k = first; k < std::min(first + layout.span, layout.columns); k += kLanes) {
      sum += load(out + k);
      store(out + k, load(out + k) * factors);
    }
    *sums++ = sum_lanes(sum);
  }
}

template <class Codes>
void prepare_inputs(const QuantGemmParams& p) {
  const QuantLayout layout(p.weights);
  const auto prepare = [&](const float* input, const int* order, int row) {
    float* out = reinterpret_cast<float*>(p.scratch) + row * prepared_width(layout);
    prepare_row<Codes>(input, order, p.weights.columns, layout, out);
  };
  if (p.input_order) {
    return for_each_ordered_row(
        p, [&](int row, const int* order) { prepare(p.input(row), order, row); });
  }
  const int rows = p.tokens * p.per_token / p.rows_per_input;
  parallel_for(ceil_div(rows, kPreparedRows), [&](int i) {
    for (int row = i * kPreparedRows; row < std::min(rows, (i + 1) * kPreparedRows); ++row) {
      prepare(p.x + int64_t{row} * p.width, nullptr, row);
    }
  });
}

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
      return {
          (Vec)(words_at(own) & ~kZeroMask),
          __builtin_convertvector((Ints)(words_at(own) & kZeroMask), Vec) * -layout.zero_step()};
    case ScaleKind::kFloatAndZero:
      return {(Vec)words_at(own), -(Vec)words_at(own + 2 * sizeof(Vec))};
    default: return {splat(1), Vec{}};
  }
}

// Neighbouring panels as they are packed. Like DecodedPanel, it is read from front to back.
template <class Codes>
struct PackedPanels {
  static constexpr int kInputs = Codes::kInputs;
  const QuantLayout& layout;
  const char* at;
  int64_t stride;

  Scales scales(int panel, int half) const { return scales_at(layout, at + panel * stride, half); }
  Vec value(int panel, int input, int half) const {
    return Codes::value(words_at(at + panel * stride), input, half);
  }
  void prefetch(int panel) const { __builtin_prefetch(at + panel * stride + kPrefetch); }
  void skip_scales() { at += layout.scale_bytes(); }
  void skip_values() { at += sizeof(Bits); }
};

// A block of one panel as floats: for each span two Scales, and then two vectors for each input.
struct DecodedPanel {
  static constexpr int kInputs = 1;
  static constexpr int kMaxVectors = 2 * kBlockColumns + 4 * kBlockColumns / 16;
  const Vec* at;

  Scales scales(int, int half) const { return {at[2 * half], at[2 * half + 1]}; }
  Vec value(int, int, int half) const { return at[half]; }
  void prefetch(int) const {}
  void skip_scales() { at += 4; }
  void skip_values() { at += 2; }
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
    for (int k = 0; k < size; k += Codes::kInputs, panel.skip_values()) {
      panel.prefetch(0);
      const Bits words = words_at(panel.at);
#pragma GCC unroll 8
      for (int v = 0; v < 2 * Codes::kInputs; ++v) *out++ = Codes::value(words, v / 2, v % 2);
    }
  }
}

// What a task knows of one of its tokens.
struct Token {
  const float* in;  // its prepared row
  Vec totals[kTaskPanels][2];
};

// Adds the columns from `first` to `end`, of `Panels` panels from `panel`, to the tokens' totals.
template <int Tokens, int Panels, bool HasZeros, class Weights>
void multiply_tile(const QuantLayout& layout, Weights weights, int first, int end, int panel,
                   Token* tokens) {
  const float* in[Tokens];
  for (int t = 0; t < Tokens; ++t) in[t] = tokens[t].in;
  int64_t sum_index = layout.columns + first / layout.span;
  for (int64_t k = first; k < end; ++sum_index) {
    const Weights start = weights;
    weights.skip_scales();
    Vec chains[Tokens][2 * Panels] = {};
    const int64_t stop = std::min<int64_t>(k + layout.span, end);
    for (; k < stop; k += Weights::kInputs, weights.skip_values()) {
#pragma GCC unroll 8
      for (int v = 0; v < 2 * Panels; ++v) {
        if (v % 2 == 0) weights.prefetch(v / 2);
#pragma GCC unroll 4
        for (int i = 0; i < Weights::kInputs; ++i) {
          const Vec value = weights.value(v / 2, i, v % 2);
#pragma GCC unroll 6
          for (int t = 0; t < Tokens; ++t) {
            chains[t][v] = multiply_add(splat(in[t][k + i]), value, chains[t][v]);
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < 2 * Panels; ++v) {
      const Scales scales = start.scales(v / 2, v % 2);
#pragma GCC unroll 6
      for (int t = 0; t < Tokens; ++t) {
        Vec sum = chains[t][v];
        if (HasZeros) sum = multiply_add(scales.minus_zero, splat(in[t][sum_index]), sum);
        Vec& total = tokens[t].totals[panel + v / 2][v % 2];
        total = multiply_add(scales.scale, sum, total);
      }
    }
  }
}

template <bool HasZeros>
void multiply_decoded(const QuantLayout& layout, DecodedPanel block, int first, int end, int panel,
                      Token* tokens, int count) {
  constexpr decltype(&multiply_tile<1, 1, HasZeros, DecodedPanel>) kTiles[kTileTokens] = {
      multiply_tile<1, 1, HasZeros>, multiply_tile<2, 1, HasZeros>, multiply_tile<3, 1, HasZeros>,
      multiply_tile<4, 1, HasZeros>, multiply_tile<5, 1, HasZeros>, multiply_tile<6, 1, HasZeros>};
  for (int t = 0; t < count; t += kTileTokens) {
    kTiles[std::min(kTileTokens, count - t) - 1](layout, block, first, end, panel, tokens + t);
  }
}

template <class Codes>
void multiply(const QuantLayout& layout, const char* panels, Token* tokens, int count) {
  constexpr bool kHasZeros = Codes::kHasZeros;
  const int64_t stride = layout.panel_bytes();
  const auto packed = [&](int panel, int column) {
    return PackedPanels<Codes>{layout, panels + panel * stride + layout.span_offset(column),
                               stride};
  };
  if (count == 1) {
    return multiply_tile<1, 4, kHasZeros>(layout, packed(0, 0), 0, layout.columns, 0, tokens);
  }
  Vec block[DecodedPanel::kMaxVectors];
  for (int first = 0; first < layout.columns; first += kBlockColumns) {
    const int end = std::min(first + kBlockColumns, layout.columns);
    for (int panel = 0; panel < kTaskPanels; ++panel) {
      decode(packed(panel, first), end - first, block);
      multiply_decoded<kHasZeros>(layout, {block}, first, end, panel, tokens, count);
    }
  }
}

template <class Codes>
void run_task(const QuantGemmParams& p, const GemmTask& task) {
  const char* matrix = p.weights.data + task.matrix * p.weights.stride;
  QuantLayout layout(p.weights);
  std::memcpy(&layout.kind, matrix, sizeof layout.kind);
  const int count = task.end - task.first, rows_per_input = p.input_order ? 1 : p.rows_per_input;
  Token tokens[kTaskTokens];
  for (int t = 0; t < count; ++t) {
    const int row = p.row(task.matrix, task.first + t) / rows_per_input;
    tokens[t] = {reinterpret_cast<const float*>(p.scratch) + row * prepared_width(layout), {}};
  }
  multiply<Codes>(layout, matrix + layout.panel_offset(task.panel), tokens, count);
  for (int i = 0; i < kTaskPanels; ++i) {
    const char* row_scales = matrix + layout.panel_offset(task.panel + i);
    for (int t = 0; t < count; ++t) {
      const Vec sums[] = {tokens[t].totals[i][0] * (Vec)words_at(row_scales),
                          tokens[t].totals[i][1] * (Vec)words_at(row_scales + sizeof(Vec))};
      write_panel(p, p.row(task.matrix, task.first + t), task.panel + i, sums);
    }
  }
}

}  // namespace

int64_t quant_scratch_bytes(const MatrixShape& shape, bool is_reordered, int input_rows,
                            int output_rows) {
  if (shape.format.element == Element::kBf16) {
    return is_reordered ? sizeof(float) * output_rows * shape.columns : 0;
  }
  const int rows = is_reordered ? output_rows : input_rows;
  return sizeof(float) * rows * prepared_width(QuantLayout(shape));
}

bool has_fp8_inputs() { return false; }

void quant_gemm(const QuantGemmParams& p, Workspace) {
  if (p.weights.format.element == Element::kBf16) return bf16_gemm(p);
  with_codes(p.weights.format.element, [&](auto codes) {
    prepare_inputs<decltype(codes)>(p);
    for_each_task(p, [&](const GemmTask& task) { run_task<decltype(codes)>(p, task); });
  });
}

}  // namespace tandem
