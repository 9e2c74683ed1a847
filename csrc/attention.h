// The ops that read and write the KV cache. Each back end implements them.
#pragma once

#include <cmath>

#include "fp8.h"
#include "kernels.h"

namespace tandem {

// What a cache's vectors are made of: activations, or 8-bit codes with a scale for each vector.
enum class KVElement { kAct, kInt8, kFp8 };

// One layer of the KV pool: [blocks, slabs]. Grouped attention has a slab for each head's keys, and
// then one for each head's values. Latent attention has a single slab, whose vectors serve as both.
//
// A slab is [block_size, head_dim] of Act or codes, then [block_size, rope_dim] of Act, and then,
// with codes, [block_size] float scales. Padding may follow. Mirrors engine/kv_cache/kv_layout.py.
//
// On a GPU, the tokens of a tile give the values of later ones a weight of 0, and 0 * NaN is NaN.
// So a value that has overflowed is stored as zeros, and its key gets a NaN. Masks replace scores,
// so that NaN reaches just the tokens that may see it.
struct KVCache {
  char* data;
  int heads, block_size, head_dim;
  int rope_dim;  // of the rotated key beside each latent vector; 0 for grouped attention
  KVElement element;
  int slabs, slab_bytes;

  HOST_DEVICE bool is_quantized() const { return element != KVElement::kAct; }
  template <class T = Act>
  HOST_DEVICE T* vector(int block, int slab, int slot) const {
    return reinterpret_cast<T*>(data + (int64_t{block} * slabs + slab) * slab_bytes) +
           slot * head_dim;
  }
  HOST_DEVICE Act* rotated(int block, int slot, int slab = 0) const {
    const int vectors = block_size * head_dim * (is_quantized() ? 1 : int{sizeof(Act)});
    return reinterpret_cast<Act*>(vector<char>(block, slab, 0) + vectors) + slot * rope_dim;
  }
  HOST_DEVICE float* scale(int block, int slab, int slot) const {
    return reinterpret_cast<float*>(rotated(block, block_size, slab)) + slot;
  }
  HOST_DEVICE int key_to_value() const { return heads * slab_bytes / int{sizeof(Act)}; }  // in Act
};

// Infinite if x has overflowed, since a maximum would pass over a NaN.
HOST_DEVICE float magnitude(float x) { return has_overflowed(x) ? INFINITY : fabsf(x); }

// Quantizes one vector times `factor`, given the vector's largest `magnitude`. The scale is not
// finite if that has overflowed.
struct KVRounding {
  bool is_fp8;
  float scale, inverse;

  HOST_DEVICE KVRounding(KVElement element, float largest, float factor = 1)
      : is_fp8(element == KVElement::kFp8) {
    const float step = fmaxf(largest, 1e-30f) / largest_code();
    scale = is_fp8 ? short_scale(step * factor) : step * factor;
    inverse = is_fp8 ? factor / scale : 1 / step;
  }
  HOST_DEVICE float largest_code() const { return is_fp8 ? kMaxFp8 : 127; }
  HOST_DEVICE uint8_t operator()(float x) const {
    return is_fp8 ? round_to_fp8(x * inverse) : static_cast<int8_t>(rintf(x * inverse));
  }

  // An FP8 scale has only bfloat16's bits, so that a GPU applies it to two codes at once. An
  // infinite one could make a score minus infinity, which would hide the overflow.
  HOST_DEVICE static float short_scale(float scale) {
    uint32_t bits;
    memcpy(&bits, &scale, sizeof bits);
    return has_overflowed(scale) ? NAN : to_float(Bf16{uint16_t((bits + 0x8000) >> 16)});
  }
};

// Where the heads lie in a token's projections: queries, keys, and then any values. A layer that
// reads the cache of another has no KV heads here.
struct QKVLayout {
  int heads, kv_heads;
  bool gated;           // each query is followed by the gate of its head's output
  bool keys_as_values;  // a value is its key before that is normed and rotated

  HOST_DEVICE int query(int head) const { return head * (1 + gated); }
  HOST_DEVICE int key(int head) const { return query(heads) + head; }
  HOST_DEVICE int value(int head) const { return key(head) + (keys_as_values ? 0 : kv_heads); }
  HOST_DEVICE int stride() const { return value(kv_heads); }
};

struct RopeParams {
  const float* frequencies;  // [pairs], radians per position
  float scale;
  bool interleaved;             // pairs are (2i, 2i + 1), not (i, i + pairs)
  const Bf16 *q_norm, *k_norm;  // RMSNorm of each head or latent vector, or null
  float eps;

