// Bindings for the ops of lora.h.
#pragma once

#include "bind.h"
#include "bind_matmul.h"
#include "lora.h"

namespace tandem::binding {

// Each slot's last tile may be short, and so may that of the tokens without an adapter.
AdapterTiles unpack_tiles(const Tensor& tile_slots, const Tensor& tile_tokens, int slots,
                          int tokens) {
  REQUIRE(tokens > 0 && slots > 0) << tokens << " tokens and " << slots << " slots";
  const int count = min_int(tokens, (tokens + (kLoraTile - 1) * (slots + 1)) / kLoraTile);
  return {data<int>("tile_slots", tile_slots, {count}),
          data<int>("tile_tokens", tile_tokens, {count, kLoraTile}), count};
}

void group_by_adapter(Bytes bound, Tensor tile_slots, Tensor tile_tokens, Tensor entry_scratch,
                      int slots, int entries, int tokens) {
  const State s = unbind(bound, entries, tokens);
  int* scratch = data<int>("entry_scratch", entry_scratch, {2 * entries});
  tandem::group_by_adapter({s.batch, s.step, unpack_tiles(tile_slots, tile_tokens, slots, tokens),
                            scratch, scratch + entries, entries, slots});
}

void add_lora(Tensor tile_slots, Tensor tile_tokens, Tensor slots, int max_rank, Tensor partials,
              Tensor parts, int first_entry, int max_inputs, int max_outputs, bool has_whole_vecs,
              Tensor x, Tensor out, Optional<Tensor> gated, Optional<Tensor> squares,
              int norm_width, float eps, Bytes activation, int tokens) {
  LoraParams p{unpack_tiles(tile_slots, tile_tokens, size(slots, 0), tokens)};
  p.slot_bytes = slots.size(1), p.slots = data<char>("slots", slots, {1, p.slot_bytes});
  p.num_parts = size(parts, 0), p.first_entry = first_entry;
  p.parts = reinterpret_cast<LoraPart*>(data<int>("parts", parts, {1, 4}));
  p.max_inputs = max_inputs, p.max_outputs = max_outputs, p.max_rank = max_rank;
  p.x_width = size(x, 1), p.out_width = size(out, 1), p.tokens = tokens;
  REQUIRE(max_rank > 0 && max_rank % kLoraTile == 0) << "rank " << max_rank;
  REQUIRE(max_inputs <= p.x_width && max_outputs <= p.out_width) << "a part is too wide";
  p.x = data<Act>("x", x, {tokens, p.x_width});
  p.out_is_float = out.dtype() == dtype_of<float>();
  p.out = p.out_is_float ? static_cast<void*>(data<float>("out", out, {tokens, p.out_width}))
                         : data<Act>("out", out, {tokens, p.out_width});
  p.has_whole_vecs = has_whole_vecs && p.out_width % 8 == 0;
  const int64_t places = p.tiles.count * kLoraTile;
  p.partials = data<float>("partials", partials, {places * p.num_parts * p.spans() * max_rank});
  p.gated = data<Act>("gated", gated, {tokens, p.out_width / 2});
  p.activation = unpack_activation(activation);
  p.scales = unpack_scales(squares, norm_width, eps, tokens);
  REQUIRE(!p.gated || (p.num_parts == 2 && out.dtype() == dtype_of<Act>())) << "no gate and up";
  tandem::add_lora(p);
}

}  // namespace tandem::binding

EXPORT(group_by_adapter, binding::group_by_adapter)
EXPORT(add_lora, binding::add_lora)
