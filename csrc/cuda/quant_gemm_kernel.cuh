// The kernel of quant_gemm. A thread block takes a tile of tokens that go to one matrix, and a warp
// streams a run of that matrix's weight tiles through a ring buffer in shared memory.
//
// For a few tokens, the warps share 32 outputs and divide the inputs, which keeps enough loads in
// flight. For many, each warp has its own outputs, and they share the tokens.
#pragma once

#include "quant_gemm_mma.cuh"

namespace tandem {

template <int Bits, int Tokens, int RowWarps, int InputWarps, int Kilobytes>
struct Tiling {
  static_assert(RowWarps == 1 || InputWarps == 1);
  using Weights = WeightTile<Bits>;
  static constexpr int kBits = Bits, kTokens = Tokens;
  static constexpr int kRowWarps = RowWarps, kInputWarps = InputWarps;
  static constexpr int kWarps = RowWarps * InputWarps;
  static constexpr int kStageBytes =
      InputWarps * Tokens * kQuantGroupSize * 2 + kWarps * sizeof(Weights);
  static constexpr int kStages = (Kilobytes << 10) / kStageBytes;
  // With wgmma, one stage's multiplications still run during the next stage.
  static constexpr bool kUsesWgmma = TANDEM_ARCH == 90 && RowWarps % 4 == 0 && Tokens >= 64;
  static constexpr int kAhead = kStages - (RowWarps > 1) - kUsesWgmma;
  static_assert(kAhead > 0);

  struct Ring {
    Bf16x8 x[kStages][InputWarps][Tokens * kQuantGroupSize / 8];
    Weights weights[kStages][kWarps];
  };
  using Sums = float[2][(Tokens + 7) / 8][4];  // [half, 8 tokens], as `mma` has them
};

// How blocks divide the work. blockIdx.z and x give the token tile, so that a band of tiles runs at
// once and finds its weights in the L2 cache. blockIdx.y gives the outputs and the split.
struct SplitK {
  int splits;       // of the inputs
  float* partials;  // [parts, rows of the output, outputs], if there are several
};

// The tokens [first, end) of those that go to a matrix.
struct TokenTile {
  int matrix, first, end;
};

// Tiles are numbered by matrix. Those beyond the last are empty.
template <int Tokens>
__device__ TokenTile find_tile(const QuantGemmParams& p, int index) {
  const auto tile = [](int matrix, int own, int size) {
    return TokenTile{matrix, own * Tokens, min(size, (own + 1) * Tokens)};
  };
  if (!p.expert_rows.counts) {
    const int each = ceil_div(p.tokens, Tokens);
    return index < each * p.weights.count ? tile(index / each, index % each, p.tokens)
                                          : TokenTile{};
  }
  const int lane = threadIdx.x % 32;
  for (int first = 0; first < p.weights.count; first += 32) {
    const int size = first + lane < p.weights.count ? p.expert_rows.counts[first + lane] : 0;
    int end = ceil_div(size, Tokens);
    for (int step = 1; step < 32; step *= 2) {
      const int lower = __shfl_up_sync(kFullWarp, end, step);
      end += lane >= step ? lower : 0;
    }
    if (const int holder = __ffs(__ballot_sync(kFullWarp, index < end)) - 1; holder >= 0) {
      const int own = __shfl_sync(kFullWarp, index - end + ceil_div(size, Tokens), holder);
      return tile(first + holder, own, __shfl_sync(kFullWarp, size, holder));
    }
    index -= __shfl_sync(kFullWarp, end, 31);
  }
  return {};
}

// Copies one warp's run of weight tiles into the ring, and its share of x.
template <class T>
class TileLoader {
 public:
  __device__ TileLoader(const QuantGemmParams& p, TokenTile tile, int output_tile, int split,
                        int splits) {
    const int across = ceil_div(p.weights.columns, kQuantGroupSize),
              each = ceil_div(across, splits);
    const int64_t own = min(output_tile, (p.weights.rows - 1) / kWeightTileRows);
    const char* matrix = p.weights.data + tile.matrix * p.weights.stride;
    length = min(each, across - split * each);
    weights_ = reinterpret_cast<const Bf16x8*>(matrix) + (own * across + split * each) * kVecs;
    weights_ += threadIdx.x % 32;
    column_ = split * each * kQuantGroupSize + threadIdx.x % 8 * 8;
    columns_ = p.weights.columns;
  }

  __device__ void find_tokens(const QuantGemmParams& p, TokenTile tile) {
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const int token = tile.first + own_token(i);
      x_[i] = token < tile.end ? p.input(p.row(tile.matrix, token)) : nullptr;
    }
  }

  __device__ void next_weights(typename T::Weights& weight_tile) {
    const int lane = threadIdx.x % 32;
    Bf16x8* target = reinterpret_cast<Bf16x8*>(&weight_tile) + lane;
#pragma unroll
    for (int i = 0; i < kVecs; i += 32) {
      if (i + 32 <= kVecs || lane < kVecs - i) copy_async(target + i, weights_[i].at, true);
    }
    weights_ += kVecs;
  }

