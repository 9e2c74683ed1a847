// LoRA on the CPU. One task is one part of one tile, whose tokens take turns.
#include "../lora.h"

#include <vector>

#include "thread_pool.h"
#include "vec.h"

namespace tandem {
namespace {

constexpr int kRows = 8;  // of A, which are summed side by side

Vec load_bf16(const Bf16* from) {
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
}

// low = scale * A * x
void shrink(const float* x, int inputs, const Bf16* a, const LoraEntry& entry, float* low) {
  const int64_t stride = lora_padded(inputs);
  for (int first = 0; first < entry.rank; first += kRows) {
    Vec sums[kRows] = {};
    for (int i = 0; i < inputs; i += kLanes) {
      const Vec values = load(x + i, inputs - i);
      for (int r = 0; r < kRows; ++r) {
        sums[r] = multiply_add(load_bf16(a + (first + r) * stride + i), values, sums[r]);
      }
    }
    for (int r = 0; r < kRows; ++r) low[first + r] = entry.scale * sum_lanes(sums[r]);
  }
}

// out += B * low
void expand(const float* low, int rank, const uint32_t* b, float* out, int outputs) {
  const int64_t stride = lora_padded(outputs);
  for (int i = 0; i < outputs; i += kLanes) {
    Vec even{}, odd{};
    for (int r = 0; r < rank; r += 2) {
      Bits pairs;
      std::memcpy(&pairs, b + r / 2 * stride + i, sizeof pairs);
      even = multiply_add((Vec)(pairs << 16), splat(low[r]), even);
      odd = multiply_add((Vec)(pairs & 0xffff0000), splat(low[r + 1]), odd);
    }
    store(out + i, load(out + i, outputs - i) + (even + odd), outputs - i);
  }
}

}  // namespace

void add_lora(const LoraParams& p) {
  float* out = static_cast<float*>(p.out);
  parallel_for(p.tiles.count * p.num_parts, [&](int task) {
    const int tile = task / p.num_parts, slot = p.tiles.slots[tile];
    if (slot < 0) return;
    const LoraPart part = p.parts[task % p.num_parts];
    const LoraEntry entry = *p.entry(slot, task % p.num_parts);
    const auto* a = reinterpret_cast<const Bf16*>(p.slot_at(slot) + entry.a);
    const auto* b = reinterpret_cast<const uint32_t*>(p.slot_at(slot) + entry.b);
    std::vector<float> low(entry.rank);
    for (int i = 0; entry.rank && i < kLoraTile; ++i) {
      const int64_t token = p.tiles.tokens[tile * kLoraTile + i];
      if (token < 0) break;
      shrink(p.x + token * p.x_width + part.first_input, part.inputs, a, entry, low.data());
      float* own = out + token * p.out_width + part.first_output;
      expand(low.data(), entry.rank, b, own, part.outputs);
    }
  });
  if (p.gated) swiglu(out, p.scales, p.activation, p.gated, p.out_width / 2, p.tokens);
}

}  // namespace tandem
