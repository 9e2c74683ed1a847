// The kernel of multiply_packed. A thread block takes a tile of tokens that go to one matrix, and a
// warp streams a run of that matrix's panels through a ring in shared memory.
//
// For a few tokens, the warps share 32 outputs and divide the inputs, which keeps enough loads in
// flight. For many, each warp has its own outputs, and they share the tokens.
#pragma once

#include "quant_gemm_mma.cuh"

namespace tandem {

template <int Bits, int Tokens, int RowWarps, int InputWarps, int Kilobytes>
struct Tiling {
  static_assert(RowWarps == 1 || InputWarps == 1);
  using Weights = Panel<Bits>;
  static constexpr int kBits = Bits, kTokens = Tokens;
  static constexpr int kRowWarps = RowWarps, kInputWarps = InputWarps;
  static constexpr int kWarps = RowWarps * InputWarps;
  static constexpr int kStageBytes = InputWarps * Tokens * kGroup * 2 + kWarps * sizeof(Weights);
  static constexpr int kStages = (Kilobytes << 10) / kStageBytes;
  // Then the products of one stage still run during the next.
  static constexpr bool kUsesWgmma = TANDEM_ARCH == 90 && RowWarps % 4 == 0 && Tokens >= 64;
  static constexpr int kAhead = kStages - (RowWarps > 1) - kUsesWgmma;
  static_assert(kAhead > 0);

