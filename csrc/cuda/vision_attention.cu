// Attention within frames. A tile is 128 of a frame's queries for one head, and a warp has 16 of
// them. A row sums over its frame's keys in order, so its bits do not depend on other frames.
#include "../vision.h"
#include "attention_warp.cuh"
#if TANDEM_ARCH == 90
#include "attention_pipeline.cuh"
#endif

namespace tandem {
namespace {

constexpr int kRows = 128;

// Tensor cores take 16 values at a time, so a head of 72 is padded with zeros to 80.
template <int Dim>
constexpr int kPadded = (Dim + 15) / 16 * 16;

template <int Dim>
using Warp = WarpAttention<kPadded<Dim>>;

template <int Dim>
constexpr float kScale =
    Dim == 72 ? kLog2E * 0.11785113f : Warp<Dim>::kDefaultScale;  // / sqrt(Dim)

// Starts to copy keys (part 1) or values (2) from the frame's `first` on, with zeros past its end.
template <int Dim, int Keys, int Threads>
__device__ void copy_tile(const VisionAttentionParams& params, const FrameTile& tile, int part,
                          int first, Bf16x8* target) {
  constexpr int kParts = kPadded<Dim> / 8;
  const Bf16* source = params.vector(tile.first_key + first, part, tile.head);
  const int stride = params.stride(), left = tile.keys - first;
#pragma unroll
  for (int start = 0; start < Keys * kParts; start += Threads) {
    const int key = (start + threadIdx.x) / kParts, vec = (start + threadIdx.x) % kParts;
    if (start + Threads > Keys * kParts && key >= Keys) break;
    copy_async(target + tile_index<Keys>(key, vec), source + min(key, left - 1) * stride + 8 * vec,
               key < left && (Dim % 16 == 0 || vec < Dim / 8));
  }
}

// Loads the queries of the warp whose rows start at `first`. Rows past the end repeat the last.
// Padding is read from the same patch's next head, and meets the keys' zeros.
template <int Dim>
__device__ void begin(Warp<Dim>& warp, const VisionAttentionParams& params, const FrameTile& tile,
                      int first) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(first + half * 8 + int(threadIdx.x) % 32 / 4, tile.queries - 1);
    warp.position[half] = tile.keys - 1;
    warp.set_query(half, params.vector(tile.first_query + row, 0, tile.head));
  }
}

template <int Dim>
__device__ void finish(const Warp<Dim>& warp, const VisionAttentionParams& params,
                       const FrameTile& tile, int first) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first + half * 8 + threadIdx.x % 32 / 4;
    warp.finish(half, params.result(tile.first_query + row, tile.head), row < tile.queries,
                Dim / 8);
  }
}

#if TANDEM_ARCH == 90
using namespace pipeline;

// A persistent kernel: each SM has one block, and the blocks take the tiles round-robin.
template <class Visit>
__device__ void each_own_tile(const VisionAttentionParams& params, Visit visit) {
  for (int number = blockIdx.x, stage = 0; number < params.tiles(kRows); number += gridDim.x) {
    const FrameTile tile = params.tile(number, kRows);
    if (tile.queries <= 0) continue;
    const int count = ceil_div(tile.keys, kKeys);
    visit(tile, stage, count);
    stage += 2 * count;
  }
}

template <int Dim>
__global__ void __launch_bounds__(kThreads, 1)
    vision_attention_kernel(const __grid_constant__ VisionAttentionParams params) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Stages<kPadded<Dim>>*>(memory);
  if (threadIdx.x == 0) shared.prepare();
  __syncthreads();
  wait_for_prior_kernels();
  if (threadIdx.x < kGroupThreads) {
    become_producer();
    each_own_tile(params, [&](const FrameTile& tile, int stage, int count) {
#pragma unroll 1
      for (int i = 0; i < 2 * count; ++i, ++stage) {
        Bf16x8* target = shared.wait_empty(stage);
        copy_tile<Dim, kKeys, kGroupThreads>(params, tile, 1 + i % 2, i / 2 * kKeys, target);
        shared.full[stage % kStages].arrive_after_copies();
      }
    });
    wait_all_copies();
  } else {
    become_consumer();
    const int first = first_row();
    each_own_tile(params, [&](const FrameTile& tile, int stage, int count) {
      if (first / 64 * 64 >= tile.queries) return shared.skip(stage, count);
      Warp<Dim> warp;
      begin<Dim>(warp, params, tile, first);
      attend(warp, shared, stage, count, kScale<Dim>);
      finish<Dim>(warp, params, tile, first);
    });
  }
}

template <int Dim>
void run(const VisionAttentionParams& params) {
  const int blocks = min_int(params.tiles(kRows), num_sms());
  launch_with_large_smem<vision_attention_kernel<Dim>, sizeof(Stages<kPadded<Dim>>)>(
      blocks, kThreads, params);
}
#else
constexpr int kKeys = 64, kThreads = 2 * kRows;

template <int Dim>
using Stage = Bf16x8[2][tile_size(kKeys, kPadded<Dim>)];  // keys and values

// A block has one tile, and fetches the next keys while it works on these.
template <int Dim>
__global__ void __launch_bounds__(kThreads)
    vision_attention_kernel(const __grid_constant__ VisionAttentionParams params) {
  extern __shared__ Bf16x8 memory[];
  auto* stages = reinterpret_cast<Stage<Dim>*>(memory);
  wait_for_prior_kernels();
  const FrameTile tile = params.tile(blockIdx.x, kRows);
  if (tile.queries <= 0) return;
  const auto fetch = [&](int first) {
    for (int part = 0; part < 2 && first < tile.keys; ++part) {
      copy_tile<Dim, kKeys, kThreads>(params, tile, 1 + part, first,
                                      stages[first / kKeys % 2][part]);
    }
  };
  fetch(0);
  Warp<Dim> warp;
  begin<Dim>(warp, params, tile, threadIdx.x / 32 * 16);
  for (int first = 0; first < tile.keys; first += kKeys) {
    wait_all_copies();
    __syncthreads();  // these keys have landed for all, and all are done with those before
    fetch(first + kKeys);
    const auto& [keys, values] = stages[first / kKeys % 2];
    float scores[kKeys / 8][4] = {};
    warp.template score<kKeys>(scores, keys);
    warp.template add_values<kKeys>(scores, values, first, kScale<Dim>);
  }
  finish<Dim>(warp, params, tile, threadIdx.x / 32 * 16);
}

template <int Dim>
void run(const VisionAttentionParams& params) {
  launch_with_large_smem<vision_attention_kernel<Dim>, 2 * sizeof(Stage<Dim>)>(params.tiles(kRows),
                                                                               kThreads, params);
}
#endif

}  // namespace

void vision_attention(const VisionAttentionParams& params) {
  if (params.head_dim == 64) return run<64>(params);
  if (params.head_dim == 72) return run<72>(params);
  if (params.head_dim == 80) return run<80>(params);
  throw std::invalid_argument("the head size must be 64, 72 or 80");
}

}  // namespace tandem