  // The rest is for grouped attention only.
  int pairs;          // at the start of a head; the values after them are not rotated
  int spatial_pairs;  // 3D RoPE: this many pairs alternate height and width; the rest use time
  int height_pairs, width_pairs;  // or time, height and width take turns while these two last
  float norm_offset;              // is added to the norms' weights
  bool value_norm;                // an RMSNorm of each value, without weights
  // If the norms span all heads: [tokens, ranks, 2], each rank's `qk_mean_squares`. Else null.
  const float* mean_squares;
  int ranks;
  int position_offset;  // without 3D RoPE, a token is rotated as if it came so much later

  HOST_DEVICE bool is_3d() const { return spatial_pairs | height_pairs | width_pairs; }

  HOST_DEVICE float angle(const Step& step, int64_t token, int pair) const {
    if (!is_3d()) return (step.positions[token] + position_offset) * frequencies[pair];
    const Coordinates& at = step.coordinates[token];
    const bool is_spatial = pair < spatial_pairs;
    const bool is_height = is_spatial ? pair % 2 == 0 : pair % 3 == 1 && pair < 3 * height_pairs;
    const bool is_width = is_spatial || (pair % 3 == 2 && pair < 3 * width_pairs);
    return (is_height ? at.height : is_width ? at.width : at.time) * frequencies[pair];
  }

  // Of all the model's queries or keys. If ranks repeat KV heads, they repeat each equally often.
  HOST_DEVICE float mean_square(int64_t token, bool of_keys) const {
    float sum = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      sum += mean_squares[(token * ranks + rank) * 2 + of_keys];
    }
    return sum / ranks;
  }
};

struct RopeCacheParams {
  State state;
  Act* qkv;  // [tokens, layout.stride(), head_dim]
  TokenScales scales;
  QKVLayout layout;
  RopeParams rope;
  KVCache cache;
};

struct AttentionParams {
  State state;
  const Act* queries;  // [tokens, stride, head_dim], which starts with `heads` queries
  const Act* rotated;  // [tokens, heads, rope_dim], the rest of latent attention's queries
  Act* out;            // [tokens, heads, head_dim]; may be `queries` if the stride is `heads`
  KVCache cache;
  int heads, stride;
  float scale;                   // softmax scale
  int entries, decodes, tokens;  // the first `decodes` entries run at most `width` tokens each
  int first_key;                 // 0 or 1: no query sees a position before it

  // The rest is for grouped attention only.
  //
  // A token sees its own position and the `window` - 1 before it; all of them if `window` is 0.
  // Before the window of an entry's first token, the block table and the cache may hold anything.
  int window;
  // [tokens], the last position that each sees, or null for its own. It never falls within an
  // entry, nor passes the entry's last token, and a decoding token's is its own.
  const int* last_keys;
  float soft_cap;     // a scaled score s becomes soft_cap * tanh(s / soft_cap); 0 for none
  const Bf16* sinks;  // [heads], one more score in each softmax, with no value; or null
  bool gated;         // each query is followed by a gate, whose sigmoid multiplies the output

  HOST_DEVICE int window_start(int position) const {
    return window && position >= window ? position + 1 - window : 0;
  }
};

// The down-projections of MLA, and where `cache_latents` writes their normed and rotated parts.
struct CacheLatentsParams {
  const Act* x;  // [tokens, query_rank + head_dim + rope_dim]
  RopeParams rope;
  Act* queries;  // [tokens, query_rank]
  int query_rank;
  KVCache cache;
};

struct RotateQueriesParams {
  const Act* x;  // [tokens, heads, head_dim], of which each head's last `rope_dim` are read
  RopeParams rope;
  Act* rotated;  // [tokens, heads, rope_dim]
  int heads, head_dim, rope_dim;

  HOST_DEVICE const Act* input(int64_t row) const { return x + (row + 1) * head_dim - rope_dim; }
};

// out[t] = the mean square of token t's queries, and that of its keys.
void qk_mean_squares(const Act* qkv, QKVLayout layout, int head_dim, float* out, int tokens);
void rope_cache(const RopeCacheParams& params, int tokens);
// Like `try_gated_gemm`, for the matmul that gives `qkv`. Of that, it writes only the queries.
bool try_rope_gemm(Product product, const RopeCacheParams& params, bool deterministic);
void cache_latents(const State& s, const CacheLatentsParams& params, int tokens);
void rotate_queries(const State& s, const RotateQueriesParams& params, int tokens);
void attention(const AttentionParams& a, Workspace workspace);
// `rotate_queries` into `a.rotated`, and then attention. One kernel may do both, and not write
// there.
void latent_attention(const AttentionParams& a, const RotateQueriesParams& rotation,
                      Workspace workspace);

}  // namespace tandem
