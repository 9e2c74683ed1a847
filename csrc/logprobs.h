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
    const int count = params.counts[row];
    int* tokens = params.tokens + int64_t{row} * kLogprobsPerToken;
    float* logprobs = params.logprobs + int64_t{row} * kLogprobsPerToken;
    if (threads.rank == 0) tokens[0] = params.targets[row];

    // Each thread offers the best of its tokens, and searches again after every second win.
    BestTwo own;
    Candidate winner{INFINITY, -1};
    for (int place = 1, left = 0; place <= count; ++place) {
      if (left == 0) own = best_after(raw, winner), left = 2;
      winner = threads.reduce(own.first, ArgMax{});
      if (place % threads.size == threads.rank) tokens[place] = winner.token;
      if (winner.token >= 0 && winner.token == own.first.token) own.first = own.second, --left;
    }
    for (int place = threads.rank; place <= count; place += threads.size) {
      logprobs[place] = tokens[place] < 0 ? 0 : logprob(raw.score[tokens[place]], top, total);
    }
  }

  template <class ThreadGroup>
  static HOST_DEVICE BestTwo best_after(const Scores<ThreadGroup>& raw, Candidate last) {
    BestTwo best;
    raw.for_each([&](int v, float x) {
      if (x < last.value || (x == last.value && v > last.token)) best.offer({x, v});
    });
    return best;
  }
};

}  // namespace tandem
