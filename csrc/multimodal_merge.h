// Merges pictures' embeddings into a step's token embeddings, for both back ends. One thread group
// handles one packed token.
#pragma once

#include "batch_ops.h"
#include "kernels.h"

namespace tandem {

constexpr int kText = -1;  // mirrors TEXT in engine/scheduler/output.py

// What the host says of one token of a chunk that has pictures.
struct Mark {
  int source;  // a row of the encoder cache; if negative, the token keeps its embedding
  Coordinates coordinates;
};

struct MultimodalMerge {
  Step step;
  int entries;
  const int* firsts;  // [entries], where each one's marks start, or -1
  const Mark* marks;
  const Act* cache;  // [rows, cache_width], of which the first `width` are the embedding
  float* residual;   // [tokens, width]
  int width, cache_width;
  int *text_rows, *vision_rows;
  int* last_keys;  // may be null
  int pad_id;      // unless it is negative, it replaces the id of each token of a picture
  int feature;     // if not 0, the op only adds that part of a cache row to the residual

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    const int row = step.token_rows[t], e = entry_of_token(step.offsets, entries, t);
    const Mark* mark =
        row >= 0 && firsts[e] >= 0 ? marks + firsts[e] + t - step.offsets[e] : nullptr;
    const int64_t source = mark ? mark->source : kText;
    if (threads.rank == 0 && !feature) {
      text_rows[t] = source == kText ? row : -1;
      vision_rows[t] = source == kText ? -1 : row;
      if (source >= 0 && pad_id >= 0) step.token_ids[t] = pad_id;
      if (mark) step.coordinates[t] = mark->coordinates;
      if (last_keys) {
        const int left = source >= 0 ? step.offsets[e + 1] - t : 0;  // in the chunk
        int ahead = 0;
        while (ahead + 1 < left && mark[ahead + 1].source >= 0) ++ahead;
        last_keys[t] = step.positions[t] + ahead;
      }
    }
    for (int i = threads.rank; source >= 0 && i < width; i += threads.size) {
      const float value = to_float(cache[source * cache_width + feature * width + i]);
      residual[t * width + i] = feature ? residual[t * width + i] + value : value;
    }
  }
};

void multimodal_merge(const MultimodalMerge& op, int tokens);

}  // namespace tandem
