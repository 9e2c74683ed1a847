// Packs a matrix into the layout of quant_layout.h.
#include <stdexcept>
#include <string>

#include "quant_codes.h"
#include "quant_layout.h"

namespace tandem {
namespace {

uint32_t bits_of(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

template <class T>
void put(char* array, int index, T value) {
  std::memcpy(array + index * sizeof value, &value, sizeof value);
}

// The layout with the smallest scales that lose nothing.
QuantLayout choose_layout(const PlainWeight& plain, const MatrixShape& shape) {
  QuantLayout layout(shape);
  const int64_t count = int64_t{shape.rows} * shape.format.groups(shape.columns);
  for (int64_t i = 0; layout.kind == ScaleKind::kBf16 && i < count; ++i) {
    if (bits_of(plain.scales[i]) & 0xffff) {
      throw std::invalid_argument("the FP4 scale " + std::to_string(plain.scales[i]) +
                                  " is not a bfloat16; put a common factor in row_scales");
    }
  }
  if (!shape.format.is_integer()) return layout;
  for (int64_t i = 0; i < count; ++i) {
    const float steps = plain.zeros[i] / layout.zero_step();
    const bool fits = steps >= 0 && steps <= kZeroMask && steps == static_cast<int>(steps);
    if (!fits || bits_of(plain.scales[i]) & kZeroMask) return layout;
  }
  layout.kind = ScaleKind::kWithZero;
  return layout;
}

void pack_scale(const QuantLayout& layout, float scale, float zero, int slot, char* to) {
  switch (layout.kind) {
    case ScaleKind::kNone: return;
    case ScaleKind::kBf16: return put(to, interleaved(slot), round_to_bf16(scale));
    case ScaleKind::kFloat: return put(to, slot, scale);
    case ScaleKind::kWithZero:
      return put(to, slot, bits_of(scale) | static_cast<uint32_t>(zero / layout.zero_step()));
    case ScaleKind::kFloatAndZero: put(to, slot, scale); return put(to, kPanel + slot, zero);
  }
}

template <class Codes>
void pack_row(const PlainWeight& plain, const MatrixShape& shape, const QuantLayout& layout,
              int64_t row, int slot, char* panel) {
  const uint8_t* codes = static_cast<const uint8_t*>(plain.codes) + row * shape.columns;
  const int mask = (1 << layout.bits) - 1, groups = shape.format.groups(shape.columns);
  put(panel, slot, plain.row_scales ? plain.row_scales[row] : 1.0f);
  for (int first = 0; first < shape.columns; first += layout.span) {
    char* to = panel + layout.span_offset(first);
    if (groups) {
      const int64_t group = row * groups + first / shape.format.group_size;
      pack_scale(layout, plain.scales[group], plain.zeros ? plain.zeros[group] : 0, slot, to);
    }
    to += layout.scale_bytes();
    const int size = std::min(layout.span, shape.columns - first);
    for (int input = 0; input < Codes::kInputs; ++input) {
      const int bit = Codes::bit(slot, input);
      char* byte = to + bit / 8;
      for (int k = input; k < size; k += Codes::kInputs, byte += sizeof(Bits)) {
        *byte |= (codes[first + k] & mask) << bit % 8;
      }
    }
  }
}

}  // namespace

int64_t quant_weight_bytes(const MatrixShape& shape) {
  const int panels = panel_count(shape);
  if (shape.format.element == Element::kBf16) return sizeof(Bits) * panels * shape.columns;
  return QuantLayout(shape).panel_offset(panels);
}

void pack_weight(const PlainWeight& plain, const MatrixShape& shape, char* packed) {
  if (shape.format.element == Element::kBf16) {
    return pack_bf16(static_cast<const Bf16*>(plain.codes), shape, reinterpret_cast<Bf16*>(packed));
  }
  const QuantLayout layout = choose_layout(plain, shape);
  put(packed, 0, layout.kind);
  with_codes(shape.format.element, [&](auto codes) {
    parallel_for(panel_count(shape), [&](int panel) {
      for (int slot = 0; slot < kPanel; ++slot) {
        const int row = row_in_slot(shape, panel, slot);
        if (row < 0) continue;
        pack_row<decltype(codes)>(plain, shape, layout, row, slot,
                                  packed + layout.panel_offset(panel));
      }
    });
  });
}

}  // namespace tandem
