// Copies KV blocks between pools. It stays off the thread pool, which the step is using meanwhile.
#include <cstring>

#include "../kernels.h"

namespace tandem {

void copy_blocks(BlockList from, BlockList to, int count, int layers, int planes, int64_t bytes) {
  for (int layer = 0; layer < layers; ++layer) {
    for (int i = 0; i < count; ++i) {
      const int64_t source = (layer * from.blocks + from.ids[i]) * planes;
      const int64_t target = (layer * to.blocks + to.ids[i]) * planes;
      for (int plane = 0; plane < planes; ++plane) {
        std::memcpy(to.data + (target + plane) * to.plane_bytes,
                    from.data + (source + plane) * from.plane_bytes, bytes);
      }
    }
  }
}

void copy_host_blocks(const HostCopy& copy) {
  for (int i = 0; i < copy.count; ++i) {
    for (int layer = 0; layer < copy.layers; ++layer) {
      std::memcpy(copy.target(i, layer), copy.source(i, layer), copy.pool.plane_bytes);
    }
  }
}

}  // namespace tandem
