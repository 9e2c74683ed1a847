// Copies KV blocks between pools: our own, a peer's opened through IPC, or pinned host memory.
// One thread block copies one layer of one KV block. The ids travel as kernel arguments.
#include "launch.cuh"

namespace tandem {
namespace {

constexpr int kThreads = 256, kBlocksPerLaunch = 256;

struct Side {
  uint4* data;
  int64_t blocks;
  int ids[kBlocksPerLaunch];
};

__global__ void copy_kernel(const __grid_constant__ Side from, const __grid_constant__ Side to,
                            int64_t words) {
  follow_earlier_kernels();
  const uint4* source = from.data + (blockIdx.y * from.blocks + from.ids[blockIdx.x]) * words;
  uint4* target = to.data + (blockIdx.y * to.blocks + to.ids[blockIdx.x]) * words;
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < words; i += kThreads) target[i] = source[i];
}

Side side(BlockList list, int first, int count) {
  Side result{reinterpret_cast<uint4*>(list.data), list.blocks, {}};
  for (int i = 0; i < count; ++i) result.ids[i] = list.ids[first + i];
  return result;
}

}  // namespace

void copy_blocks(BlockList from, BlockList to, int count, int layers, int64_t block_bytes) {
  for (int first = 0; first < count; first += kBlocksPerLaunch) {
    const int n = least(kBlocksPerLaunch, count - first);
    launch(copy_kernel, dim3(n, layers), kThreads, side(from, first, n), side(to, first, n),
           block_bytes / 16);
  }
}

}  // namespace tandem
