// A vision tower's ops that treat each patch by itself. blockIdx.x is the patch.
#include "../vision.h"
#include "launch.cuh"

namespace tandem {
namespace {

constexpr int kThreads = 128, kMostPairs = 64;

__global__ void cut_kernel(const Cutting job) {
  follow_earlier_kernels();
  const Place place = job.places[blockIdx.x];
  for (int i = threadIdx.x; i < job.width; i += kThreads) {
    const int line = i / job.side, color = line / job.side;
    const float value = color < 3 ? job.value(place, color, line % job.side, i % job.side) : 0;
    job.out[int64_t{blockIdx.x} * job.width + i] = narrow(value);
  }
}

__device__ float block_sum(float x, float (&of_warp)[32]) {
  const int lane = threadIdx.x % 32;
  x = lane_sum(x);
  if (lane == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  return lane_sum(lane < blockDim.x / 32 ? of_warp[lane] : 0);
}

// A thread has one octet, or none.
__global__ void __launch_bounds__(1024) layer_norm_kernel(const LayerNorm job) {
  __shared__ float sums[32], squares[32];
  const bool has_one = threadIdx.x < job.width / 8;
  const int64_t own = int64_t{blockIdx.x} * (job.width / 8) + threadIdx.x;
  Octet weight, bias;
  if (has_one) weight = octets(job.weight)[threadIdx.x], bias = octets(job.bias)[threadIdx.x];
  follow_earlier_kernels();
  WideOctet x{};
  if (has_one && job.residual) x = octets(job.residual)[own];
  if (has_one && job.delta) {
    const Octet delta = octets(job.delta)[own];
    for (int j = 0; j < 8; ++j) x.at[j] += widen(delta.at[j]);
    if (job.residual) octets(job.residual)[own] = x;
  }
  float sum = 0, square = 0;
  for (const float value : x.at) sum += value;
  const float mean = block_sum(sum, sums) / job.width;
  for (float& value : x.at) value -= mean, square += value * value;
  const float scale = rsqrtf(block_sum(has_one ? square : 0, squares) / job.width + job.eps);
  if (!has_one) return;
  Octet y;
  for (int j = 0; j < 8; ++j) {
    y.at[j] = narrow(x.at[j] * scale * widen(weight.at[j]) + widen(bias.at[j]));
  }
  octets(job.out)[own] = y;
}

// A thread has one octet, of all the rows end to end.
template <bool Exact>
__global__ void activate_kernel(Octet* all, Gate gate, int64_t count) {
  follow_earlier_kernels();
  const int64_t own = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (own >= count) return;
  Octet octet = all[own];
  for (Bf16& value : octet.at) {
    const float x = widen(value);
    value = narrow(Exact ? 0.5f * x * erfcf(-0.70710678f * x)
                         : __fdividef(x, 1 + __expf(-x * (gate.linear + gate.cubic * x * x))));
  }
  all[own] = octet;
}

// The first threads find the patch's angles. Then each turns eight pairs of a query or key.
__global__ void rotate_kernel(const PatchRotation job) {
  __shared__ float sin[kMostPairs], cos[kMostPairs];
  follow_earlier_kernels();
  const int pairs = job.head_dim / 2, parts = pairs / 8, own = threadIdx.x;
  if (own < pairs) sincosf(job.angle(job.places[blockIdx.x], own), &sin[own], &cos[own]);
  __syncthreads();
  Octet* row = octets(job.qkv) + int64_t{blockIdx.x} * 3 * job.heads * 2 * parts;
  for (int i = own; i < 2 * job.heads * parts; i += blockDim.x) {
    Octet* first = row + i / parts * 2 * parts + i % parts;
    Octet low = first[0], high = first[parts];
    for (int j = 0, pair = i % parts * 8; j < 8; ++j, ++pair) {
      const float x = widen(low.at[j]), y = widen(high.at[j]);
      low.at[j] = narrow(x * cos[pair] - y * sin[pair]);
      high.at[j] = narrow(y * cos[pair] + x * sin[pair]);
    }
    first[0] = low, first[parts] = high;
  }
}

}  // namespace

void cut_patches(const Cutting& job, int patches) { launch(cut_kernel, patches, kThreads, job); }

void layer_norm(const LayerNorm& job, int rows) {
  require_octets(job.width);
  if (job.width > 8192) throw std::invalid_argument("a LayerNorm is at most 8,192 wide");
  launch(layer_norm_kernel, rows, ceil_div(job.width, 256) * 32, job);
}

void activate(Bf16* x, Activation kind, int width, int rows) {
  require_octets(width);
  const int64_t count = int64_t{rows} * (width / 8);
  launch(kind == kGelu ? activate_kernel<true> : activate_kernel<false>, (count + 511) / 512, 512,
         octets(x), gate_of(kind), count);
}

void rotate_patches(const PatchRotation& job, int patches) {
  if (job.head_dim % 16 || job.head_dim > 2 * kMostPairs) {
    throw std::invalid_argument("the head size must be a multiple of 16, up to 128");
  }
  launch(rotate_kernel, patches, 160, job);  // one turn each, for 16 heads of 80
}

}  // namespace tandem
