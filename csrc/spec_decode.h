// The ops of the proposers, written once for both back ends. A proposer runs before `pack`, and
// leaves each row's drafts after its last token.
#pragma once

#include "sampling.h"

namespace tandem {

// A row with nothing computed has no hidden state to draft from, and no tokens to look through.
HOST_DEVICE bool can_draft(const Batch& batch, int row) {
  return row >= 0 && batch.status[row] == kRunning && batch.computed[row] > 0;
}

// Finds where the row's last tokens stood before, and drafts what followed them there. The longest
// match wins, and of those the latest. One team handles one entry.
struct DraftNgram {
  static constexpr int kLongestMatch = 8;
  Batch batch;
  Step step;

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int e) const {
    const int row = step.entries[e].row;
    if (!can_draft(batch, row)) return;
    int* tokens = batch.tokens_of(row);
    const int length = batch.length[row];
    Candidate best{0, 0};  // the tokens that match, and how far back they do
    for (int back = 1 + team.rank; back < length; back += team.size) {
      const int most = least(kLongestMatch, length - back);
      int size = 0;
      while (size < most && tokens[length - 1 - size] == tokens[length - 1 - size - back]) ++size;
      best = Better{}(best, {static_cast<float>(size), back});
    }
    best = team.reduce(best, Better{});
    if (team.rank != 0) return;
    const int count = best.value > 0 ? least(step.width - 1, batch.room_for_drafts(row)) : 0;
    // The copy may run into its own drafts, which continues a short cycle.
    for (int i = length; i < length + count; ++i) tokens[i] = tokens[i - best.token];
    batch.num_drafts[row] = count;
  }
};

// Brings a proposer's own lengths and flags level with the target's.
struct BeginDrafts {
  Batch target, proposer;
  Step step;
  int entries;

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int) const {
    for (int e = team.rank; e < entries; e += team.size) {
      const int row = step.entries[e].row;
      if (row < 0) continue;
      proposer.length[row] = target.length[row];
      proposer.computed[row] = target.computed[row];
      proposer.status[row] = can_draft(target, row) ? kRunning : kEmpty;
    }
  }
};

// Samples one more draft from a proposer's logits, with the noise that the target will use at that
// position. So the two agree wherever their distributions are close, at any temperature.
struct Draft {
  Batch target, proposer;
  Step step;  // the proposer's, which has one slot an entry
  const float *logits, *scores;
  Vocabulary vocabulary;

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int e) const {
    if (step.slot_tokens[e] < 0) return;
    const int row = step.entries[e].row, position = proposer.length[row];
    const int drafts = position - target.length[row];
    // A row with no room left stays in the pack, so that the others keep their places in it.
    if (drafts == target.room_for_drafts(row)) return;
    const Settings& settings = target.settings[row];
    const float* own = (settings.penalized ? scores : logits) + int64_t{e} * vocabulary.size;
    const Scores<Team> adjusted{team, own, vocabulary};
    const int place = adjusted.choose(settings, adjusted.best(), position);
    if (team.rank != 0) return;
    target.tokens_of(row)[position] = vocabulary.token(place);
    target.num_drafts[row] = drafts + 1;
    proposer.computed[row] = position;
    proposer.length[row] = position + 1;
  }
};

}  // namespace tandem
