// LoRA on a GPU, in two kernels. blockIdx.y is a tile of tokens, and blockIdx.z a part.
//
// `shrink_kernel` multiplies by A. A block takes a span of the inputs and leaves its sums in
// float32, so that one token's matrix is read by many SMs. `expand_kernel` adds up the spans in
// order, and multiplies by B. Both load the tensor cores' operands straight from global memory:
// a sum may take its terms in any order that both operands share, so a lane takes whole vecs.
//
// Both find their adapter and prefetch its matrices while earlier kernels still run.
#include "../lora.h"
#include "folded_norm.cuh"
#include "tiles.cuh"

namespace tandem {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kWarpInputs = kLoraSpan / kWarps;
constexpr int kRoundOutputs = 32 * kWarps;  // what a block writes at a time
constexpr int kRowPadding = 8;              // spreads the rows of `low` over the memory banks
static_assert(kThreads == kLoraTile * kLoraTile);

// These are read before the wait for prior kernels, when L1 may still hold an earlier step's.
__device__ LoraEntry load_entry(const LoraParams& p, int slot, int part) {
  if (slot < 0) return {};
  const LoraEntry* e = p.entry(slot, part);
  return {__ldcg(&e->a), __ldcg(&e->b), __ldcg(&e->rank), __ldcg(&e->scale)};
}

__device__ int load_token(const LoraParams& p, int row) {
  return __ldcg(p.tiles.tokens + blockIdx.y * kLoraTile + row);
}

__device__ void leave() {
  if (!blockIdx.x && !blockIdx.y && !blockIdx.z) wait_for_prior_kernels();
}

__device__ float* partials_of(const LoraParams& p, int row, int part) {
  const int64_t place = blockIdx.y * kLoraTile + row;
  return p.partials + (place * p.num_parts + part) * p.spans() * p.max_rank;
}

__device__ uint4 load_vec_if(bool exists, const void* from) {
  return exists ? *static_cast<const uint4*>(from) : uint4{};
}

__global__ void __launch_bounds__(kThreads, 3) shrink_kernel(const LoraParams p) {
  __shared__ float of_warp[kWarps][kLoraTile][kLoraTile + kRowPadding];
  start_next_kernel();
  const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int slot = __ldcg(p.tiles.slots + blockIdx.y);
  const int64_t tokens[] = {load_token(p, row), load_token(p, row + 8)};
  const LoraPart part = p.parts[blockIdx.z];
  const LoraEntry entry = load_entry(p, slot, blockIdx.z);
  if (!entry.rank || blockIdx.x * kLoraSpan >= part.inputs) return leave();

  const int64_t stride = lora_padded(part.inputs);
  const Bf16* a = reinterpret_cast<const Bf16*>(p.slot_at(slot) + entry.a);
  const int line = blockIdx.x * kLoraSpan + threadIdx.x % 16 * 64;
  for (int r = threadIdx.x / 16; r < entry.rank && line < stride; r += 16) {
    prefetch_to_l2(a + r * stride + line);
  }
  wait_without_starting_next();

  const int first = blockIdx.x * kLoraSpan + warp * kWarpInputs + 8 * quarter;
  uint4 x[kWarpInputs / 32][2];
#pragma unroll
  for (int k = 0; k < kWarpInputs / 32; ++k) {
    for (int h = 0; h < 2; ++h) {
      const Bf16* from = p.x + tokens[h] * p.x_width + part.first_input + first + 32 * k;
      x[k][h] = load_vec_if(tokens[h] >= 0 && first + 32 * k < part.inputs, from);
    }
  }
  for (int rank = 0; rank < entry.rank; rank += kLoraTile) {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < kWarpInputs / 16; ++i) {
      const int k = i / 2, h = i % 2, column = first + 32 * k;
      const uint4 w = load_vec_if(column < stride, a + (rank + 8 * h + row) * stride + column);
      mma(sums[h], {x[k][0].x, x[k][1].x, x[k][0].y, x[k][1].y}, w.x, w.y);
      mma(sums[h], {x[k][0].z, x[k][1].z, x[k][0].w, x[k][1].w}, w.z, w.w);
    }
    if (rank) __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      of_warp[warp][row + i % 4 / 2 * 8][i / 4 * 8 + 2 * quarter + i % 2] = sums[i / 4][i % 4];
    }
    __syncthreads();
    const int own_row = threadIdx.x / kLoraTile, own_rank = threadIdx.x % kLoraTile;
    float total = 0;
    for (int w = 0; w < kWarps; ++w) total += of_warp[w][own_row][own_rank];
    partials_of(p, own_row, blockIdx.z)[blockIdx.x * p.max_rank + rank + own_rank] = total;
  }
}

