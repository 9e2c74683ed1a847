// Launchers for the ops that are written once and compiled for both back ends.
//
// Such an op is a functor that a thread group runs: one thread on the CPU (cpu/common_ops.cc), one
// thread block on a GPU (cuda/common_ops.cu). Those two files include this one after they define
// launch_groups<size on a GPU>(count, op), which calls op(threads, i) for each i below count.
// launch_over_logits(count, op) does the same with a group that suits a whole row of logits.
#pragma once

#include "batch_ops.h"
#include "cast_weight.h"
#include "clamp.h"
#include "eagle3.h"
#include "expert_parallel.h"
#include "kernels.h"
#include "logprobs.h"
#include "lora.h"
#include "mla.h"
#include "moe.h"
#include "mtp.h"
#include "multimodal_merge.h"
#include "per_layer_input.h"
#include "random.h"
#include "round_weight.h"
#include "sampling.h"
#include "soft_cap.h"
#include "spec_decode.h"

namespace tandem {

void pack(const State& s, int entries, int tokens) {
  launch_groups(1, Pack{s.batch, s.step, entries, tokens});
}

void group_by_adapter(const GroupByAdapter& op) { launch_groups(1, op); }

void sample(const State& s, const float* logits, float* scores, int vocab, const uint32_t* masks,
            int slots) {
  launch_over_logits(slots, Sample{s.batch, s.step, logits, scores, vocab, masks});
}

void advance(const State& s, int entries) {
  launch_groups<256>(1, Advance{s.batch, s.step, entries});
}

void gather_prompt_targets(const State& s, int entry, int first, int* packed, int* targets,
                           int count) {
  launch_groups(1, GatherPromptTargets{s.batch, s.step, entry, first, count, packed, targets});
}

void top_logprobs(const TopLogprobsParams& params, int rows) {
  launch_over_logits(rows, TopLogprobs{params});
}

void round_weight(const RoundWeight& op, int rows) { launch_groups(rows, op); }

void measure_columns(const MeasureColumns& op) {
  launch_groups(ceil_div(op.columns, MeasureColumns::kColumns), op);
}

void draft_ngram(const State& s, int entries) {
  launch_groups(entries, DraftNgram{s.batch, s.step});
}

void begin_drafts(const State& target, const State& proposer, int entries, int lag) {
  launch_groups(1, BeginDrafts{target.batch, proposer.batch, proposer.step, entries, lag});
}

void keep_clusters(const KeepClustersParams& params, int rows) {
  launch_groups(rows, KeepClusters{params});
}

void draft(const State& target, const State& proposer, const float* logits, float* scores,
           Vocabulary v, int entries) {
  launch_over_logits(entries,
                     Draft{target.batch, proposer.batch, proposer.step, logits, scores, v});
}

void load_hidden_states(const State& s, const Act* hidden, const Act* states, Act* out, int width,
                        int tokens) {
  launch_groups(tokens, LoadHiddenStates{s.batch, s.step, hidden, states, out, width});
}

void save_hidden_states(const State& s, const Act* hidden, Act* states, int width, int tokens) {
  launch_groups(tokens, SaveHiddenStates{s.batch, s.step, hidden, states, width});
}

void cache_latents(const State& s, const CacheLatentsParams& params, int tokens) {
  launch_groups<512>(tokens, CacheLatents{s, params});
}

void rotate_queries(const State& s, const RotateQueriesParams& params, int tokens) {
  launch_groups<256>(tokens, RotateQueries{s.step, params});
}

void norm_in_place(Act* x, const Bf16* weight, float eps, float offset, int width, int tokens) {
  launch_groups(tokens, NormInPlace{x, weight, eps, offset, width});
}

void sum_rms_norms(const SumRmsNormsParams& pair, int tokens) {
  launch_groups<512>(tokens, SumRmsNorms{pair});
}

void add_normed(const AddNormedParams& params, int tokens) {
  launch_groups<512>(tokens, AddNormed{params});
}

void gate_layer_input(const GateLayerInputParams& params, int tokens) {
  launch_groups<128>(tokens, GateLayerInput{params});
}

void clamp(const ClampParams& params, int rows) { launch_groups<128>(rows, Clamp{params}); }

void soft_cap(float* logits, float cap, int vocab, int rows) {
  const SoftCap op{logits, cap, vocab};
  launch_groups(rows * op.spans(), op);
}

void concat_rms_norm(const ConcatRmsNormParams& pair, int tokens) {
  launch_groups(tokens, ConcatRmsNorm{pair});
}

void capture_residual(const CaptureResidualParams& params, int tokens) {
  launch_groups(tokens, CaptureResidual{params});
}

void eagle3_inputs(const Eagle3InputsParams& params, int tokens) {
  launch_groups(tokens, Eagle3Inputs{params});
}

void multimodal_merge(const MultimodalMerge& op, int tokens) { launch_groups(tokens, op); }

void random_weights(const RandomWeights& op, int rows) { launch_groups(rows * op.pieces(), op); }

void cast_weight(const CastWeight& op, int rows) { launch_groups<256>(rows * op.spans(), op); }

void moe_route(const MoeRoute& op, int tokens) { launch_groups<128>(tokens, op); }

void moe_combine(const MoeCombine& op, int tokens) {
  launch_groups<MoeCombine::kSpan / kRun>(tokens * op.spans(), op);
}

void moe_list_rows(const MoeListRows& op) {
  launch_groups<MoeListRows::kSpan>(ceil_div(op.tokens * op.top_k, MoeListRows::kSpan), op);
}

void moe_clear_rows(const MoeClearRows& op, int tokens) { launch_groups<256>(tokens, op); }

void moe_partial_sum(const MoePartialSum& op, int tokens) { launch_groups<256>(tokens, op); }

}  // namespace tandem
