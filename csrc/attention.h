// The ops that read and write the KV cache. Each back end implements them.
#pragma once

#include <cmath>

#include "kernels.h"

namespace tandem {

// One layer of the KV pool: [blocks, slabs]. Grouped attention has a slab for each head's keys, and
// then one for each head's values. Latent attention has a single slab, whose vectors serve as both.
//
// A slab is [block_size, head_dim] of Act or int8, then [block_size, rope_dim] of Act, and then,
// with int8, [block_size] float scales. Mirrors engine/kv_cache/kv_layout.py.
//
// On a GPU, the tokens of a tile give the values of later ones a weight of 0, and 0 * NaN is NaN.
// So a value that has overflowed is stored as zeros, and its key gets a NaN. Masks replace scores,
// so that NaN reaches just the tokens that may see it.
struct KVCache {
  char* data;
  int heads, block_size, head_dim;
  int rope_dim;  // of the rotated key beside each latent vector; 0 for grouped attention
  bool is_int8;
  int slabs, slab_bytes;

  template <class T = Act>
  HOST_DEVICE T* vector(int block, int slab, int slot) const {
    return reinterpret_cast<T*>(data + (int64_t{block} * slabs + slab) * slab_bytes) +
           slot * head_dim;
  }
  HOST_DEVICE Act* rotated(int block, int slot, int slab = 0) const {
    const int vectors = block_size * head_dim * (is_int8 ? 1 : int{sizeof(Act)});
    return reinterpret_cast<Act*>(vector<char>(block, slab, 0) + vectors) + slot * rope_dim;
  }
  HOST_DEVICE float* scale(int block, int slab, int slot) const {
    return reinterpret_cast<float*>(rotated(block, block_size, slab)) + slot;
  }
  HOST_DEVICE int key_to_value() const { return heads * block_size * head_dim; }  // not for int8
};

// Infinite if x has overflowed, since a maximum would pass over a NaN.
HOST_DEVICE float magnitude(float x) { return has_overflowed(x) ? INFINITY : fabsf(x); }

// Quantizes one vector to int8, given its largest `magnitude`.
struct Int8Rounding {
  float scale, inverse;

  HOST_DEVICE explicit Int8Rounding(float largest)
      : scale(fmaxf(largest, 1e-30f) / 127), inverse(1 / scale) {}
  HOST_DEVICE int8_t operator()(float x) const { return static_cast<int8_t>(rintf(x * inverse)); }
};

struct RopeParams {
  const float* frequencies;  // [pairs], radians per position
  float scale;
  bool interleaved;             // pairs are (2i, 2i + 1), not (i, i + pairs)
  const Bf16 *q_norm, *k_norm;  // RMSNorm of each head or latent vector, or null
  float eps;
  int spatial_pairs;  // 3D RoPE: this many pairs alternate height and width; the rest use time

  HOST_DEVICE float angle(const Step& step, int64_t token, int pair) const {
    if (!spatial_pairs) return step.positions[token] * frequencies[pair];
    const Coordinates& at = step.coordinates[token];
    return (pair >= spatial_pairs ? at.time : pair % 2 ? at.width : at.height) * frequencies[pair];
  }
};

struct AttentionParams {
  State state;
  const Act* queries;  // [tokens, stride, head_dim], of which the first `heads` are read
  const Act* rotated;  // [tokens, heads, rope_dim], the rest of latent attention's queries
  Act* out;            // [tokens, heads, head_dim]; may be `queries` if the stride is `heads`
  KVCache cache;
  int heads, stride;
  float scale;                   // softmax scale; 1 / sqrt(head_dim) for grouped attention
  int entries, decodes, tokens;  // the first `decodes` entries run at most `width` tokens each
  int first_key;                 // 0 or 1: no query sees a position before it
};

// The down-projections of MLA, and where `cache_latents` writes their normed and rotated parts.
struct CacheLatentsParams {
  const Act* x;  // [tokens, query_rank + head_dim + rope_dim]
  RopeParams rope;
  Act* queries;  // [tokens, query_rank]
  int query_rank;
  KVCache cache;
};

struct SplitQueriesParams {
  const Act* x;  // [tokens, heads, plain_dim + rope_dim]
  RopeParams rope;
  Act *plain, *rotated;  // [tokens, heads, plain_dim] and [tokens, heads, rope_dim]
  int heads, plain_dim, rope_dim;
};

void rope_cache(const State& s, Act* qkv, int heads, RopeParams rope, KVCache cache, int tokens);
void cache_latents(const State& s, const CacheLatentsParams& params, int tokens);
void split_queries(const State& s, const SplitQueriesParams& params, int tokens);
void attention(const AttentionParams& a, Workspace workspace);

}  // namespace tandem
