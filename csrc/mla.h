// The per-token ops before multi-head latent attention (MLA), for both back ends. One thread group
// handles one packed token. The including file has defined `to_act`.
#pragma once

#include "attention.h"
#include "norm.h"

namespace tandem {

// Applies RoPE to one pair of a key or query.
HOST_DEVICE void rotate_pair(const RopeParams& rope, int position, int pair, int pairs,
                             const Act* x, Act* out) {
  const int first = rope.interleaved ? 2 * pair : pair;
  const int second = rope.interleaved ? first + 1 : first + pairs;
  const float angle = position * rope.frequencies[pair], a = to_float(x[first]),
              b = to_float(x[second]);
  const float cos = cosf(angle) * rope.scale, sin = sinf(angle) * rope.scale;
  out[first] = to_act(a * cos - b * sin);
  out[second] = to_act(b * cos + a * sin);
}

struct CacheLatents {
  State s;
  CacheLatentsParams params;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    const int row = s.step.token_rows[t], position = s.step.positions[t];
    if (row < 0) return;
    const KVCache& cache = params.cache;
    const int rank = cache.head_dim, pairs = cache.rope_dim / 2, slot = position % cache.block_size;
    const int block = s.batch.blocks_of(row)[position / cache.block_size];
    const Act* latent =
        params.x + t * (params.query_rank + rank + cache.rope_dim) + params.query_rank;
    if (params.query_rank) {
      normalize(threads, latent - params.query_rank, params.rope.q_norm, params.rope.eps,
                params.queries + t * params.query_rank, params.query_rank);
    }
    Act* key = cache.rotated(block, slot);
    for (int pair = threads.rank; pair < pairs; pair += threads.size) {
      rotate_pair(params.rope, position, pair, pairs, latent + rank, key);
    }
    // Both writes sum over the threads first, so `key` is complete by their end.
    const bool overflowed =
        cache.is_quantized() ? write_codes(threads, latent, cache.vector<uint8_t>(block, 0, slot),
                                           cache.scale(block, 0, slot))
                             : write(threads, latent, cache.vector(block, 0, slot));
    if (overflowed) key[0] = to_act(NAN);  // see KVCache
  }

  // Returns whether this thread stored a zero in place of a number that has overflowed.
  template <class ThreadGroup>
  HOST_DEVICE bool write(const ThreadGroup& threads, const Act* x, Act* out) const {
    const int rank = params.cache.head_dim;
    const float norm = inverse_rms(threads, x, params.rope.eps, rank);
    bool overflowed = false;
    for (int i = threads.rank; i < rank; i += threads.size) {
      const float value = to_float(x[i]) * norm * to_float(params.rope.k_norm[i]);
      overflowed |= has_overflowed(value);
      out[i] = to_act(has_overflowed(value) ? 0 : value);
    }
    return overflowed;
  }

  // The norm's division is folded into the scale.
  template <class ThreadGroup>
  HOST_DEVICE bool write_codes(const ThreadGroup& threads, const Act* x, uint8_t* out,
                               float* scale) const {
    const int rank = params.cache.head_dim;
    const auto weighted = [&](int i) { return to_float(x[i]) * to_float(params.rope.k_norm[i]); };
    float largest = 0;
    for (int i = threads.rank; i < rank; i += threads.size) {
      largest = fmaxf(largest, magnitude(weighted(i)));
    }
    largest = threads.reduce(largest, [](float a, float b) { return fmaxf(a, b); });
    const float norm = inverse_rms(threads, x, params.rope.eps, rank);
    const KVRounding round(params.cache.element, largest, norm);
    for (int i = threads.rank; i < rank; i += threads.size) out[i] = round(weighted(i));
    if (threads.rank != 0) return false;
    const bool overflowed = has_overflowed(round.largest_code() * round.scale);
    *scale = overflowed ? 0 : round.scale;
    return overflowed;
  }
};

struct SplitQueries {
  Step step;
  SplitQueriesParams params;

  struct alignas(16) Vec8 {
    Act at[8];
  };

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    if (step.token_rows[t] < 0) return;
    const int whole = params.plain_dim + params.rope_dim, vecs = params.plain_dim / 8;
    const Act* heads = params.x + t * params.heads * whole;
    Vec8* plain = reinterpret_cast<Vec8*>(params.plain) + t * params.heads * vecs;
    for (int i = threads.rank; i < params.heads * vecs; i += threads.size) {
      plain[i] = reinterpret_cast<const Vec8*>(heads + i / vecs * whole)[i % vecs];
    }
    const int pairs = params.rope_dim / 2, position = step.positions[t];
    for (int i = threads.rank; i < params.heads * pairs; i += threads.size) {
      const int head = i / pairs;
      rotate_pair(params.rope, position, i % pairs, pairs, heads + head * whole + params.plain_dim,
                  params.rotated + (t * params.heads + head) * params.rope_dim);
    }
  }
};

}  // namespace tandem
