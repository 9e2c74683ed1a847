// The logprobs that only some requests ask for, written once for both back ends.
#pragma once

#include "sampling.h"

namespace tandem {

// For a run of one entry's prompt tokens: where each is in the pack, and the token that follows it.
struct PickPrompt {
  Batch batch;
  Step step;
  int entry, first, count;
  int *packed, *targets;

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int) const {
    for (int i = team.rank; i < count; i += team.size) {
      const int t = packed[i] = step.offsets[entry] + first + i;
      targets[i] = batch.tokens_of(step.token_rows[t])[step.positions[t] + 1];
    }
  }
};

// One team handles one row of logits. Its logprobs have the bits that `sample` would report.
struct Rank {
  Ranking job;

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int row) const {
    if (job.counts[row] < 0) return;
    const Scores<Team> raw{team, job.logits + int64_t{row} * job.vocab, {job.vocab}};
    const float top = raw.best().value;
    const double total = raw.mass_from(-INFINITY, top, 1);
    const auto put = [&](int place, int token) {
      if (team.rank != 0) return;
      const int64_t at = int64_t{row} * kRanked + place;
      job.tokens[at] = token;
      job.logprobs[at] = token < 0 ? 0 : logprob(raw.score[token], top, total);
    };
    put(0, job.targets[row]);

    // Each member offers the best of its share, and only the winner has to look again.
    Candidate own = best_after(raw, {INFINITY, -1});
    for (int place = 1; place <= job.counts[row]; ++place) {
      const Candidate winner = team.reduce(own, Better{});
      put(place, winner.token);
      if (winner.token == own.token) own = best_after(raw, own);
    }
  }

  template <class Team>
  static HOST_DEVICE Candidate best_after(const Scores<Team>& raw, Candidate last) {
    Candidate best{-INFINITY, -1};
    raw.each([&](int v, float x) {
      if (x > best.value && (x < last.value || (x == last.value && v > last.token))) best = {x, v};
    });
    return best;
  }
};

}  // namespace tandem
