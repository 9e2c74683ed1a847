// LoRA: each token adds scale * B * A * x of its own adapter to a projection's output.
//
// An adapter lies in a slot of device memory, as models/lora/slot_layout.py writes it. Once a step,
// `group_by_adapter` sorts the tokens into tiles that each have one adapter. A token's sums do not
// depend on its tile or on its place there.
#pragma once

#include "batch_ops.h"
#include "kernels.h"

namespace tandem {

// Mirror the same in ops/lora.py.
constexpr int kLoraTile = 16;       // tokens; ranks are padded to a multiple of it too
constexpr int kLoraAlignment = 32;  // a matrix's inputs or outputs are padded to a multiple of it
constexpr int kLoraSpan = 1024;     // the inputs that one thread block of a GPU sums

HOST_DEVICE int lora_padded(int size) { return ceil_div(size, kLoraAlignment) * kLoraAlignment; }

// The columns of x and of out that one pair of matrices connects.
struct LoraPart {
  int first_input, inputs, first_output, outputs;
};

// A slot starts with one of these for each part of the model.
struct LoraEntry {
  int64_t a;  // in bytes from the slot's start: [rank, inputs]
  int64_t b;  // [rank / 2, outputs, 2]
  int rank;   // 0 if the adapter leaves the part alone
  float scale;
};

struct AdapterTiles {
  int* slots;   // [count], -1 for no adapter
  int* tokens;  // [count, kLoraTile], -1 where a tile is not full
  int count;
};

struct GroupByAdapter {
  Batch batch;
  Step step;
  AdapterTiles tiles;
  int* entry_places;  // [entries], scratch: where its tokens start in the tiles
  int* entry_slots;   // [entries], scratch
  int entries, slots;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int) const {
    for (int e = threads.rank; e < entries; e += threads.size) {
      entry_slots[e] = size(e) ? batch.settings[step.entries[e].row].adapter_slot : -1;
    }
    for (int i = threads.rank; i < tiles.count * kLoraTile; i += threads.size) {
      tiles.tokens[i] = tiles.slots[i / kLoraTile] = -1;
    }
    threads.sync();
    int used = 0;
    for (int first = -1; first < slots; first += threads.size) {
      const int slot = first + threads.rank;
      const int own = slot < slots ? ceil_div(place_entries(slot, 0), kLoraTile) : 0;
      const int start = threads.exclusive_scan(own, used);
      if (own) place_entries(slot, start * kLoraTile);
    }
    threads.sync();
    for (int t = threads.rank; t < step.offsets[entries]; t += threads.size) {
      const int e = entry_of_token(step.offsets, entries, t);
      const int place = entry_places[e] + t - step.offsets[e];
      tiles.tokens[place] = t;
      if (place % kLoraTile == 0) tiles.slots[place / kLoraTile] = entry_slots[e];
    }
  }

  HOST_DEVICE int size(int e) const { return step.offsets[e + 1] - step.offsets[e]; }

  // Lays a slot's entries end to end, and returns where the last one ends.
  HOST_DEVICE int place_entries(int slot, int place) const {
    for (int e = 0; e < entries; ++e) {
      if (entry_slots[e] == slot) entry_places[e] = place, place += size(e);
    }
    return place;
  }
};

struct LoraParams {
  AdapterTiles tiles;
  const char* slots;
  int64_t slot_bytes;
  const LoraPart* parts;
  int num_parts, first_entry;
  int max_inputs, max_outputs, max_rank;  // of any part
  const Act* x;                           // [tokens, x_width]
  void* out;                              // [tokens, out_width], of Act or of float
  int x_width, out_width, tokens;
  bool out_is_float;
  bool has_whole_vecs;  // all parts' outputs start and end at multiples of 8
  float* partials;      // [tiles * kLoraTile, parts, spans, max_rank], scratch for a GPU
  // [tokens, out_width / 2] or null. The two parts are then a gate and its up projection, and this
  // gets the `swiglu` of their sums, for tokens without an adapter too. `out` may stay as it is.
  Act* gated;
  GatedActivation activation;
  TokenScales scales;  // which come before the activation

  HOST_DEVICE int spans() const { return ceil_div(max_inputs, kLoraSpan); }
  HOST_DEVICE const char* slot_at(int slot) const { return slots + slot * slot_bytes; }
  HOST_DEVICE const LoraEntry* entry(int slot, int part) const {
    return reinterpret_cast<const LoraEntry*>(slot_at(slot)) + first_entry + part;
  }
};

void group_by_adapter(const GroupByAdapter& op);
void add_lora(const LoraParams& p);

}  // namespace tandem
