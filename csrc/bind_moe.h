// Bindings for the ops of moe.h.
#pragma once

#include "bind.h"
#include "bind_quant_gemm.h"
#include "moe_fused.h"

namespace tandem::binding {

Weighting unpack_weighting(Optional<double> min_total, float scale) {
  return {static_cast<float>(min_total.value_or(-1)), scale};
}

// Its logits follow those of the experts.
SharedGate unpack_gate(const Optional<Tensor>& logits, int experts, int first, int tokens) {
  if (!logits.has_value()) return {};
  const int stride = size(*logits, 1);
  REQUIRE(stride >= 2 * experts + 2) << "no gate among " << stride << " logits";
  return {rows_of<float>("gate_logits", *logits, first, tokens, stride) + 2 * experts, stride};
}

#ifdef TANDEM_CUDA
// Checks one of the experts' projections, and returns it in the form that `moe_route` takes.
Bytes bind_projection(Tensor x, Tensor packed, int element, int group_size, int rows, int columns,
                      bool is_gated, Optional<Tensor> input_order, Bytes activation,
                      bool has_scale_blocks, Optional<Tensor> bias, Tensor out,
                      Optional<Tensor> scratch, int tokens, int top_k) {
  const MatrixShape shape = unpack_shape(element, group_size, rows, columns, is_gated);
  QuantGemmParams p = unpack_gemm(x, {}, packed, shape, input_order, activation, has_scale_blocks,
                                  {}, out, tokens, top_k, is_gated ? top_k : 1, scratch);
  p.bias = data<Bf16>("bias", bias, {p.weights.count * rows});
  return Bytes(reinterpret_cast<const char*>(&p), sizeof p);
}

void route_and_multiply(const MoeRoute& route, const Bytes& projections, Workspace workspace) {
  QuantGemmParams both[2];
  REQUIRE(projections.size() == sizeof both) << "not two bound projections";
  std::memcpy(both, projections.data(), sizeof both);
  for (QuantGemmParams& p : both) {
    REQUIRE(!route.topk_ids && p.weights.count == route.experts && p.tokens == route.tokens &&
            p.per_token == route.top_k)
        << "the projections are for another routing";
    p.expert_rows = route.expert_rows;
  }
  auto& [gate_up, down] = both;
  REQUIRE(gate_up.weights.is_gated && down.x == gate_up.out) << "the projections are not a pair";
  down.expert_rows.is_reused = true;
  if (try_fused_experts(route, gate_up, down, workspace)) return;
  tandem::moe_route(route, route.tokens);
  for (const QuantGemmParams& p : both) tandem::quant_gemm(p, workspace);
}
#endif

void moe_route(Optional<Tensor> token_rows, Tensor logits, Optional<Tensor> bias, bool sigmoid,
               int groups, int kept_groups, int experts, Tensor topk_weights,
               Optional<Tensor> topk_ids, Tensor counts, Tensor row_lists, Tensor finished,
               int tokens, int padded, Optional<Tensor> logit_bias, Optional<Tensor> expert_scales,
               Optional<Tensor> expert_tokens, Optional<Bytes> projections, Tensor workspace,
               bool deterministic) {
  const int top_k = size(topk_weights, 1), stride = size(logits, 1);
  REQUIRE(groups > 0 && experts % groups == 0 && top_k <= experts / groups * kept_groups)
      << top_k << " of " << experts << " experts from " << kept_groups << " of " << groups;
  REQUIRE(stride >= 2 * experts) << stride << " logits for " << experts << " experts";
  REQUIRE(0 <= tokens && tokens <= padded) << tokens << " tokens padded to " << padded;
  REQUIRE(token_rows.has_value() || !tokens) << "no token_rows";
  ExpertRows lists{};
  if (!topk_ids.has_value())
    lists = unpack_expert_rows(counts, row_lists, finished, experts, tokens, false);
  const MoeRoute route{data<int>("token_rows", token_rows, {tokens}),
                       data<float>("logits", logits, {padded, stride}),
                       stride,
                       data<float>("logit_bias", logit_bias, {experts}),
                       data<float>("bias", bias, {experts}),
                       data<float>("expert_scales", expert_scales, {experts}),
                       experts,
                       top_k,
                       groups,
                       kept_groups,
                       sigmoid,
                       data<float>("topk_weights", topk_weights, {tokens, top_k}),
                       lists,
                       data<int>("topk_ids", topk_ids, {padded, top_k}),
                       data<int>("expert_tokens", expert_tokens, {experts}),
                       tokens};
#ifdef TANDEM_CUDA
  if (projections.has_value()) {
    return route_and_multiply(route, *projections, unpack_workspace(workspace, deterministic));
  }
#endif
  REQUIRE(!projections.has_value()) << "only a GPU takes projections";
  tandem::moe_route(route, padded);
}

void moe_combine(Tensor token_rows, Tensor results, Tensor topk_weights, Tensor counts, int experts,
                 Optional<double> min_total, float scale, bool accumulate, Tensor out, int tokens,
                 Optional<Tensor> gate_logits, int first) {
  const int slots = size(counts, 0), top_k = size(topk_weights, 1), width = size(out, 1);
  tandem::moe_combine(
      {data<int>("token_rows", token_rows, {first + tokens}) + first,
       data<Act>("results", results, {tokens * top_k, width}),
       rows_of<float>("topk_weights", topk_weights, first, tokens, top_k), slots, top_k, width,
       unpack_weighting(min_total, scale), accumulate,
       rows_of<Act>("out", out, first, tokens, width), data<int>("counts", counts, {slots}),
       unpack_gate(gate_logits, experts, first, tokens)},
      tokens);
}

}  // namespace tandem::binding

EXPORT(moe_route, binding::moe_route)
EXPORT(moe_combine, binding::moe_combine)
#ifdef TANDEM_CUDA
EXPORT(bind_projection, binding::bind_projection)
#endif
