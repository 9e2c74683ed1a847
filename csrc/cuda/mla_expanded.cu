// Expands cached latent vectors to each head's keys and values, for mla_expanded_attention.cu.
//
// The heads' matrices are held once, packed for the absorbed form. They are unpacked into the
// scratch, where one matmul applies them all.
#include "../mla_expanded.h"

#include "launch.cuh"

#if TANDEM_ARCH == 90
#include <algorithm>

#include "mla_expanded.cuh"
#include "quant_gemm_layout.cuh"

namespace tandem {
namespace expanded {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32, kRankVecs = kRank / 8;

// A vec of a row, in a packed bfloat16 matrix of `columns`.
__device__ Bf16x8 load_packed(const char* matrix, int columns, int row, int vec) {
  const int tile = row / kStripRows * (columns / kTileInputs) + vec / 8;
  const int word = first_bit(16, vec % 8 / 2, row / 2 % 2, vec % 2 * 2 + row % 2, 0) / 32;
  return reinterpret_cast<const Bf16x8*>(matrix)[(tile * 32 + word) * 8 + row % kStripRows / 4];
}

// A thread writes one vec of eight rows. blockIdx is (rows, keys or values, head).
__global__ void __launch_bounds__(kThreads)
    unpack_heads_kernel(const QuantWeights keys, const QuantWeights values, Bf16x8* out) {
  const int index = blockIdx.x * kThreads + threadIdx.x, head = blockIdx.z;
  const int first = index / kRankVecs * 8, vec = index % kRankVecs;
  const bool is_value = blockIdx.y;
  Bf16x8 square[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    square[i] = is_value
                    ? load_packed(values.data + head * values.stride, kRank, first + i, vec)
                    : load_packed(keys.data + head * keys.stride, kHead, 8 * vec + i, first / 8);
  }
  wait_for_prior_kernels();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    Bf16x8 row;
#pragma unroll
    for (int j = 0; j < 8; ++j) row.at[j] = is_value ? square[i].at[j] : square[j].at[i];
    out[((2 * head + is_value) * kHead + first + i) * kRankVecs + vec] = row;
  }
}

__device__ uint4 load_latent(const KVCache& cache, int block, int slot, int vec) {
  if (!cache.is_quantized()) return reinterpret_cast<uint4*>(cache.vector(block, 0, slot))[vec];
  const uint2 codes = reinterpret_cast<uint2*>(cache.vector<char>(block, 0, slot))[vec];
  const float scale = *cache.scale(block, 0, slot);
  return cache.element == KVElement::kFp8 ? dequantize_fp8(codes, scale)
                                          : dequantize_int8(codes, scale);
}

// A warp copies one position from the cache to its row of the scratch.
__global__ void __launch_bounds__(kThreads)
    gather_latents_kernel(const State s, const KVCache cache, const __grid_constant__ Pass pass,
                          const Scratch scratch) {
  wait_before_next_kernel();  // a matmul may read its weights before it waits
  const int row = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  const Segment& segment = pass.find(&Segment::first_row, row);
  const int position = segment.begin + row - segment.first_row;
  const int first = s.step.offsets[segment.entry], end = s.step.offsets[segment.entry + 1];
  uint4 latents[kRankVecs / 32] = {}, rotated = {};
  if (first < end && position < segment.end && position <= s.step.positions[end - 1]) {
    const int* blocks = s.batch.blocks_of(s.step.entries[segment.entry].row);
    const int block = blocks[position / cache.block_size], slot = position % cache.block_size;
#pragma unroll
    for (int i = 0; i < kRankVecs / 32; ++i) {
      latents[i] = load_latent(cache, block, slot, 32 * i + lane);
    }
    rotated = reinterpret_cast<uint4*>(cache.rotated(block, slot))[lane % (kRopeDim / 8)];
  }
#pragma unroll
  for (int i = 0; i < kRankVecs / 32; ++i) {
    reinterpret_cast<uint4*>(scratch.latents + int64_t{row} * kRank)[32 * i + lane] = latents[i];
  }
  if (lane < kRopeDim / 8) {
    reinterpret_cast<uint4*>(scratch.rotated + int64_t{row} * kRopeDim)[lane] = rotated;
  }
}

int whole_tiles(int count) { return ceil_div(count, kTile) * kTile; }

// Sums are carried only if the contexts do not all fit.
Scratch divide_scratch(const ExpandedAttentionParams& p) {
  const int64_t heads = p.queries.heads, weights = heads * 2 * kHead * kRank;
  const int64_t row_bytes = sizeof(Bf16) * (kRank + kRopeDim + heads * 2 * kHead);
  int64_t wanted = 0, room = p.scratch_bytes - weights * sizeof(Bf16);
  for (int i = 0; i < p.entries - p.first_entry; ++i) wanted += whole_tiles(p.chunks[i].context);
  if (wanted * row_bytes > room) room -= p.tokens * heads * sizeof(PartialRow<kHead>);
  const int64_t rows = std::min(wanted, room / row_bytes / kTile * kTile);
  if (rows <= 0) throw std::invalid_argument("the scratch has no room for expanded keys");
  Scratch s{reinterpret_cast<Bf16*>(p.scratch)};
  s.latents = s.weights + weights;
  s.rotated = s.latents + rows * kRank;
  s.keys_and_values = s.rotated + rows * kRopeDim;
  s.carried = reinterpret_cast<PartialRow<kHead>*>(s.keys_and_values + rows * heads * 2 * kHead);
  s.rows = rows;
  return s;
}

void run_pass(const ExpandedAttentionParams& p, const Pass& pass, const Scratch& scratch,
              Workspace workspace) {
  launch(gather_latents_kernel, pass.rows / kWarps, kThreads, p.state, p.cache, pass, scratch);
  matmul(scratch.latents, {scratch.weights, p.queries.heads * 2 * kHead, kRank}, nullptr,
         scratch.keys_and_values, false, pass.rows, workspace);
  attend(p, pass, scratch, workspace);
}

void run(const ExpandedAttentionParams& p, Workspace workspace) {
  if (p.cache.head_dim != kRank || p.cache.rope_dim != kRopeDim) {
    throw std::invalid_argument("the latent cache must be 512 + 64 wide");
  }
  const Scratch scratch = divide_scratch(p);
  launch(unpack_heads_kernel, dim3(kHead / 8 * kRankVecs / kThreads, 2, p.queries.heads), kThreads,
         p.key_weights, p.value_weights, as_vecs(scratch.weights));
  rotate_queries(p.state, p.queries, p.tokens);
  Pass pass{};
  for (int entry = p.first_entry; entry < p.entries; ++entry) {
    const auto [tokens, context] = p.chunks[entry - p.first_entry];
    for (int begin = p.first_key, end; begin < context; begin = end) {
      end = std::min(context, begin + scratch.rows - pass.rows);
      pass.segments[pass.count++] = {entry, begin, end, pass.rows, pass.tiles};
      pass.rows += whole_tiles(end - begin), pass.tiles += ceil_div(tokens, kTile);
      if (pass.rows < scratch.rows && pass.count < Pass::kMaxSegments) continue;
      run_pass(p, pass, scratch, workspace);
      pass = {};
    }
  }
  if (pass.count) run_pass(p, pass, scratch, workspace);
}

}  // namespace
}  // namespace expanded

void expanded_latent_attention(const ExpandedAttentionParams& p, Workspace workspace) {
  expanded::run(p, workspace);
}

}  // namespace tandem
#else
void tandem::expanded_latent_attention(const ExpandedAttentionParams&, Workspace) {
  throw std::invalid_argument("expanded latent attention needs Hopper");
}
#endif
