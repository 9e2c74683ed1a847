// The kernel of quant_gemm for GPUs other than Hopper. A thread block takes a tile of tokens that
// go to one matrix, and a warp streams a run of one of that matrix's strips through a ring buffer
// in shared memory.
//
// For a few tokens, the warps share a strip and divide the inputs, which keeps enough loads in
// flight. For many, each warp has its own strip, and they share the tokens.
#pragma once

#include "quant_gemm_mma.cuh"

namespace tandem {

template <class W, int Tokens, int RowWarps, int InputWarps, int Kilobytes>
struct Tiling {
  static_assert(RowWarps == 1 || InputWarps == 1);
  using Weights = W;
  static constexpr int kTokens = Tokens, kRowWarps = RowWarps, kInputWarps = InputWarps;
  static constexpr int kWarps = RowWarps * InputWarps;
  static constexpr int kStages =
      (Kilobytes << 10) / (InputWarps * Tokens * 128 + kWarps * W::kBytes);
  static constexpr int kAhead = kStages - (RowWarps > 1);
  static_assert(kAhead > 0);

  struct Slot {
    Bf16x8 codes[W::kTiles * 16 * W::kBits];
    typename W::Groups groups;
  };
  struct Ring {
    Bf16x8 x[kStages][InputWarps][Tokens * 8];
    Slot weights[kStages][kWarps];
  };
  static_assert(InputWarps == 1 || 32 * kWarps * sizeof(Sums<Tokens>) <= sizeof(Ring));
};

// Copies one warp's run of stages into the ring, and its share of x.
template <class T>
class StageLoader {
 public:
  __device__ StageLoader(const Gemm& g, TokenTile tile, int strip, int split, int splits) : g_(g) {
    const int all = W::count(g.layout), each = ceil_div(all, splits), lane = threadIdx.x % 32;
    const int64_t own = min(strip, g.layout.strips - 1);
    const char* matrix = g.matrix(tile.matrix) + 16 * lane;
    stage_ = split * each;
    length = min(each, all - stage_);
    codes_ = matrix + (own * all + stage_) * kCodeBytes;
    groups_ = matrix + g.layout.scales + own * g.layout.groups * kGroupBytes;
    const int groups = min(g.layout.groups, max(W::kInputs >> g.layout.group_shift, 1));
    copies_groups_ = W::kBits < 16 && 16 * lane < groups * kGroupBytes;
    offset_ = stage_ * 128 + threadIdx.x % 8 * 16;
  }

  __device__ void find_tokens(TokenTile tile) {
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const int token = tile.first + own_token(i);
      x_[i] = token < tile.end ? g_.input_bytes(g_.row(tile.matrix, token)) : nullptr;
    }
  }

  __device__ void next_weights(typename T::Slot& weights) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kCodeBytes / 512; ++i) {
      copy_async(weights.codes + 32 * i + lane, codes_ + 512 * i, true);
    }
    if (copies_groups_) {
      copy_async(weights.groups + lane, groups_ + W::groups_offset(g_.layout, stage_), true);
    }
    codes_ += kCodeBytes, ++stage_;
  }

  // Tokens that the tile lacks stay as they are, and so spoil only sums that are not written.
  __device__ void next_tokens(Bf16x8* tile) {
    const bool exists = offset_ < g_.row_bytes;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      Bf16x8* target = tile + tile_index<T::kTokens>(own_token(i), threadIdx.x % 8);
      if (x_[i]) copy_async(target, x_[i] + (exists ? offset_ : 0), exists);
    }
    offset_ += 128;
  }

  int length;  // in stages; may be 0 or less

 private:
  using W = typename T::Weights;
  static constexpr int kCodeBytes = W::kTiles * sizeof(typename W::Tile),
                       kGroupBytes = group_bytes(W::kElement);
  static constexpr int kAtOnce = 4 * T::kRowWarps;
  static constexpr int kOwnTokens = (T::kTokens + kAtOnce - 1) / kAtOnce;

  static __device__ int own_token(int i) { return threadIdx.x / 8 % kAtOnce + i * kAtOnce; }

  const Gemm& g_;
  const char *codes_, *groups_, *x_[kOwnTokens];
  int stage_, offset_;
  bool copies_groups_;
};

