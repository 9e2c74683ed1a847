// The per-token ops before multi-head latent attention (MLA), for both back ends. One thread group
// handles one packed token. The including file has defined `to_act`.
#pragma once

#include "attention.h"
#include "norm.h"

namespace tandem {

// RoPE for one of the `pairs` of a key or query.
struct PairRotation {
  int first, second;
  float cos, sin;

  HOST_DEVICE PairRotation(const RopeParams& rope, int position, int pair, int pairs)
      : first(rope.interleaved ? 2 * pair : pair), second(first + (rope.interleaved ? 1 : pairs)) {
    sincosf(position * rope.frequencies[pair], &sin, &cos);
    cos *= rope.scale, sin *= rope.scale;
  }

  HOST_DEVICE void rotate(Act x, Act y, Act& new_x, Act& new_y) const {
    const float a = to_float(x), b = to_float(y);
    new_x = to_act(a * cos - b * sin), new_y = to_act(b * cos + a * sin);
  }
  HOST_DEVICE void write(Act x, Act y, Act* out) const { rotate(x, y, out[first], out[second]); }
};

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
    NO_UNROLL
    for (int pair = threads.rank; pair < pairs; pair += threads.size) {
      const PairRotation rotation(params.rope, position, pair, pairs);
      rotation.write(latent[rank + rotation.first], latent[rank + rotation.second], key);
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
    NO_UNROLL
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
    NO_UNROLL
    for (int i = threads.rank; i < rank; i += threads.size) {
      largest = fmaxf(largest, magnitude(weighted(i)));
    }
    largest = threads.reduce(largest, [](float a, float b) { return fmaxf(a, b); });
    const float norm = inverse_rms(threads, x, params.rope.eps, rank);
    const KVRounding round(params.cache.element, largest, norm);
    NO_UNROLL
    for (int i = threads.rank; i < rank; i += threads.size) out[i] = round(weighted(i));
    if (threads.rank != 0) return false;
    const bool overflowed = has_overflowed(round.largest_code() * round.scale);
    *scale = overflowed ? 0 : round.scale;
    return overflowed;
  }
};

struct RotateQueries {
  static constexpr int kAtOnce = 8;  // heads, of which a thread loads the same pair

  Step step;
  RotateQueriesParams params;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    const int row = step.token_rows[t], position = step.positions[t];
    if (row < 0) return;
    const int heads = params.heads, pairs = params.rope_dim / 2;
    const Act* x = params.input(t * heads);
    Act* out = params.rotated + t * heads * params.rope_dim;
    NO_UNROLL
    for (int i = threads.rank; i < ceil_div(heads, kAtOnce) * pairs; i += threads.size) {
      const int first = i / pairs * kAtOnce;
      const PairRotation rotation(params.rope, position, i % pairs, pairs);
      Act a[kAtOnce], b[kAtOnce];
      for (int j = 0; j < kAtOnce; ++j) {
        const Act* head = x + min_int(first + j, heads - 1) * params.head_dim;
        a[j] = head[rotation.first], b[j] = head[rotation.second];
      }
      for (int j = 0; j < kAtOnce; ++j) {
        rotation.write(a[j], b[j], out + min_int(first + j, heads - 1) * params.rope_dim);
      }
    }
  }
};

}  // namespace tandem
