// The ops that read and write the KV cache, as each back end implements them.
#pragma once

#include "kernels.h"

namespace tandem {

// One layer of the KV pool: [blocks, 2, heads, block_size, head_dim], keys before values.
struct Cache {
  Act* data;
  int heads, block_size, head_dim;

  HOST_DEVICE Act* key(int block, int head, int slot) const {
    return data + ((int64_t{block} * 2 * heads + head) * block_size + slot) * head_dim;
  }
  HOST_DEVICE int key_to_value() const { return heads * block_size * head_dim; }
};

struct Rope {
  const float* frequencies;  // [head_dim / 2], radians per position
  float scale;
  bool interleaved;             // pairs are (2i, 2i + 1), not (i, i + head_dim / 2)
  const Bf16 *q_norm, *k_norm;  // RMSNorm of each head before the rotation, or null
  float eps;
};

struct Attention {
  State state;
  const Act* qkv;  // [tokens, heads + 2 * cache.heads, head_dim]; only the queries are read
  Act* out;        // [tokens, heads, head_dim]
  Cache cache;
  int heads;
  int entries, decodes, tokens;  // the first `decodes` entries run at most `width` tokens each
  int first_key;                 // 0 or 1: no query sees a position before it
};

void rope_cache(const State& s, Act* qkv, int heads, Rope rope, Cache cache, int tokens);
void attention(const Attention& a, Workspace workspace);

}  // namespace tandem
