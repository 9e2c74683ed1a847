// Top logprobs and prompt logprobs, for both back ends.
#pragma once

#include "sampling.h"

namespace tandem {

// For a run of one entry's prompt tokens: each one's index among the packed tokens, and the token
// that follows it.
struct GatherPromptTargets {
  Batch batch;
  Step step;
  int entry, first, count;
  int *packed, *targets;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int) const {
    for (int i = threads.rank; i < count; i += threads.size) {
      const int t = packed[i] = step.offsets[entry] + first + i;
      targets[i] = batch.tokens_of(step.token_rows[t])[step.positions[t] + 1];
    }
  }
};

// One thread group handles one row of logits. Its logprobs are bit-identical to those of `sample`.
struct TopLogprobs {
  TopLogprobsParams params;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int row) const {
    if (params.counts[row] < 0) return;
    const Scores<ThreadGroup> raw{
        threads, params.logits + int64_t{row} * params.vocab, {params.vocab}};
    const float top = raw.best_logit().value;
    const double total = raw.mass_from(-INFINITY, top, 1);
    const auto put = [&](int place, int token) {
      if (threads.rank != 0) return;
      const int64_t at = int64_t{row} * kLogprobsPerToken + place;
      params.tokens[at] = token;
      params.logprobs[at] = token < 0 ? 0 : logprob(raw.score[token], top, total);
    };
    put(0, params.targets[row]);

    // Each thread offers the best of its tokens, and only the winner has to search again.
    Candidate own = best_after(raw, {INFINITY, -1});
    for (int place = 1; place <= params.counts[row]; ++place) {
      const Candidate winner = threads.reduce(own, ArgMax{});
      put(place, winner.token);
      if (winner.token == own.token) own = best_after(raw, own);
    }
  }

  template <class ThreadGroup>
  static HOST_DEVICE Candidate best_after(const Scores<ThreadGroup>& raw, Candidate last) {
    Candidate best{-INFINITY, -1};
    raw.for_each([&](int v, float x) {
      if (x > best.value && (x < last.value || (x == last.value && v > last.token))) best = {x, v};
    });
    return best;
  }
};

}  // namespace tandem
