// Bindings for the ops of gated_delta.h.
#pragma once

#include "bind_paged_state.h"
#include "gated_delta.h"

namespace tandem::binding {

inline DeltaStateLayout delta_state_layout(const GatedDeltaParams& p) {
  const int width = p.state.batch.max_width;
  DeltaStateLayout layout{};
  layout.bytes = p.cache.head_bytes / p.group_size;
  layout.header = p.key_size * p.value_size * sizeof(float);
  layout.history = layout.header + 32;  // a whole sector
  layout.history_slots = p.conv_size - 1 + width;
  layout.input_bytes = (2 * p.key_size + p.value_size) * sizeof(Act);
  layout.log = layout.history + layout.history_slots * layout.input_bytes;
  layout.update_bytes = (p.key_size + p.value_size + 4) * sizeof(float);
  layout.log_slots = (layout.bytes - layout.log) / layout.update_bytes;
  REQUIRE(layout.bytes % 16 == 0 && layout.log_slots >= width)
      << "a state of " << p.cache.head_bytes << " bytes a head does not suit steps of " << width
      << " tokens";
  return layout;
}

void gated_delta(Bytes bound, Tensor projected, Optional<Tensor> gates, Tensor conv, Tensor a_log,
                 Tensor dt_bias, Tensor norm, float eps, Tensor pool, int layer, int heads,
                 int head_bytes, Tensor out, Optional<Tensor> scratch, int entries, int decodes,
                 int tokens, Tensor workspace, bool deterministic) {
  GatedDeltaParams p{unbind(bound, entries, tokens)};
  p.entries = entries, p.decodes = decodes, p.tokens = tokens, p.eps = eps;
  REQUIRE(0 <= decodes && decodes <= entries) << decodes << " decodes of " << entries;
  REQUIRE(conv.ndim() == 3 && heads > 0) << "not a convolution's weight, or no heads";
  p.key_heads = heads, p.value_heads = size(a_log, 0), p.value_size = size(norm, 0);
  const int channels = size(conv, 0), values = p.value_heads * p.value_size;
  p.key_size = (channels - values) / (2 * heads), p.conv_size = size(conv, 2);
  p.group_size = p.value_heads / heads;
  REQUIRE(p.group_size > 0 && p.value_heads % heads == 0 && p.column(0, 3) == channels)
      << channels << " channels for " << heads << " key and " << p.value_heads << " value heads";
  REQUIRE(p.key_size > 0 && (p.key_size | p.value_size) % 16 == 0)
      << "head sizes of " << p.key_size << " and " << p.value_size;
  p.stride = channels + values + (gates.has_value() ? 0 : 2 * p.value_heads);
  p.projected = data<Act>("projected", projected, {tokens, p.stride});
  p.gates = data<float>("gates", gates, {tokens, 2 * p.value_heads});
  p.conv = data<Bf16>("conv", conv, {channels, 1, p.conv_size});
  p.a_log = data<float>("a_log", a_log, {p.value_heads});
  p.dt_bias = data<float>("dt_bias", dt_bias, {p.value_heads});
  p.norm = data<float>("norm", norm, {p.value_size});
  p.out = data<Act>("out", out, {tokens, values});
  p.scratch = data<char>("scratch", scratch, {gated_delta_scratch_bytes(p)});
  p.cache = paged_state(p.state, pool, layer, heads, head_bytes);
  p.layout = delta_state_layout(p);
  tandem::gated_delta(p, unpack_workspace(workspace, deterministic));
}

}  // namespace tandem::binding

EXPORT(gated_delta, binding::gated_delta)
