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

  // Where a head's state starts in its run.
  HOST_DEVICE int start_of(int head) const {
    return first_byte + head % heads_per_run * head_bytes;
  }
  HOST_DEVICE int in_page(int byte) const { return byte & ((1 << page_shift) - 1); }

  // A page of the run that has this head.
  HOST_DEVICE char* page(const int* blocks, int head, int index) const {
    const int slab = index % pages_per_block;
    const int64_t plane = int64_t{blocks[index / pages_per_block]} * planes + slab % planes;
    return pool + slab / planes * layer_bytes +
           (plane * pool_heads + head / heads_per_run) * slab_bytes;
  }

  // The byte at `offset` in a head's state. 16 aligned bytes never straddle two pages.
  HOST_DEVICE char* at(const int* blocks, int head, int offset) const {
    const int byte = start_of(head) + offset;
    return page(blocks, head, byte >> page_shift) + in_page(byte);
  }
};

}  // namespace tandem
