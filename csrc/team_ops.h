// Launchers for the ops that both back ends share. The one file that includes this has defined
// run_teams(count, op), which calls op(team, i) for each i below count.
#pragma once

#include "bookkeeping.h"
#include "kernels.h"
#include "sampling.h"

namespace tandem {

void pack(const State& s, int entries, int tokens) {
  run_teams(1, Pack{s.batch, s.step, entries, tokens});
}

void penalize(const State& s, const float* logits, float* scores, int vocab, int slots) {
  run_teams(slots, Penalize{s.batch, s.step, logits, scores, vocab});
}

void sample(const State& s, const float* logits, const float* scores, int vocab, int slots) {
  run_teams(slots, Sample{s.batch, s.step, logits, scores, vocab});
}

void verify(const State& s, int entries) {
  run_teams(1, EachEntry<verify_entry>{s.batch, s.step, entries});
}

void stop(const State& s, int entries) {
  run_teams(1, EachEntry<stop_entry>{s.batch, s.step, entries});
}

void update(const State& s, int entries) {
  run_teams(1, EachEntry<update_entry>{s.batch, s.step, entries});
}

void step(const State& s, int entries) { run_teams(1, TakeBlocks{s.batch, s.step, entries}); }

}  // namespace tandem
