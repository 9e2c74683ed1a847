// Bindings for the ops of ranks.h. What one exchange cannot hold goes in several.
#pragma once

#include <algorithm>

#include "bind.h"
#include "collectives.h"

namespace tandem::binding {

Group group_of(const Bytes& packed) {
  Group group;
  REQUIRE(packed.size() == sizeof group) << "not a group";
  std::memcpy(&group, packed.data(), sizeof group);
  return group;
}

int rows_at_once(const Group& group, Workspace workspace, size_t row_bytes) {
  const size_t rows = exchange_bytes(group, workspace) / row_bytes;
  REQUIRE(rows > 0) << "ranks cannot exchange a row of " << row_bytes << " bytes";
  return static_cast<int>(rows);
}

void sum_ranks(Bytes packed, Tensor x, int tokens, Tensor workspace, bool deterministic) {
  const Group group = group_of(packed);
  const Workspace room = scratch(workspace, deterministic);
  const int64_t width = size(x, 1);
  Act* values = data<Act>("x", x, {tokens, width});
#ifdef TANDEM_CUDA
  if (!deterministic) return all_reduce(group, values, tokens * width);
#endif
  const int most = rows_at_once(group, room, width * sizeof(Act));
  for (int first = 0; first < tokens; first += most) {
    const int64_t count = std::min(most, tokens - first) * width;
    const void* parts = exchange(group, values + first * width, count * sizeof(Act), room);
    add_parts(static_cast<const Act*>(parts), group.size, count, values + first * width);
  }
}

void join_ranks(Bytes packed, Tensor part, Tensor out, int rows, Tensor workspace,
                bool deterministic) {
  const Group group = group_of(packed);
  const Workspace room = scratch(workspace, deterministic);
  const Columns columns{size(part, 1), size(out, 1)};
  REQUIRE(columns.part <= columns.width && columns.width <= group.size * columns.part)
      << group.size << " parts of " << columns.part << " columns do not make " << columns.width;
  const float* own = data<float>("part", part, {rows, columns.part});
  float* whole = data<float>("out", out, {rows, columns.width});
  const size_t row_bytes = columns.part * sizeof(float);
  const int most = rows_at_once(group, room, row_bytes);
  for (int64_t first = 0; first < rows; first += most) {
    const int count = std::min<int>(most, rows - first);
    const void* parts = exchange(group, own + first * columns.part, count * row_bytes, room);
    join_parts(static_cast<const float*>(parts), group.size, count, columns,
               whole + first * columns.width);
  }
}

void meet_ranks(Bytes packed, Tensor workspace, bool deterministic) {
  const Workspace room = scratch(workspace, deterministic);
  exchange(group_of(packed), room.counter, sizeof *room.counter, room);  // any bytes would do
}

#ifndef TANDEM_CUDA
void abandon_ranks(Bytes packed) { abandon(group_of(packed)); }
#endif

}  // namespace tandem::binding

EXPORT(sum_ranks, binding::sum_ranks)
EXPORT(join_ranks, binding::join_ranks)
EXPORT(meet_ranks, binding::meet_ranks)
#ifndef TANDEM_CUDA
EXPORT(abandon_ranks, binding::abandon_ranks)
EXPORT(shared_bytes, tandem::shared_bytes)
#endif