  struct Ring {
    Octet x[kStages][InputWarps][Tokens * kGroup / 8];
    Weights weights[kStages][kWarps];
  };
  using Sums = float[2][(Tokens + 7) / 8][4];  // [half, 8 tokens], as `multiply` has them
};

// How blocks divide the work. blockIdx.z and x give the tile, so that a band of tiles is under way
// at once and finds its weights in the L2 cache. blockIdx.y gives the outputs and the part.
struct Division {
  int parts;        // of the inputs
  float* partials;  // [parts, rows of the output, outputs], if there are several
};

// The tokens [first, end) of those that go to a matrix.
struct Tile {
  int matrix, first, end;
};

// Tiles are numbered by matrix. Those beyond the last are empty.
template <int Tokens>
__device__ Tile find_tile(const PackedProduct& p, int index) {
  const auto tile = [](int matrix, int own, int size) {
    return Tile{matrix, own * Tokens, min(size, (own + 1) * Tokens)};
  };
  if (!p.members.counts) {
    const int each = ceil_div(p.tokens, Tokens);
    return index < each * p.weights.count ? tile(index / each, index % each, p.tokens) : Tile{};
  }
  const int lane = threadIdx.x % 32;
  for (int first = 0; first < p.weights.count; first += 32) {
    const int size = first + lane < p.weights.count ? p.members.counts[first + lane] : 0;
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

// Copies one warp's run of panels into the ring, and its share of x.
template <class T>
class Feeder {
 public:
  __device__ Feeder(const PackedProduct& p, Tile tile, int row_panel, int part, int parts) {
    const int across = ceil_div(p.weights.columns, kGroup), each = ceil_div(across, parts);
    const int64_t own = min(row_panel, (p.weights.rows - 1) / kPanelRows);
    const char* matrix = p.weights.data + tile.matrix * p.weights.stride;
    length = min(each, across - part * each);
    weights_ = reinterpret_cast<const Octet*>(matrix) + (own * across + part * each) * kOctets;
    weights_ += threadIdx.x % 32;
    column_ = part * each * kGroup + threadIdx.x % 8 * 8;
    columns_ = p.weights.columns;
  }

  __device__ void find_tokens(const PackedProduct& p, Tile tile) {
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const int token = tile.first + own_token(i);
      x_[i] = token < tile.end ? p.input(p.row(tile.matrix, token)) : nullptr;
    }
  }

  __device__ void next_weights(typename T::Weights& panel) {
    const int lane = threadIdx.x % 32;
    Octet* target = reinterpret_cast<Octet*>(&panel) + lane;
#pragma unroll
    for (int i = 0; i < kOctets; i += 32) {
      if (i + 32 <= kOctets || lane < kOctets - i) copy_async(target + i, weights_[i].at, true);
    }
    weights_ += kOctets;
  }

  // Tokens that the tile lacks stay as they are, and so spoil only sums that are not written.
  __device__ void next_tokens(Octet* tile) {
    const bool exists = column_ < columns_;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      Octet* target = tile + tile_index<T::kTokens>(own_token(i), threadIdx.x % 8);
      if (x_[i]) copy_async(target, x_[i] + (exists ? column_ : 0), exists);
    }
    column_ += kGroup;
  }

  int length;  // in panels; may be 0 or less

 private:
  static constexpr int kOctets = sizeof(typename T::Weights) / sizeof(Octet);
  static constexpr int kAtOnce = 4 * T::kRowWarps;
  static constexpr int kOwnTokens = (T::kTokens + kAtOnce - 1) / kAtOnce;

  static __device__ int own_token(int i) { return threadIdx.x / 8 % kAtOnce + i * kAtOnce; }

  const Octet* weights_;
  const Bf16* x_[kOwnTokens];
  int column_, columns_;
};

// Four outputs from `output` on, of one row.
__device__ inline void write_outputs(const PackedProduct& p, int64_t row, int output, float4 sums) {
  struct alignas(8) {
    Bf16 at[4];
  } four;
  const float values[] = {sums.x, sums.y, sums.z, sums.w};
  for (int i = 0; i < 4; ++i) {
    four.at[i] = narrow(p.bias ? values[i] + widen(p.bias[output + i]) : values[i]);
  }
  *reinterpret_cast<decltype(four)*>(p.out + row * p.weights.rows + output) = four;
}

__device__ inline float4& partial(const PackedProduct& p, Division d, int part, int row,
                                  int output) {
  const int64_t at = (int64_t{part} * p.tokens * p.per_token + row) * p.weights.rows + output;
  return *reinterpret_cast<float4*>(d.partials + at);
}

template <class T>
__device__ void write_sums(const PackedProduct& p, Division d, Tile tile, int row_panel,
                           const typename T::Sums& sums) {
  const int lane = threadIdx.x % 32, output = row_panel * kPanelRows + lane / 4 * 4;
#pragma unroll
  for (int i = 0; i < (T::kTokens + 7) / 8 * 2; ++i) {
    const int token = tile.first + i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (token >= tile.end || output >= p.weights.rows) continue;
    const float (&low)[4] = sums[0][i / 2], (&high)[4] = sums[1][i / 2];
    const float4 four{low[i % 2], low[i % 2 + 2], high[i % 2], high[i % 2 + 2]};
    const int row = p.row(tile.matrix, token);
    if (d.parts > 1) {
      partial(p, d, blockIdx.y % d.parts, row, output) = four;
    } else {
      write_outputs(p, row, output, four);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(32 * T::kWarps)
    packed_kernel(const PackedProduct p, const Division d) {
  extern __shared__ __align__(1024) Octet shared[];
  const bool is_routed = p.members.counts;  // or else the weights can start to come in at once
  if (is_routed) follow_earlier_kernels();
  const Tile tile = find_tile<T::kTokens>(p, blockIdx.z * gridDim.x + blockIdx.x);
  if (tile.end == 0) return;
  const int warp = threadIdx.x / 32;
  const int row_panel = blockIdx.y / d.parts * T::kRowWarps + warp % T::kRowWarps;
  const int part = blockIdx.y % d.parts * T::kInputWarps + warp / T::kRowWarps;
  auto& ring = *reinterpret_cast<typename T::Ring*>(shared);
  const auto weights = [&](int stage) -> auto& { return ring.weights[stage][warp]; };
  const auto tokens = [&](int stage) -> Octet* { return ring.x[stage][warp / T::kRowWarps]; };
  Feeder<T> feeder(p, tile, row_panel, part, d.parts * T::kInputWarps);
#pragma unroll 1
  for (int at = 0; at < min(T::kAhead, feeder.length); ++at) feeder.next_weights(weights(at));
  feeder.find_tokens(p, tile);
  if (!is_routed) follow_earlier_kernels();
#pragma unroll 1
  for (int at = 0; at < T::kAhead; ++at) {
    if (at < feeder.length) feeder.next_tokens(tokens(at));
    close_copy_group();
  }

  typename T::Sums sums = {};
  if constexpr (T::kUsesWgmma) pin(sums[0]), pin(sums[1]);
  const auto after = [](int stage) { return stage + 1 < T::kStages ? stage + 1 : 0; };
  for (int at = 0, full = 0, empty = T::kAhead % T::kStages; at < feeder.length; ++at) {
    await_copy_groups<T::kAhead - 1>();
    if constexpr (T::kUsesWgmma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    T::kRowWarps > 1 ? __syncthreads() : __syncwarp();
    const Unpacker<T::kBits> unpack(weights(full));
    if constexpr (T::kUsesWgmma) {
      start_accumulating<T>(sums, unpack, tokens(full));
    } else if constexpr (T::kBits == 4 && T::kTokens <= 16) {
      accumulate_raised<T>(sums, unpack, tokens(full));
    } else {
      accumulate<T>(sums, unpack, tokens(full));
    }
    __syncwarp();
    if (at + T::kAhead < feeder.length) {
      feeder.next_weights(weights(empty));
      feeder.next_tokens(tokens(empty));
    }
    close_copy_group();
    full = after(full), empty = after(empty);
  }
  if constexpr (T::kUsesWgmma) await_products<0>(sums[0]), pin(sums[1]);
  if constexpr (T::kInputWarps > 1) add_up_warps<T>(sums, reinterpret_cast<float4*>(shared));
  if (warp < T::kRowWarps) write_sums<T>(p, d, tile, row_panel, sums);
}

}  // namespace tandem
