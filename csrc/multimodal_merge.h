// Puts pictures among a step's embedded tokens, written once for both back ends. One team handles
// one packed token.
#pragma once

#include "batch_ops.h"
#include "kernels.h"

namespace tandem {

constexpr int kText = -1;  // mirrors core.plan.TEXT

struct Mark {
  int source;  // a row of the cache; if negative, the token keeps its embedding
  Coordinates coordinates;
};

struct Splice {
  Step step;
  int entries;
  const int* firsts;  // [entries], where each one's marks start, or -1
  const Mark* marks;
  const Act* cache;  // [rows, width]
  float* residual;   // [tokens, width]
  int width;
  int *text_rows, *vision_rows;

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int64_t t) const {
    const int row = step.token_rows[t], e = entry_of_token(step.offsets, entries, t);
    const Mark* mark =
        row >= 0 && firsts[e] >= 0 ? marks + firsts[e] + t - step.offsets[e] : nullptr;
    const int64_t source = mark ? mark->source : kText;
    if (team.rank == 0) {
      text_rows[t] = source == kText ? row : -1;
      vision_rows[t] = source == kText ? -1 : row;
      if (mark) step.coordinates[t] = mark->coordinates;
    }
    for (int i = team.rank; source >= 0 && i < width; i += team.size) {
      residual[t * width + i] = widen(cache[source * width + i]);
    }
  }
};

void splice(const Splice& op, int tokens);

}  // namespace tandem
