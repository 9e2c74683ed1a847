// The proposers' ops for speculative decoding, for both back ends. A proposer runs before `pack`,
// and leaves each row's drafts after its last token.
#pragma once

#include "sampling.h"

namespace tandem {

// A row with nothing computed has no hidden state to draft from, and no tokens to look through.
HOST_DEVICE bool can_draft(const Batch& batch, int row) {
  return row >= 0 && batch.status[row] == kRunning && batch.computed[row] > 0;
}

// N-gram lookup: finds an earlier occurrence of the row's last tokens, and drafts what followed it.
// The longest match wins, and of those the latest. One thread group handles one entry.
struct DraftNgram {
  static constexpr int kMaxNgram = 8;
  Batch batch;
  Step step;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int e) const {
    const int row = step.entries[e].row;
    if (!can_draft(batch, row)) return;
    int* tokens = batch.tokens_of(row);
    const int length = batch.length[row];
    Candidate best{0, 0};  // the match's length, and its distance from the end
    for (int back = 1 + threads.rank; back < length; back += threads.size) {
      const int limit = min_int(kMaxNgram, length - back);
      int size = 0;
      while (size < limit && tokens[length - 1 - size] == tokens[length - 1 - size - back]) ++size;
      best = ArgMax{}(best, {static_cast<float>(size), back});
    }
    best = threads.reduce(best, ArgMax{});
    if (threads.rank != 0) return;
    const int count = best.value > 0 ? min_int(step.width - 1, batch.max_drafts(row)) : 0;
    // The copy may run into its own drafts, which continues a short cycle.
    for (int i = length; i < length + count; ++i) tokens[i] = tokens[i - best.token];
    batch.num_drafts[row] = count;
  }
};

// Copies the target's lengths to the proposer's batch, and marks the rows that can draft. With a
// `lag` of 1, the proposer runs the last token that the target has computed.
struct BeginDrafts {
  Batch target, proposer;
  Step step;
  int entries, lag;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int) const {
    for (int e = threads.rank; e < entries; e += threads.size) {
      const int row = step.entries[e].row;
      if (row < 0) continue;
      proposer.length[row] = target.length[row] - lag;
      proposer.computed[row] = target.computed[row] - lag;
      proposer.status[row] = can_draft(target, row) ? kRunning : kEmpty;
    }
  }
};

// Rules out the tokens of all but a row's `kept` best clusters. Tied clusters count as one.
struct KeepClusters {
  KeepClustersParams p;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t row) const {
    const float* scores = p.scores + row * p.clusters;
    float least = INFINITY;
    for (int round = 0; round < p.kept; ++round) {
      Candidate next{-INFINITY, 0};
      for (int i = threads.rank; i < p.clusters; i += threads.size) {
        if (scores[i] < least) next = ArgMax{}(next, {scores[i], i});
      }
      least = threads.reduce(next, ArgMax{}).value;
    }
    for (int token = threads.rank; token < p.vocab; token += threads.size) {
      if (scores[p.cluster_of[token]] < least) p.logits[row * p.vocab + token] = -INFINITY;
    }
  }
};

// Samples one more draft from a proposer's logits, with the noise that the target will use at that
// position. So the two agree wherever their distributions are close, at any temperature.
struct Draft {
  Batch target, proposer;
  Step step;  // the proposer's, which has one slot an entry
  const float* logits;
  float* scores;
  Vocabulary vocabulary;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int e) const {
    if (step.slot_tokens[e] < 0) return;
    const int row = step.entries[e].row, position = proposer.length[row];
    const int drafts = position - target.length[row];
    // A row with no room left keeps its packed token, so that the other rows keep their offsets.
    if (drafts == target.max_drafts(row)) return;
    const Settings& settings = target.settings[row];
    const Penalize penalize{proposer, step, logits, scores, vocabulary, nullptr};
    const Scores<ThreadGroup> adjusted{threads, penalize(threads, row, e), vocabulary};
    const int index = adjusted.choose(settings, adjusted.best(), position);
    if (threads.rank != 0) return;
    target.tokens_of(row)[position] = vocabulary.token(index);
    target.num_drafts[row] = drafts + 1;
    proposer.computed[row] = position;
    proposer.length[row] = position + 1;
  }
};

}  // namespace tandem