// One part of one tile, as a lane of `expand_kernel` sees it. The lane has eight neighbouring
// outputs for each of two tokens.
struct Expansion {
  LoraPart part;
  LoraEntry entry;
  const uint32_t* b;
  Bf16* low;  // [kLoraTile, width] in shared memory: scale * A * x
  int index, width;

  __device__ void begin(const LoraParams& p, int slot, int part_index, Bf16* memory) {
    index = part_index, part = p.parts[index], entry = load_entry(p, slot, index);
    b = reinterpret_cast<const uint32_t*>(p.slot_at(slot) + entry.b);
    low = memory, width = p.max_rank + kRowPadding;
  }

  __device__ const uint32_t* pairs_at(int pair, int column) const {
    return b + int64_t{pair} * lora_padded(part.outputs) + column;
  }

  __device__ void prefetch(int first, int rounds) const {
    const int column = first + threadIdx.x / 8 * 32;
    if (column >= min(first + rounds * kRoundOutputs, part.outputs)) return;
    for (int pair = threadIdx.x % 8; 2 * pair < entry.rank; pair += 8) {
      prefetch_to_l2(pairs_at(pair, column));
    }
  }

  __device__ void sum_spans(const LoraParams& p) const {
    const int row = threadIdx.x / kLoraTile, spans = ceil_div(part.inputs, kLoraSpan);
    for (int r = threadIdx.x % kLoraTile; r < entry.rank; r += kLoraTile) {
      const float* partials = partials_of(p, row, index) + r;
      float total = 0;
      for (int first = 0; first < spans; first += 8) {
        float terms[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          terms[i] = first + i < spans ? partials[(first + i) * p.max_rank] : 0;
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) total += terms[i];
      }
      low[row * width + r] = to_act(entry.scale * total);
    }
  }

  // Output i of token h is sums[i % 4][2 * h + i / 4]. `first` is the warp's first.
  __device__ void multiply(int first, float (&sums)[4][4]) const {
    const int row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    for (int r = 0; r < entry.rank; r += kLoraTile) {
      const auto* upper = reinterpret_cast<const uint32_t*>(low + row * width + r) + quarter;
      const uint32_t* lower = upper + 4 * width;
      const uint32_t own[] = {upper[0], lower[0], upper[4], lower[4]};
      const uint4 b0 = load_vec_if(true, pairs_at(r / 2 + quarter, first + 4 * row));
      const uint4 b1 = load_vec_if(true, pairs_at(r / 2 + quarter + 4, first + 4 * row));
      mma(sums[0], own, b0.x, b1.x), mma(sums[1], own, b0.y, b1.y);
      mma(sums[2], own, b0.z, b1.z), mma(sums[3], own, b0.w, b1.w);
    }
  }

  __device__ int64_t offset(const LoraParams& p, int64_t token, int first) const {
    return token * p.out_width + part.first_output + first + threadIdx.x % 4 * 8;
  }

  __device__ bool has(int token, int first) const {
    return token >= 0 && first + threadIdx.x % 4 * 8 < part.outputs;
  }

  __device__ void load(const LoraParams& p, const int (&tokens)[2], int first,
                       Bf16x8 (&values)[2]) const {
    for (int h = 0; h < 2; ++h) {
      const Bf16* from = static_cast<const Bf16*>(p.out) + offset(p, tokens[h], first);
      values[h] = has(tokens[h], first) ? *as_vecs(from) : Bf16x8{};
    }
  }

  __device__ void add(int first, Bf16x8 (&values)[2]) const {
    if (!entry.rank) return;
    float sums[4][4] = {};
    multiply(first, sums);
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      Bf16& value = values[j / 8].at[j % 8];
      value = to_act(to_float(value) + sums[j % 4][j / 4]);
    }
  }

  // For outputs in float32, or in no whole vecs.
  __device__ void add_one_by_one(const LoraParams& p, const int (&tokens)[2], int first) const {
    float sums[4][4] = {};
    multiply(first, sums);
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      if (!has(tokens[j / 8], first + j % 8)) continue;
      const int64_t at = offset(p, tokens[j / 8], first + j % 8);
      if (p.out_is_float) {
        static_cast<float*>(p.out)[at] += sums[j % 4][j / 4];
      } else {
        Bf16& value = static_cast<Bf16*>(p.out)[at];
        value = to_act(to_float(value) + sums[j % 4][j / 4]);
      }
    }
  }
};

