// The ops around the experts of a rank that holds only some, for both back ends. They work on the
// gathered tokens: equally many of each attention group, one group after the other.
#pragma once

#include "moe.h"

namespace tandem {

// What a rank has of an expert. Mirrors `placement_table` in ops/expert_parallel.py.
struct HeldExpert {
  int slot;  // among the rank's matrices, or -1
  int copy, copies;
};

// Lists the rows of the rank's experts. One thread group handles a span of rows.
struct MoeListRows {
  static constexpr int kSpan = 256;

  const int* topk_ids;  // [tokens, top_k], -1 for none
  int* row_slots;  // [tokens, top_k]: the slot of each row's expert, or -1 if the row is not ours
  const HeldExpert* held;  // [experts]
  int slots, top_k, tokens, group_tokens;
  ExpertRows expert_rows;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int index) const {
    NO_UNROLL
    for (int s = threads.rank; index == 0 && s < slots; s += threads.size)
      expert_rows.finished[s] = 0;
    const int end = min_int((index + 1) * kSpan, tokens * top_k);
    NO_UNROLL
    for (int row = index * kSpan + threads.rank; row < end; row += threads.size) {
      const int slot = row_slots[row] = slot_for(topk_ids[row], row / top_k);
      if (slot < 0) continue;
      const int place = threads.fetch_increment(expert_rows.counts + slot);
      expert_rows.rows[slot * expert_rows.capacity + place] = row;
    }
  }

  // Each group starts with another copy, or groups with one token would all use the first.
  HOST_DEVICE int slot_for(int expert, int token) const {
    if (expert < 0) return -1;
    const HeldExpert own = held[expert];
    return (token / group_tokens + token % group_tokens) % own.copies == own.copy ? own.slot : -1;
  }
};

// Zeroes the results that other ranks have, and resets the counts. One thread group handles a
// token.
struct MoeClearRows {
  const int* row_slots;  // [tokens, top_k]
  Act* results;          // [tokens, top_k, width]
  int slots, top_k, width;
  int* counts;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    NO_UNROLL
    for (int s = threads.rank; t == 0 && s < slots; s += threads.size) counts[s] = 0;
    for (int64_t row = t * top_k; row < (t + 1) * top_k; ++row) {
      if (row_slots[row] >= 0) continue;
      ActRun* runs = reinterpret_cast<ActRun*>(results + row * width);
      for (int i = threads.rank; i < width / kRun; i += threads.size) runs[i] = {};
    }
  }
};

// Sums the weighted results that this rank has of a token, and resets the counts. One thread group
// handles a token.
struct MoePartialSum {
  static constexpr int kAtOnce = 4;  // runs that a thread loads together
  static constexpr int kMarked = 31;

  const int* row_slots;       // [tokens, top_k]
  const Act* results;         // [tokens, top_k, width]
  const float* topk_weights;  // [tokens, top_k]
  int slots, top_k, width;
  Weighting weighting;
  Act* out;  // [tokens, width]
  int* counts;
  // [home_tokens, width] or null: added to the tokens from `home_first` on. It may be `out`.
  const Act* addend;
  int home_first, home_tokens;
  SharedGate gate;  // scales the addend

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    NO_UNROLL
    for (int s = threads.rank; t == 0 && s < slots; s += threads.size) counts[s] = 0;
    const int* own_slots = row_slots + t * top_k;
    const float* weights = topk_weights + t * top_k;
    float total = 0;
    unsigned own = 0;  // a bit for each row that is here; those from kMarked on share the last
    NO_UNROLL
    for (int first = 0; first < top_k; first += kRun) {
      for (int i = 0; i < kRun; ++i) {  // with no branch, so that a GPU waits for memory once
        const int j = min_int(first + i, top_k - 1);
        const float weight = weights[j];
        total += first + i < top_k ? weight : 0;
        own |= unsigned{own_slots[j] >= 0} << min_int(j, kMarked);
      }
    }
    const float factor = weighting.factor(total);
    const int64_t home = t - home_first;
    NO_UNROLL
    for (int first = threads.rank; first < width / kRun; first += kAtOnce * threads.size) {
      float sums[kAtOnce][kRun] = {};
      if (addend && 0 <= home && home < home_tokens)
        add<ThreadGroup::size>(sums, addend + home * width, first, gate.share(home));
      NO_UNROLL
      for (int j = 0; j < top_k && own >> min_int(j, kMarked); ++j) {
        if (j < kMarked ? !(own >> j & 1) : own_slots[j] < 0) continue;
        add<ThreadGroup::size>(sums, results + (t * top_k + j) * width, first, weights[j] * factor);
      }
      for (int i = 0; i < kAtOnce; ++i) {
        ActRun run;
        for (int k = 0; k < kRun; ++k) store_act(run.at[k], sums[i][k]);
        if (const int at = first + i * threads.size; at < width / kRun)
          reinterpret_cast<ActRun*>(out + t * width)[at] = run;
      }
    }
  }

  template <int Stride>
  HOST_DEVICE void add(float (&sums)[kAtOnce][kRun], const Act* row, int first,
                       float weight) const {
    ActRun runs[kAtOnce];
    for (int i = 0; i < kAtOnce; ++i) {
      const int at = first + i * Stride;
      runs[i] = reinterpret_cast<const ActRun*>(row)[at < width / kRun ? at : first];
    }
    for (int i = 0; i < kAtOnce; ++i) {
      for (int k = 0; k < kRun; ++k) sums[i][k] += weight * to_float(runs[i].at[k]);
    }
  }
};

void moe_list_rows(const MoeListRows& op);
void moe_clear_rows(const MoeClearRows& op, int tokens);
void moe_partial_sum(const MoePartialSum& op, int tokens);

}  // namespace tandem
