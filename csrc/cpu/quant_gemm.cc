// GEMM with weights of 8 or 4 bits, float32 inputs and float32 sums.
//
// The inputs are first prepared in the scratch. Then a task with a few tokens decodes its weights
// in registers, and one with more decodes a block at a time, which all its tokens share.
#include "quant_tile.h"

namespace tandem {
namespace {

constexpr int kFewTokens = 16;
constexpr int kPreparedRows = 8;  // in a task
constexpr int kCacheLine = 64;

// A prepared row is the padded inputs times their codes' factors, and then each span's sum.
int64_t prepared_width(const QuantLayout& layout) { return layout.columns + layout.spans(); }

template <class Codes>
void prepare_row(const float* input, const int* order, int columns, const QuantLayout& layout,
                 float* out) {
  if (order) {
    reorder(input, order, columns, out);
    input = out;
  }
  Vec factors;
  for (int i = 0; i < kLanes; ++i) factors[i] = Codes::factor(i % Codes::kInputs);
  float* sums = out + layout.columns;
  for (int first = 0; first < layout.columns; first += layout.span) {
    Vec sum{};
    for (int k = first; k < std::min(first + layout.span, layout.columns); k += kLanes) {
      const Vec values = k < columns ? load(input + k, columns - k) : Vec{};
      sum += values;
      store(out + k, values * factors);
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

// A task's panels, and its tokens.
template <class Codes>
struct Product {
  static constexpr bool kHasZeros = Codes::kHasZeros;
  QuantLayout layout;
  const char* panels;
  TokenSums* tokens;
  int count;

  PackedPanels<Codes> packed(int panel, int column) const {
    const int64_t stride = layout.panel_bytes();
    return {layout, panels + panel * stride + layout.span_offset(column), stride};
  }

  // Fewer tokens take more panels at once, to keep enough independent sums in flight.
  template <int Tokens, int Panels>
  void strip(int first) const {
    for (int panel = 0; panel < kTaskPanels; panel += Panels) {
      const Block block{panel, 0, layout.columns, layout.span};
      multiply_tile<Tokens, Panels, kHasZeros>(packed(panel, 0), block, tokens + first);
    }
  }

  void multiply_packed() const {
    // The tiles prefetch all but the start of each panel.
    const int64_t stride = layout.panel_bytes();
    for (int offset = 0; offset < kPrefetch; offset += kCacheLine) {
      for (int i = 0; i < kTaskPanels; ++i) __builtin_prefetch(panels + i * stride + offset);
    }
    int first = 0;
    for (; first + 4 <= count; first += 4) strip<4, 1>(first);
    switch (count - first) {
      case 1: return strip<1, 4>(first);
      case 2: return strip<2, 2>(first);
      case 3: return strip<3, 1>(first);
    }
  }

  void multiply_decoded() const {
    constexpr void (*kTiles[kTileTokens])(DecodedPanel, Block, TokenSums*) = {
        multiply_tile<1, 1, kHasZeros>, multiply_tile<2, 1, kHasZeros>,
        multiply_tile<3, 1, kHasZeros>, multiply_tile<4, 1, kHasZeros>,
        multiply_tile<5, 1, kHasZeros>, multiply_tile<6, 1, kHasZeros>};
    const int block_lines = layout.span_offset(DecodedPanel::kColumns) / kCacheLine;
    const int lines_per_tile = ceil_div(block_lines, ceil_div(count, kTileTokens));
    Vec decoded[DecodedPanel::kMaxVectors];
    for (int first = 0; first < layout.columns; first += DecodedPanel::kColumns) {
      const int end = std::min(first + DecodedPanel::kColumns, layout.columns);
      for (int panel = 0; panel < kTaskPanels; ++panel) {
        decode(packed(panel, first), end - first, decoded);
        // The next block arrives from memory while this one is multiplied.
        const char* next = panel + 1 < kTaskPanels ? packed(panel + 1, first).at
                           : end < layout.columns  ? packed(0, end).at
                                                   : packed(kTaskPanels, 0).at;
        for (int t = 0; t < count; t += kTileTokens) {
          for (int i = 0; i < lines_per_tile; ++i, next += kCacheLine)
            __builtin_prefetch(next, 0, 2);
          kTiles[std::min(kTileTokens, count - t) - 1]({decoded}, {panel, first, end, layout.span},
                                                       tokens + t);
        }
      }
    }
  }
};

template <class Codes>
void run_task(const QuantGemmParams& p, const GemmTask& task) {
  const char* matrix = p.weights.data + task.matrix * p.weights.stride;
  QuantLayout layout(p.weights);
  std::memcpy(&layout.kind, matrix, sizeof layout.kind);
  const int count = task.end - task.first, rows_per_input = p.input_order ? 1 : p.rows_per_input;
  const int64_t width = prepared_width(layout), stride = layout.panel_bytes();
  TokenSums tokens[kTaskTokens];
  for (int t = 0; t < count; ++t) {
    const int row = p.row(task.matrix, task.first + t) / rows_per_input;
    const float* in = reinterpret_cast<const float*>(p.scratch) + row * width;
    tokens[t] = {in, in + layout.columns, {}};
  }
  const Product<Codes> product{layout, matrix + layout.panel_offset(task.panel), tokens, count};
  count <= kFewTokens ? product.multiply_packed() : product.multiply_decoded();
  for (int t = 0; t < count; ++t) {
    for (int i = 0; i < kTaskPanels; ++i) {
      const char* row_scales = product.panels + i * stride;
      const Vec sums[] = {tokens[t].totals[2 * i] * (Vec)words_at(row_scales),
                          tokens[t].totals[2 * i + 1] * (Vec)words_at(row_scales + sizeof(Vec))};
      write_panel(p, task.matrix, task.first + t, task.panel + i, sums);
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

void norm_quant_gemm(const ResidualNorm& norm, const QuantGemmParams& p, Workspace workspace) {
  write_normed_inputs(norm, p);
  quant_gemm(p, workspace);
}

void quant_gemm(const QuantGemmParams& p, Workspace) {
  if (p.weights.format.element == Element::kBf16) return bf16_gemm(p);
  with_codes(p.weights.format.element, [&](auto codes) {
    prepare_inputs<decltype(codes)>(p);
    for_each_task(p, [&](const GemmTask& task) { run_task<decltype(codes)>(p, task); });
  });
}

}  // namespace tandem
