// Makes a PagedState of the fields of ops.layer_cache.StateCache.
#pragma once

#include "bind.h"
#include "paged_state.h"

namespace tandem::binding {

inline PagedState paged_state(const State& s, const Tensor& pool, int index, int heads,
                              int head_bytes) {
  REQUIRE(pool.ndim() == 5) << "not a pool";
  PagedState p{};
  const int layers = size(pool, 0), blocks = size(pool, 1);
  p.planes = size(pool, 2), p.pool_heads = size(pool, 3), p.slab_bytes = size(pool, 4);
  p.pool = data<char>("pool", pool, {layers, blocks, p.planes, p.pool_heads, p.slab_bytes});
  REQUIRE(heads % p.pool_heads == 0) << heads << " heads in a pool of " << p.pool_heads;
  REQUIRE((p.slab_bytes | head_bytes) % 16 == 0) << "sizes that are no multiples of 16 bytes";
  p.layer_bytes = int64_t{blocks} * p.planes * p.pool_heads * p.slab_bytes;
  p.pages_per_block = layers * p.planes;
  while (2 << p.page_shift <= p.slab_bytes) ++p.page_shift;
  p.heads_per_run = heads / p.pool_heads, p.head_bytes = head_bytes;
  const int64_t run_bytes = int64_t{p.heads_per_run} * head_bytes;
  const int64_t room = int64_t{s.batch.state_width} * p.pages_per_block << p.page_shift;
  REQUIRE(index >= 0 && (index + 1) * run_bytes <= (room < INT32_MAX ? room : INT32_MAX))
      << "recurrent layer " << index << " does not fit a state's " << s.batch.state_width
      << " blocks";
  p.first_byte = index * run_bytes;
  return p;
}

}  // namespace tandem::binding
