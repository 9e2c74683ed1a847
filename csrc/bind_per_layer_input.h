// Bindings for the ops of per_layer_input.h.
#pragma once

#include "bind.h"
#include "bind_quant_gemm.h"

namespace tandem::binding {

void add_normed(Tensor residual, Optional<Tensor> delta, Optional<Tensor> weight, float eps,
                Tensor out, int tokens) {
  REQUIRE(delta.has_value() == weight.has_value()) << "a delta and its weight go together";
  const int width = size(out, 1);
  tandem::add_normed(
      {data<float>("residual", residual, {tokens, width}),
       data<Act>("delta", delta, {tokens, width}), data<Bf16>("weight", weight, {width}), eps,
       data<Act>("out", out, {tokens, width}), width},
      tokens);
}

void gate_layer_input(Tensor gates, Bytes activation, int layer, Tensor ids, Tensor table,
                      float table_scale, Tensor projected, Tensor norm, float eps, int tokens) {
  const int width = size(gates, 1), layers = size(table, 1) / width;
  REQUIRE(0 <= layer && layer < layers) << "layer " << layer << " of " << layers;
  tandem::gate_layer_input(
      {data<Act>("gates", gates, {tokens, width}), unpack_activation(activation), layer, layers,
       width, data<int>("ids", ids, {tokens}), data<Bf16>("table", table, {1, layers * width}),
       table_scale, data<Act>("projected", projected, {tokens, layers * width}),
       data<Bf16>("norm", norm, {width}), eps},
      tokens);
}

}  // namespace tandem::binding

EXPORT(add_normed, binding::add_normed)
EXPORT(gate_layer_input, binding::gate_layer_input)
