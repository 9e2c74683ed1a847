// A recurrent state in the KV pool. It is larger than a block, so each row has a table of them.
//
// A row has its running state and room for kSnapshots copies, which the prefix cache takes. Each of
// the pool's heads holds a run of the state's heads, so that ranks divide both alike. Its bytes lie
// in pages: the start of that head's slab in each layer and plane of the table's blocks.
// Mirrors engine/kv_cache/kv_layout.py.
#pragma once

#include "batch.h"

namespace tandem {

struct PagedState {
  char* pool;
  int64_t layer_bytes;  // of the pool
  int slab_bytes, planes, pool_heads;
  int pages_per_block, page_shift;  // a page has 1 << page_shift bytes, and 16 at least
  int heads_per_run;                // of the state, in one of the pool's heads
  int head_bytes, first_byte;       // `first_byte` is this layer's, in each run

  // The byte at `offset` in a head's state. 16 aligned bytes never straddle two pages.
  HOST_DEVICE char* at(const int* blocks, int head, int offset) const {
    const int byte = first_byte + head % heads_per_run * head_bytes + offset;
    const int page = byte >> page_shift, slab = page % pages_per_block;
    const int64_t plane = int64_t{blocks[page / pages_per_block]} * planes + slab % planes;
    return pool + slab / planes * layer_bytes +
           (plane * pool_heads + head / heads_per_run) * slab_bytes +
           (byte & ((1 << page_shift) - 1));
  }
};

}  // namespace tandem