enum class Output { kVecs, kValues, kSwiglu, kGated };

template <Output Kind>
__global__ void __launch_bounds__(kThreads, Kind < Output::kSwiglu ? 3 : 2)
    expand_kernel(const LoraParams p, int rounds) {
  constexpr int kParts = Kind == Output::kSwiglu || Kind == Output::kGated ? 2 : 1;
  extern __shared__ Bf16 low[];
  start_next_kernel();
  const int slot = __ldcg(p.tiles.slots + blockIdx.y), start = blockIdx.x * rounds * kRoundOutputs;
  const int tokens[] = {load_token(p, threadIdx.x % 32 / 4),
                        load_token(p, threadIdx.x % 32 / 4 + 8)};
  Expansion parts[kParts];
  for (int i = 0; i < kParts; ++i) {
    parts[i].begin(p, slot, blockIdx.z + i, low + i * kLoraTile * (p.max_rank + kRowPadding));
  }
  const bool has_work = kParts == 2 ? load_token(p, 0) >= 0 : parts[0].entry.rank > 0;
  const int end = min(start + rounds * kRoundOutputs, parts[0].part.outputs);
  if (!has_work || start >= end) return leave();
  for (int i = 0; i < kParts; ++i) parts[i].prefetch(start, rounds);
  wait_without_starting_next();

  // A round's outputs are loaded during the one before.
  int first = start + threadIdx.x / 32 * 32;
  Bf16x8 next[kParts][2];
  for (int i = 0; i < kParts; ++i) {
    if (Kind != Output::kValues) parts[i].load(p, tokens, first, next[i]);
  }
  [[maybe_unused]] float scales[2];
  for (int h = 0; kParts == 2 && h < 2; ++h) scales[h] = token_scale(p.scales, max(tokens[h], 0));
  for (int i = 0; i < kParts; ++i) parts[i].sum_spans(p);
  __syncthreads();
  for (; first < end; first += kRoundOutputs) {
    if constexpr (Kind == Output::kValues) {
      parts[0].add_one_by_one(p, tokens, first);
    } else {
      Bf16x8 values[kParts][2];
      for (int i = 0; i < kParts; ++i) {
        values[i][0] = next[i][0], values[i][1] = next[i][1];
        if (first + kRoundOutputs < end) parts[i].load(p, tokens, first + kRoundOutputs, next[i]);
      }
      for (int i = 0; i < kParts; ++i) parts[i].add(first, values[i]);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        Bf16* to = static_cast<Bf16*>(p.out) + parts[0].offset(p, tokens[h], first);
        if constexpr (kParts == 2) {
          to = p.gated + int64_t{tokens[h]} * (p.out_width / 2) + first + threadIdx.x % 4 * 8;
          values[0][h] = gate_vec<Kind == Output::kSwiglu>(p.activation, scales[h], values[0][h],
                                                           values[1][h]);
        }
        if (parts[0].has(tokens[h], first)) *as_vecs(to) = values[0][h];
      }
    }
  }
}

}  // namespace

void add_lora(const LoraParams& p) {
  launch(shrink_kernel, dim3(p.spans(), p.tiles.count, p.num_parts), kThreads, p);

  auto kernel = p.has_whole_vecs && !p.out_is_float ? expand_kernel<Output::kVecs>
                                                    : expand_kernel<Output::kValues>;
  if (p.gated) {
    require_multiple_of_8(p.out_width / 2);
    const bool is_swiglu = p.activation.is_swiglu();
    kernel = is_swiglu ? expand_kernel<Output::kSwiglu> : expand_kernel<Output::kGated>;
  }
  // A block sums the spans only once, so it takes more rounds while all SMs still have blocks.
  const int64_t outputs = p.gated ? p.max_outputs : p.out_width;
  const int64_t all_rounds = p.tiles.count * outputs / kRoundOutputs;
  const int rounds = min(1 + all_rounds / (4 * num_sms()), int64_t{8});
  const dim3 grid(ceil_div(p.max_outputs, rounds * kRoundOutputs), p.tiles.count,
                  p.gated ? 1 : p.num_parts);
  const size_t shared_bytes = 2 * kLoraTile * (p.max_rank + kRowPadding) * sizeof(Bf16);
  launch_with_smem(kernel, grid, kThreads, shared_bytes, p, rounds);
}

}  // namespace tandem
