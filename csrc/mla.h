// What latent attention does to each token before it attends, written once for both back ends. One
// team handles one packed token. The including file has defined narrow for Act.
#pragma once

#include "attention.h"
#include "norm.h"

namespace tandem {

// Turns one pair of a rotated key or query.
HOST_DEVICE void turn_pair(const Rope& rope, int position, int pair, int pairs, const Act* x,
                           Act* out) {
  const int first = rope.interleaved ? 2 * pair : pair;
  const int second = rope.interleaved ? first + 1 : first + pairs;
  const float angle = position * rope.frequencies[pair], a = widen(x[first]), b = widen(x[second]);
  const float cos = cosf(angle) * rope.scale, sin = sinf(angle) * rope.scale;
  out[first] = narrow(a * cos - b * sin);
  out[second] = narrow(b * cos + a * sin);
}

struct CacheLatents {
  State s;
  Compressed job;

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int64_t t) const {
    const int row = s.step.token_rows[t], position = s.step.positions[t];
    if (row < 0) return;
    const Cache& cache = job.cache;
    const int rank = cache.head_dim, pairs = cache.rope_dim / 2, slot = position % cache.block_size;
    const int block = s.batch.blocks_of(row)[position / cache.block_size];
    const Act* latent = job.x + t * (job.query_rank + rank + cache.rope_dim) + job.query_rank;
    if (job.query_rank) {
      normalize(team, latent - job.query_rank, job.rope.q_norm, job.rope.eps,
                job.queries + t * job.query_rank, job.query_rank);
    }
    if (cache.is_int8) {
      write_int8(team, latent, cache.vector<int8_t>(block, 0, slot), cache.scale(block, 0, slot));
    } else {
      normalize(team, latent, job.rope.k_norm, job.rope.eps, cache.vector(block, 0, slot), rank);
    }
    for (int pair = team.rank; pair < pairs; pair += team.size) {
      turn_pair(job.rope, position, pair, pairs, latent + rank, cache.rotated(block, slot));
    }
  }

  // The norm's division goes into the scale.
  template <class Team>
  HOST_DEVICE void write_int8(const Team& team, const Act* x, int8_t* out, float* scale) const {
    const int rank = job.cache.head_dim;
    const auto weighted = [&](int i) { return widen(x[i]) * widen(job.rope.k_norm[i]); };
    float largest = 0;
    for (int i = team.rank; i < rank; i += team.size) largest = fmaxf(largest, fabsf(weighted(i)));
    const Int8Rounding round(team.reduce(largest, [](float a, float b) { return fmaxf(a, b); }));
    for (int i = team.rank; i < rank; i += team.size) out[i] = round(weighted(i));
    const float norm = inverse_rms(team, x, job.rope.eps, rank);
    if (team.rank == 0) *scale = round.scale * norm;
  }
};

struct SplitQueries {
  Step step;
  QueryParts job;

  struct alignas(16) Run {
    Act at[8];
  };

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int64_t t) const {
    if (step.token_rows[t] < 0) return;
    const int whole = job.plain_dim + job.rope_dim, runs = job.plain_dim / 8;
    const Act* heads = job.x + t * job.heads * whole;
    Run* plain = reinterpret_cast<Run*>(job.plain) + t * job.heads * runs;
    for (int i = team.rank; i < job.heads * runs; i += team.size) {
      plain[i] = reinterpret_cast<const Run*>(heads + i / runs * whole)[i % runs];
    }
    const int pairs = job.rope_dim / 2, position = step.positions[t];
    for (int i = team.rank; i < job.heads * pairs; i += team.size) {
      const int head = i / pairs;
      turn_pair(job.rope, position, i % pairs, pairs, heads + head * whole + job.plain_dim,
                job.rotated + (t * job.heads + head) * job.rope_dim);
    }
  }
};

}  // namespace tandem
