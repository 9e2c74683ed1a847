// Copies KV blocks between pools: our own, a peer's opened through IPC, or pinned host memory.
// One thread block copies one plane of one layer and block. The ids travel as kernel arguments.
#include "launch.cuh"

namespace tandem {
namespace {

constexpr int kThreads = 256, kBlocksPerLaunch = 256;

struct Side {
  uint4* data;
  int64_t blocks, plane_words;
  int ids[kBlocksPerLaunch];

  __device__ uint4* start() const {
    return data + ((blockIdx.y * blocks + ids[blockIdx.x]) * gridDim.z + blockIdx.z) * plane_words;
  }
};

__global__ void copy_kernel(const __grid_constant__ Side from, const __grid_constant__ Side to,
                            int64_t words) {
  wait_for_prior_kernels();
  const uint4* source = from.start();
  uint4* target = to.start();
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < words; i += kThreads) target[i] = source[i];
}

Side side(BlockList list, int first, int count) {
  Side result{reinterpret_cast<uint4*>(list.data), list.blocks, list.plane_bytes / 16, {}};
  for (int i = 0; i < count; ++i) result.ids[i] = list.ids[first + i];
  return result;
}

}  // namespace

void copy_blocks(BlockList from, BlockList to, int count, int layers, int planes, int64_t bytes) {
  for (int first = 0; first < count; first += kBlocksPerLaunch) {
    const int n = min_int(kBlocksPerLaunch, count - first);
    launch(copy_kernel, dim3(n, layers, planes), kThreads, side(from, first, n), side(to, first, n),
           bytes / 16);
  }
}

}  // namespace tandem
