// Bindings for the ops of moe.h.
#pragma once

#include "bind.h"
#include "bind_quant_gemm.h"
#include "moe.h"

namespace tandem::binding {

void moe_route(Tensor token_rows, Tensor logits, Optional<Tensor> bias, bool sigmoid, int groups,
               int kept_groups, Tensor topk_weights, Tensor counts, Tensor row_lists,
               Tensor finished, int tokens, Optional<Tensor> logit_bias,
               Optional<Tensor> expert_scales) {
  const int experts = size(counts, 0), top_k = size(topk_weights, 1);
  REQUIRE(groups > 0 && experts % groups == 0 && top_k <= experts / groups * kept_groups)
      << top_k << " of " << experts << " experts from " << kept_groups << " of " << groups;
  const int stride = size(logits, 1);
  REQUIRE(stride >= 2 * experts) << stride << " logits for " << experts << " experts";
  tandem::moe_route(
      {data<int>("token_rows", token_rows, {tokens}),
       data<float>("logits", logits, {tokens, stride}), stride,
       data<float>("logit_bias", logit_bias, {experts}), data<float>("bias", bias, {experts}),
       data<float>("expert_scales", expert_scales, {experts}), experts, top_k, groups, kept_groups,
       sigmoid, data<float>("topk_weights", topk_weights, {tokens, top_k}),
       unpack_expert_rows(counts, row_lists, finished, experts, tokens, false)},
      tokens);
}

void moe_combine(Tensor token_rows, Tensor results, Tensor topk_weights, Tensor counts,
                 Optional<double> min_total, float scale, bool accumulate, Tensor out, int tokens,
                 Optional<Tensor> gate_logits) {
  const int experts = size(counts, 0), top_k = size(topk_weights, 1), width = size(out, 1);
  const int stride = gate_logits.has_value() ? size(gate_logits.value(), 1) : 0;
  const float* gates = data<float>("gate_logits", gate_logits, {tokens, stride});
  REQUIRE(!gates || stride >= 2 * experts + 2) << "no gate among " << stride << " logits";
  tandem::moe_combine(
      {data<int>("token_rows", token_rows, {tokens}),
       data<Act>("results", results, {tokens * top_k, width}),
       data<float>("topk_weights", topk_weights, {tokens, top_k}), experts, top_k, width,
       static_cast<float>(min_total.value_or(-1)), scale, accumulate,
       data<Act>("out", out, {tokens, width}), data<int>("counts", counts, {experts}),
       gates ? gates + 2 * experts : nullptr, stride},
      tokens);
}

}  // namespace tandem::binding

EXPORT(moe_route, binding::moe_route)
EXPORT(moe_combine, binding::moe_combine)
