// A vision tower's per-patch ops. blockIdx.x is the patch.
#include "../vision.h"
#include "launch.cuh"

namespace tandem {
namespace {

constexpr int kThreads = 128, kMaxPairs = 64;

__global__ void patchify_kernel(const PatchifyParams params) {
  wait_for_prior_kernels();
  const PatchPosition position = params.positions[blockIdx.x];
  for (int i = threadIdx.x; i < params.width; i += kThreads) {
    const int line = i / params.side, color = line / params.side;
    const float value =
        color < 3 ? params.value(position, color, line % params.side, i % params.side) : 0;
    params.out[int64_t{blockIdx.x} * params.width + i] = to_act(value);
  }
}

__device__ float block_sum(float x, float (&of_warp)[32]) {
  const int lane = threadIdx.x % 32;
  x = warp_sum(x);
  if (lane == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_sum(lane < blockDim.x / 32 ? of_warp[lane] : 0);
}

// A thread has one vec, or none.
__global__ void __launch_bounds__(1024) layer_norm_kernel(const LayerNormParams params) {
  __shared__ float sums[32], squares[32];
  const bool has_one = threadIdx.x < params.width / 8;
  const int64_t own = int64_t{blockIdx.x} * (params.width / 8) + threadIdx.x;
  Bf16x8 weight, bias;
  if (has_one) {
    weight = as_vecs(params.weight)[threadIdx.x], bias = as_vecs(params.bias)[threadIdx.x];
  }
  wait_for_prior_kernels();
  F32x8 x{};
  if (has_one && params.residual) x = as_vecs(params.residual)[own];
  if (has_one && params.delta) {
    const Bf16x8 delta = as_vecs(params.delta)[own];
    for (int j = 0; j < 8; ++j) x.at[j] += to_float(delta.at[j]);
    if (params.residual) as_vecs(params.residual)[own] = x;
  }
  float sum = 0, square = 0;
  for (const float value : x.at) sum += value;
  const float mean = block_sum(sum, sums) / params.width;
  for (float& value : x.at) value -= mean, square += value * value;
  const float scale = rsqrtf(block_sum(has_one ? square : 0, squares) / params.width + params.eps);
  if (!has_one) return;
  Bf16x8 y;
  for (int j = 0; j < 8; ++j) {
    y.at[j] = to_act(x.at[j] * scale * to_float(weight.at[j]) + to_float(bias.at[j]));
  }
  as_vecs(params.out)[own] = y;
}

// A thread has one vec, of all the rows end to end.
template <bool Exact>
__global__ void activate_kernel(Bf16x8* all, Gate gate, int64_t count) {
  wait_for_prior_kernels();
  const int64_t own = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (own >= count) return;
  Bf16x8 vec = all[own];
  for (Bf16& value : vec.at) {
    const float x = to_float(value);
    value = to_act(Exact ? 0.5f * x * erfcf(-0.70710678f * x)
                         : __fdividef(x, 1 + __expf(-x * (gate.linear + gate.cubic * x * x))));
  }
  all[own] = vec;
}

template <class Params>
__global__ void fill_rows_kernel(const Params params) {
  wait_for_prior_kernels();
  for (int i = threadIdx.x; i < params.width; i += blockDim.x) {
    params.out[int64_t{blockIdx.x} * params.width + i] = params.value(blockIdx.x, i);
  }
}

template <int Size>
struct alignas(2 * Size) Run {
  Bf16 at[Size];
};

// The first threads find the patch's angles. Then each rotates `Size` pairs of a query or key.
template <int Size>
__global__ void vision_rope_kernel(const VisionRopeParams params) {
  __shared__ float sin[kMaxPairs], cos[kMaxPairs];
  wait_for_prior_kernels();
  const int pairs = params.head_dim / 2, parts = pairs / Size, own = threadIdx.x;
  if (own < pairs) sincosf(params.angle(params.positions[blockIdx.x], own), &sin[own], &cos[own]);
  __syncthreads();
  auto* row =
      reinterpret_cast<Run<Size>*>(params.qkv) + int64_t{blockIdx.x} * 3 * params.heads * 2 * parts;
  for (int i = own; i < 2 * params.heads * parts; i += blockDim.x) {
    Run<Size>* first = row + i / parts * 2 * parts + i % parts;
    Run<Size> low = first[0], high = first[parts];
    for (int j = 0, pair = i % parts * Size; j < Size; ++j, ++pair) {
      const float x = to_float(low.at[j]), y = to_float(high.at[j]);
      low.at[j] = to_act(x * cos[pair] - y * sin[pair]);
      high.at[j] = to_act(y * cos[pair] + x * sin[pair]);
    }
    first[0] = low, first[parts] = high;
  }
}

// Likewise, but then a warp has one query, key or value at a time.
__global__ void vision_norm_rope_kernel(const VisionNormRopeParams params) {
  __shared__ float sin[kMaxPairs], cos[kMaxPairs];
  wait_for_prior_kernels();
  const int heads = params.rope.heads, dim = params.rope.head_dim, own = threadIdx.x;
  if (own < dim / 2)
    sincosf(params.angle(params.rope.positions[blockIdx.x], own), &sin[own], &cos[own]);
  __syncthreads();
  for (int h = own / 32; h < 3 * heads; h += blockDim.x / 32) {
    Bf16* head = params.rope.qkv + (int64_t{blockIdx.x} * 3 * heads + h) * dim;
    float squares = 0;
    for (int i = own % 32; i < dim; i += 32) squares += to_float(head[i]) * to_float(head[i]);
    squares = warp_sum(squares);
    __syncwarp();  // every lane has read before any writes
    for (int i = own % 32; i < dim / 2; i += 32) {
      params.apply(head, h / heads, i, squares, cos[i], sin[i], [](float x) { return to_act(x); });
    }
  }
}

void require_room_for_angles(int head_dim) {
  if (head_dim > 2 * kMaxPairs) throw std::invalid_argument("the head size must be at most 128");
}

}  // namespace

void patchify(const PatchifyParams& params, int patches) {
  launch(patchify_kernel, patches, kThreads, params);
}

void embed_positions(const EmbedPositionsParams& params, int patches) {
  launch(fill_rows_kernel<EmbedPositionsParams>, patches, kThreads, params);
}

void pool_patches(const PoolPatchesParams& params, int tokens) {
  launch(fill_rows_kernel<PoolPatchesParams>, tokens, kThreads, params);
}

void layer_norm(const LayerNormParams& params, int rows) {
  require_multiple_of_8(params.width);
  if (params.width > 8192) throw std::invalid_argument("a LayerNorm is at most 8,192 wide");
  launch(layer_norm_kernel, rows, ceil_div(params.width, 256) * 32, params);
}

void activate(Bf16* x, Activation kind, int width, int rows) {
  require_multiple_of_8(width);
  const int64_t count = int64_t{rows} * (width / 8);
  launch(kind == kGelu ? activate_kernel<true> : activate_kernel<false>, (count + 511) / 512, 512,
         as_vecs(x), gate_of(kind), count);
}

void vision_rope(const VisionRopeParams& params, int patches) {
  require_room_for_angles(params.head_dim);
  // One pass, for 16 heads of 72 or of 80.
  if (params.head_dim % 16) return launch(vision_rope_kernel<4>, patches, 288, params);
  launch(vision_rope_kernel<8>, patches, 160, params);
}

void vision_norm_rope(const VisionNormRopeParams& params, int patches) {
  require_room_for_angles(params.rope.head_dim);
  launch(vision_norm_rope_kernel, patches, 256, params);
}

}  // namespace tandem
