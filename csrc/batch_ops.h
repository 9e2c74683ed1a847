// The ops that begin and end each step: pack and advance.
//
// Each is a functor for a thread group (see common_ops.h), whose threads divide the entries by
// rank.
#pragma once

#include "batch.h"

namespace tandem {

// The host schedules a step before it knows how the last one ended, so a row may run fewer tokens
// than scheduled, or none.
HOST_DEVICE int tokens_to_run(const Batch& batch, Entry entry) {
  const int row = entry.row;
  if (row < 0 || batch.status[row] != kRunning) return 0;
  const int drafts = min_int(batch.num_drafts[row], batch.max_drafts(row));
  return min_int(entry.count, batch.length[row] + drafts - batch.computed[row]);
}

// The entry that owns a packed token: the last one whose offset is not past it.
HOST_DEVICE int entry_of_token(const int* offsets, int entries, int token) {
  int low = 0, high = entries;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (offsets[middle] <= token ? low : high) = middle;
  }
  return low;
}

struct Pack {
  Batch batch;
  Step step;
  int entries, tokens;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int) const {
    int total = 0;
    for (int first = 0; first < entries; first += threads.size) {
      const int e = first + threads.rank;
      const int count = e < entries ? tokens_to_run(batch, step.entries[e]) : 0;
      const int offset = threads.exclusive_scan(count, total);
      if (e < entries) place_entry(e, offset, count);
    }
    if (threads.rank == 0) step.offsets[entries] = total;
    threads.sync();
    for (int t = threads.rank; t < tokens; t += threads.size) place_token(t, t < total);
  }

  HOST_DEVICE void place_entry(int e, int offset, int count) const {
    step.offsets[e] = offset;
    const int row = step.entries[e].row;
    // Only the last known token and the drafts after it have logits worth sampling.
    const int last_known = count ? batch.length[row] - 1 - batch.computed[row] : 0;
    for (int j = 0; j < step.width; ++j) {
      step.slot_tokens[e * step.width + j] = last_known + j < count ? offset + last_known + j : -1;
    }
  }

  HOST_DEVICE void place_token(int t, bool real) const {
    int row = -1, position = 0, shifted = 0, id = 0;
    if (real) {
      const int e = entry_of_token(step.offsets, entries, t);
      row = step.entries[e].row;
      position = batch.computed[row] + t - step.offsets[e];
      shifted = position + batch.settings[row].position_offset;
      id = batch.tokens_of(row)[position];
    }
    step.token_rows[t] = row;
    step.positions[t] = position;
    step.coordinates[t] = {shifted, shifted, shifted};
    step.token_ids[t] = id;
  }
};

// Accepts the target's samples up to and including the first that differs from its draft.
HOST_DEVICE void verify_entry(const Batch& batch, const Step& step, int e) {
  const int row = step.entries[e].row, slot = e * step.width;
  int drafts = 0, matches = 0;
  while (drafts + 1 < step.width && step.slot_tokens[slot + drafts + 1] >= 0) ++drafts;
  while (matches < drafts &&
         step.sampled[slot + matches] == batch.tokens_of(row)[batch.length[row] + matches]) {
    ++matches;
  }
  step.reports[e].accepted = step.slot_tokens[slot] < 0 ? 0 : matches + 1;
  step.reports[e].drafts = drafts;
}

// The row's status if `token` follows tokens[0:position].
HOST_DEVICE int status_after(const Settings& settings, const int* tokens, int position, int token) {
  if (settings.ends_at(token)) return kStopped;
  if (position + 1 - settings.prompt_length > settings.min_tokens) {
    const TokenSequences& stops = settings.stop_sequences;
    for (const int* p = stops.data; p < stops.data + stops.size; p += *p + 1) {
      if (p[*p] == token && ends_with(tokens, settings.prompt_length, position, p + 1, *p - 1)) {
        return kStopped;
      }
    }
  }
  return position + 1 >= settings.max_length ? kAtLength : kRunning;
}

