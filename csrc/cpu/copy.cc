// Copies KV blocks between pools. It stays off the thread pool, which the step is using meanwhile.
#include <cstring>

#include "../kernels.h"

namespace tandem {

void copy_blocks(BlockList from, BlockList to, int count, int layers, int64_t block_bytes) {
  for (int layer = 0; layer < layers; ++layer) {
    for (int i = 0; i < count; ++i) {
      std::memcpy(to.data + (layer * to.blocks + to.ids[i]) * block_bytes,
                  from.data + (layer * from.blocks + from.ids[i]) * block_bytes, block_bytes);
    }
  }
}

}  // namespace tandem