  // Tokens that the tile lacks stay as they are, and so spoil only sums that are not written.
  __device__ void next_tokens(Bf16x8* tile) {
    const bool exists = column_ < columns_;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      Bf16x8* target = tile + tile_index<T::kTokens>(own_token(i), threadIdx.x % 8);
      if (x_[i]) copy_async(target, x_[i] + (exists ? column_ : 0), exists);
    }
    column_ += kQuantGroupSize;
  }

  int length;  // in weight tiles; may be 0 or less

 private:
  static constexpr int kVecs = sizeof(typename T::Weights) / sizeof(Bf16x8);
  static constexpr int kAtOnce = 4 * T::kRowWarps;
  static constexpr int kOwnTokens = (T::kTokens + kAtOnce - 1) / kAtOnce;

  static __device__ int own_token(int i) { return threadIdx.x / 8 % kAtOnce + i * kAtOnce; }

  const Bf16x8* weights_;
  const Bf16* x_[kOwnTokens];
  int column_, columns_;
};

// Writes four outputs of one row, from `output` on.
__device__ inline void write_outputs(const QuantGemmParams& p, int64_t row, int output,
                                     float4 sums) {
  struct alignas(8) {
    Bf16 at[4];
  } four;
  const float values[] = {sums.x, sums.y, sums.z, sums.w};
  for (int i = 0; i < 4; ++i) {
    four.at[i] = to_act(p.bias ? values[i] + to_float(p.bias[output + i]) : values[i]);
  }
  *reinterpret_cast<decltype(four)*>(p.out + row * p.weights.rows + output) = four;
}

__device__ inline float4& partial(const QuantGemmParams& p, SplitK d, int split, int row,
                                  int output) {
  const int64_t at = (int64_t{split} * p.tokens * p.per_token + row) * p.weights.rows + output;
  return *reinterpret_cast<float4*>(d.partials + at);
}

template <class T>
__device__ void write_sums(const QuantGemmParams& p, SplitK d, TokenTile tile, int output_tile,
                           const typename T::Sums& sums) {
  const int lane = threadIdx.x % 32, output = output_tile * kWeightTileRows + lane / 4 * 4;
#pragma unroll
  for (int i = 0; i < (T::kTokens + 7) / 8 * 2; ++i) {
    const int token = tile.first + i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (token >= tile.end || output >= p.weights.rows) continue;
    const float (&low)[4] = sums[0][i / 2], (&high)[4] = sums[1][i / 2];
    const float4 four{low[i % 2], low[i % 2 + 2], high[i % 2], high[i % 2 + 2]};
    const int row = p.row(tile.matrix, token);
    if (d.splits > 1) {
      partial(p, d, blockIdx.y % d.splits, row, output) = four;
    } else {
      write_outputs(p, row, output, four);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(32 * T::kWarps)
    quant_gemm_kernel(const QuantGemmParams p, const SplitK d) {
  extern __shared__ __align__(1024) Bf16x8 shared[];
  const bool is_routed = p.expert_rows.counts;  // or else the weights can start to come in at once
  if (is_routed) wait_for_prior_kernels();
  const TokenTile tile = find_tile<T::kTokens>(p, blockIdx.z * gridDim.x + blockIdx.x);
  if (tile.end == 0) return;
  const int warp = threadIdx.x / 32;
  const int output_tile = blockIdx.y / d.splits * T::kRowWarps + warp % T::kRowWarps;
  const int split = blockIdx.y % d.splits * T::kInputWarps + warp / T::kRowWarps;
  auto& ring = *reinterpret_cast<typename T::Ring*>(shared);
  const auto weights = [&](int stage) -> auto& { return ring.weights[stage][warp]; };
  const auto tokens = [&](int stage) -> Bf16x8* { return ring.x[stage][warp / T::kRowWarps]; };
  TileLoader<T> loader(p, tile, output_tile, split, d.splits * T::kInputWarps);
#pragma unroll 1
  for (int at = 0; at < min(T::kAhead, loader.length); ++at) loader.next_weights(weights(at));
  loader.find_tokens(p, tile);
  if (!is_routed) wait_for_prior_kernels();
#pragma unroll 1
  for (int at = 0; at < T::kAhead; ++at) {
    if (at < loader.length) loader.next_tokens(tokens(at));
    commit_copy_group();
  }

  typename T::Sums sums = {};
  if constexpr (T::kUsesWgmma) fence_registers(sums[0]), fence_registers(sums[1]);
  const auto after = [](int stage) { return stage + 1 < T::kStages ? stage + 1 : 0; };
  for (int at = 0, full = 0, empty = T::kAhead % T::kStages; at < loader.length; ++at) {
    wait_copy_groups<T::kAhead - 1>();
    if constexpr (T::kUsesWgmma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    T::kRowWarps > 1 ? __syncthreads() : __syncwarp();
    const Dequantizer<T::kBits> dequantize(weights(full));
    if constexpr (T::kUsesWgmma) {
      start_accumulating<T>(sums, dequantize, tokens(full));
    } else if constexpr (T::kBits == 4 && T::kTokens <= 16) {
      accumulate_biased<T>(sums, dequantize, tokens(full));
    } else {
      accumulate<T>(sums, dequantize, tokens(full));
    }
    __syncwarp();
    if (at + T::kAhead < loader.length) {
      loader.next_weights(weights(empty));
      loader.next_tokens(tokens(empty));
    }
    commit_copy_group();
    full = after(full), empty = after(empty);
  }
  if constexpr (T::kUsesWgmma) wgmma_wait<0>(sums[0]), fence_registers(sums[1]);
  if constexpr (T::kInputWarps > 1) reduce_across_warps<T>(sums, reinterpret_cast<float4*>(shared));
  if (warp < T::kRowWarps) write_sums<T>(p, d, tile, output_tile, sums);
}

}  // namespace tandem