// Cuts the accepted tokens after the one that ends the request. Accepted drafts already lie in the
// history, so each token sees the ones before it.
HOST_DEVICE void stop_entry(const Batch& batch, const Step& step, int e) {
  const int row = step.entries[e].row;
  for (int j = 0; j < step.reports[e].accepted; ++j) {
    const int slot = e * step.width + j;
    const int status = std::isnan(step.logprobs[slot])  // as `sample` leaves it
                           ? kNonFinite
                           : status_after(batch.settings[row], batch.tokens_of(row),
                                          batch.length[row] + j, step.sampled[slot]);
    if (status != kRunning) {
      batch.status[row] = status;
      step.reports[e].accepted = j + 1;
    }
  }
}

HOST_DEVICE void update_entry(const Batch& batch, const Step& step, int e) {
  const int row = step.entries[e].row, accepted = step.reports[e].accepted;
  if (row < 0) return;
  if (accepted == 0) {
    // If the host has cancelled the row's sampling slots, its last token must run again.
    const int ran = step.offsets[e + 1] - step.offsets[e];
    batch.computed[row] = min_int(batch.computed[row] + ran, batch.length[row] - 1);
    return;
  }
  for (int j = 0; j < accepted; ++j) {
    batch.tokens_of(row)[batch.length[row] + j] = step.sampled[e * step.width + j];
  }
  batch.length[row] += accepted;
  batch.computed[row] = batch.length[row] - 1;
  batch.num_drafts[row] = 0;
}

// Rows take blocks in entry order, so the host can tell from the counts alone which ones went
// where. Finished rows take none and run no more tokens; the host frees what they hold.
struct TakeBlocks {
  Batch batch;
  Step step;
  int entries;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads) const {
    const int head = *batch.free_head, capacity = batch.free_capacity;
    const int available = (*batch.free_tail - head + capacity) % capacity;
    int wanted = 0, taken = 0, parts = 0;
    for (int table = 0; table < batch.tables; ++table) parts += batch.table_parts[table];
    for (int first = 0; first < entries; first += threads.size) {
      const int e = first + threads.rank;
      const int row = e < entries ? step.entries[e].row : -1;
      const int need = is_live(row) ? positions_needed(row) * parts : 0;
      const int before = threads.exclusive_scan(need, wanted);
      const int granted = before + need <= available ? need : 0;
      for (int i = 0; i < granted; i += parts) extend_tables(row, head + before + i, parts);
      if (is_live(row)) batch.status[row] = granted == need ? kRunning : kPaused;
      if (e < entries) {
        step.reports[e].status = row < 0 ? kEmpty : batch.status[row];
        step.reports[e].blocks_taken = granted;
      }
      taken += granted;
    }
    taken = threads.sum(taken);
    if (threads.rank == 0) *batch.free_head = (head + taken) % capacity;
  }

  // Gives each table its blocks for one more position, from the free list's place `next` on.
  HOST_DEVICE void extend_tables(int row, int next, int all_parts) const {
    const int position = batch.num_blocks[row]++;
    int* table = batch.blocks_of(row);
    for (int t = 0; t < batch.tables; ++t) {
      const int parts = batch.table_parts[t];
      for (int part = 0; part < parts; ++part) {
        table[position * parts + part] = batch.free_blocks[next++ % batch.free_capacity];
      }
      table += batch.max_blocks / all_parts * parts;
    }
  }

  HOST_DEVICE bool is_live(int row) const {
    return row >= 0 && (batch.status[row] == kRunning || batch.status[row] == kPaused);
  }

  HOST_DEVICE int positions_needed(int row) const {
    // A request's very last token is never run, so it needs no place in the cache.
    const int positions =
        min_int(batch.length[row] + batch.max_width - 1, batch.settings[row].max_length - 1);
    const int need = ceil_div(positions, batch.block_size) - batch.num_blocks[row];
    return need > 0 ? need : 0;
  }
};

// An entry has the same thread in every stage, so the stages need no barrier between them.
struct Advance {
  Batch batch;
  Step step;
  int entries;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int) const {
    for (int e = threads.rank; e < entries; e += threads.size) {
      verify_entry(batch, step, e);
      stop_entry(batch, step, e);
      update_entry(batch, step, e);
    }
    TakeBlocks{batch, step, entries}(threads);
  }
};

}  // namespace tandem
