// The gated delta rule, with the convolution before it and the gated norm after it.
//
// Each value head has a matrix S of [value_size, key_size]. A token with the unit key k does
//   delta = beta * (v - decay * S k),   S = decay * S + delta k^T,   output = S q.
//
// The stored matrix lags behind its row. The updates (k, delta, decay) of the tokens since then lie
// in a log, and a step first replays those that were accepted, which gives the same bits as they
// did at first. So a rejected draft costs nothing, and most decode steps only read the matrix: it
// is written when the log is full.
#pragma once

#include <cmath>

#include "kernels.h"
#include "paged_state.h"

namespace tandem {

constexpr float kL2NormEps = 1e-6f;

// Where the parts of one value head's state lie, in bytes. The matrix is first. The value heads of
// a key head each keep its queries and keys, so that none waits for another.
// ops/gated_delta.py says how much room there is, and the log has what the rest leaves.
struct DeltaStateLayout {
  int bytes;
  int header;  // an int: the position that the matrix is for, and of the log's first update
  int history, history_slots, input_bytes;  // the convolution's inputs (q, k, v), by position
  int log, log_slots, update_bytes;         // floats: k, delta, decay and three spare ones

  HOST_DEVICE int input_at(int position) const {
    return history + position % history_slots * input_bytes;
  }
  HOST_DEVICE int update_at(int slot) const { return log + slot * update_bytes; }

  // How many updates lie between the stored matrix and `position`, whatever the header holds.
  HOST_DEVICE int updates_before(int position, int stored_header) const {
    const unsigned count = unsigned(position) - unsigned(stored_header);
    return count <= unsigned(min_int(log_slots, position)) ? count : 0;
  }
};

// The positions that one entry runs in this step. Those from `settled` on may be rejected or run
// again, so the stored matrix must not pass it.
struct RowSpan {
  int row, first_token;
  int begin, settled, end;

  HOST_DEVICE bool is_empty() const { return begin == end; }
  HOST_DEVICE int64_t token(int position) const { return first_token + position - begin; }
};

// What a step does with a log of which `replayed` updates count.
struct LogPlan {
  bool stores_matrix;  // as it is at the span's `settled`
  int start;           // the header after the step

  HOST_DEVICE LogPlan(const DeltaStateLayout& layout, const RowSpan& span, int replayed)
      : stores_matrix(span.begin == 0 || replayed + span.end - span.begin > layout.log_slots),
        start(stores_matrix ? span.settled : span.begin - replayed) {}
};

struct GatedDeltaParams {
  State state;
  PagedState cache;
  DeltaStateLayout layout;
  const Act* projected;          // [tokens, stride]: all heads' q, k, v, z, and maybe b and a
  const float* gates;            // [tokens, 2 * value_heads]: b and a, or null if they are above
  const Bf16* conv;              // [the channels of q, k and v, conv_size]
  const float *a_log, *dt_bias;  // [value_heads]
  const float* norm;             // [value_size]
  float eps;
  Act* out;       // [tokens, value_heads, value_size]
  char* scratch;  // for a GPU's chunks
  int stride, key_heads, value_heads, key_size, value_size, conv_size;
  int group_size;  // the value heads of a key head
  int entries, decodes, tokens;

  // The first column of a value head's q, k, v or z, which are parts 0 to 3.
  HOST_DEVICE int column(int head, int part) const {
    return part < 2 ? (part * key_heads + head / group_size) * key_size
                    : 2 * key_heads * key_size + ((part - 2) * value_heads + head) * value_size;
  }

  HOST_DEVICE float gate(int64_t token, int index) const {
    return gates ? gates[token * 2 * value_heads + index]
                 : to_float(projected[token * stride + column(0, 4) + index]);
  }
  HOST_DEVICE float b(int64_t token, int head) const { return gate(token, head); }
  HOST_DEVICE float a(int64_t token, int head) const { return gate(token, value_heads + head); }

  HOST_DEVICE RowSpan span(int entry) const {
    const int row = state.step.entries[entry].row, first = state.step.offsets[entry];
    const int count = state.step.offsets[entry + 1] - first;
    if (count == 0) return {row, first, 0, 0, 0};
    const int begin = state.batch.computed[row], end = begin + count;
    const int tentative = min_int(min_int(count, state.batch.max_width),
                                  end - min_int(end, state.batch.length[row] - 1));
    return {row, first, begin, end - tentative, end};
  }

  // The position for which this step writes snapshot `i`, or -1.
  HOST_DEVICE int snapshot(const RowSpan& span, int i) const {
    const int position = state.batch.snapshot_positions[span.row * kSnapshots + i];
    return span.begin < position && position <= span.settled ? position : -1;
  }

  // Where a value head's state starts in its run of the pool.
  HOST_DEVICE int state_start(int head) const {
    return cache.start_of(head / group_size) + head % group_size * layout.bytes;
  }
  HOST_DEVICE char* state_page(int row, int copy, int head, int index) const {
    return cache.page(state.batch.state_of(row, copy), head / group_size, index);
  }
  HOST_DEVICE char* state_at(int row, int copy, int head, int offset) const {
    return cache.at(state.batch.state_of(row, copy), head / group_size,
                    head % group_size * layout.bytes + offset);
  }
};

HOST_DEVICE float beta_of(float b) { return 1 / (1 + expf(-b)); }

// The logarithm of a token's decay.
HOST_DEVICE float log_decay_of(float a, float a_log, float dt_bias) {
  const float x = a + dt_bias;
  return -expf(a_log) * (x > 20 ? x : log1pf(expf(x)));
}

// For each token: q and k of each key head, and two rows of 64 and two floats for each value head.
inline int64_t gated_delta_scratch_bytes(const GatedDeltaParams& p) {
  return int64_t{p.tokens} * (4 * p.key_heads * p.key_size + 264 * p.value_heads);
}

void gated_delta(const GatedDeltaParams& p, Workspace workspace);

}  // namespace tandem
