// Launchers for the ops that both back ends share. The one file that includes this has defined
// run_teams(count, op), which calls op(team, i) for each i below count.
#pragma once

#include "batch_ops.h"
#include "kernels.h"
#include "logprobs.h"
#include "mla.h"
#include "moe.h"
#include "mtp.h"
#include "multimodal_merge.h"
#include "random.h"
#include "sampling.h"
#include "spec_decode.h"

namespace tandem {

void pack(const State& s, int entries, int tokens) {
  run_teams(1, Pack{s.batch, s.step, entries, tokens});
}

void penalize(const State& s, const float* logits, float* scores, Vocabulary v,
              const uint32_t* masks, int slots) {
  run_teams(slots, Penalize{s.batch, s.step, logits, scores, v, masks});
}

void sample(const State& s, const float* logits, const float* scores, int vocab, int slots) {
  run_teams(slots, Sample{s.batch, s.step, logits, scores, {vocab}});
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

void pick_prompt(const State& s, int entry, int first, int* packed, int* targets, int count) {
  run_teams(1, PickPrompt{s.batch, s.step, entry, first, count, packed, targets});
}

void rank(const Ranking& job, int rows) { run_teams(rows, Rank{job}); }

void draft_ngram(const State& s, int entries) { run_teams(entries, DraftNgram{s.batch, s.step}); }

void begin_drafts(const State& target, const State& proposer, int entries) {
  run_teams(1, BeginDrafts{target.batch, proposer.batch, proposer.step, entries});
}

void draft(const State& target, const State& proposer, const float* logits, const float* scores,
           Vocabulary v, int entries) {
  run_teams(entries, Draft{target.batch, proposer.batch, proposer.step, logits, scores, v});
}

void recall_states(const State& s, const Act* hidden, const Act* states, Act* out, int width,
                   int tokens) {
  run_teams(tokens, RecallStates{s.batch, s.step, hidden, states, out, width});
}

void keep_states(const State& s, const Act* hidden, Act* states, int width, int tokens) {
  run_teams(tokens, KeepStates{s.batch, s.step, hidden, states, width});
}

void cache_latents(const State& s, const Compressed& job, int tokens) {
  run_teams(tokens, CacheLatents{s, job});
}

void split_queries(const State& s, const QueryParts& job, int tokens) {
  run_teams(tokens, SplitQueries{s.step, job});
}

void norm_in_place(Act* x, const Bf16* weight, float eps, int width, int tokens) {
  run_teams(tokens, NormInPlace{x, weight, eps, width});
}

void join_normed(const NormedPair& pair, int tokens) { run_teams(tokens, JoinNormed{pair}); }

void splice(const Splice& op, int tokens) { run_teams(tokens, op); }

void draw_weights(const DrawWeights& op, int rows) { run_teams(rows * op.pieces(), op); }

void route(const Route& op, int tokens) { run_teams(tokens, op); }

void mix(const Mix& op, int tokens) { run_teams(tokens, op); }

}  // namespace tandem