template <class T>
__device__ void accumulate_stage(Sums<T::kTokens>& sums, const typename T::Slot& weights,
                                 const Bf16x8* tokens, const WeightLayout& layout) {
  using W = typename T::Weights;
  const Dequantizer<W> dequantize(weights.codes, weights.groups, layout);
  if constexpr (W::kFp8Inputs) {
    accumulate_fp8<T::kTokens>(sums, dequantize, tokens);
  } else {
    accumulate<T::kTokens>(sums, dequantize, tokens);
  }
}

// blockIdx.z and x give the token tile, so that a band of tiles runs at once and finds its weights
// in the L2 cache. blockIdx.y gives the strips and the split.
template <class T>
__global__ void __launch_bounds__(32 * T::kWarps)
    quant_gemm_kernel(const __grid_constant__ Gemm g) {
  extern __shared__ __align__(1024) Bf16x8 shared[];
  wait_for_prior_kernels();
  const TokenTile tile = TileFinder<T::kTokens>(g)(blockIdx.z * gridDim.x + blockIdx.x);
  if (tile.end == 0) return;
  const int warp = threadIdx.x / 32;
  const int strip = blockIdx.y / g.splits * T::kRowWarps + warp % T::kRowWarps;
  const int split = blockIdx.y % g.splits * T::kInputWarps + warp / T::kRowWarps;
  auto& ring = *reinterpret_cast<typename T::Ring*>(shared);
  const auto weights = [&](int stage) -> auto& { return ring.weights[stage][warp]; };
  const auto tokens = [&](int stage) -> Bf16x8* { return ring.x[stage][warp / T::kRowWarps]; };
  StageLoader<T> loader(g, tile, strip, split, g.splits * T::kInputWarps);
  loader.find_tokens(tile);
#pragma unroll 1
  for (int at = 0; at < T::kAhead; ++at) {
    if (at < loader.length) loader.next_weights(weights(at)), loader.next_tokens(tokens(at));
    commit_copy_group();
  }

  Sums<T::kTokens> sums = {};
  const auto after = [](int stage) { return stage + 1 < T::kStages ? stage + 1 : 0; };
  for (int at = 0, full = 0, empty = T::kAhead % T::kStages; at < loader.length; ++at) {
    wait_copy_groups<T::kAhead - 1>();
    T::kRowWarps > 1 ? __syncthreads() : __syncwarp();
    accumulate_stage<T>(sums, weights(full), tokens(full), g.layout);
    __syncwarp();
    if (at + T::kAhead < loader.length) {
      loader.next_weights(weights(empty));
      loader.next_tokens(tokens(empty));
    }
    commit_copy_group();
    full = after(full), empty = after(empty);
  }
  if constexpr (T::kInputWarps > 1) {
    reduce_across_warps<T::kTokens, T::kWarps>(sums, reinterpret_cast<float4*>(shared));
  }
  if (warp >= T::kRowWarps) return;
  Epilogue<T::kTokens, T::Weights::kFp8Inputs> finish(g, strip);
  finish.load(tile);
  finish(sums, blockIdx.y % g.splits);
}

template <class T>
void run_tiling(Gemm g, Workspace workspace) {
  constexpr int kBand = 8;
  const int tiles = count_tiles(g, T::kTokens), across = ceil_div(g.layout.strips, T::kRowWarps);
  if (T::kInputWarps == 1) {
    g.splits = std::clamp(2 * num_sms() / (tiles * across), 1, max_splits(g, workspace));
    g.partials = static_cast<float*>(workspace.data);
  }
  const int band = std::min(tiles, kBand);
  launch_with_large_smem<quant_gemm_kernel<T>, sizeof(typename T::Ring)>(
      dim3(band, across * g.splits, ceil_div(tiles, band)), 32 * T::kWarps, g);
  reduce_splits(g);
}

}  // namespace tandem
