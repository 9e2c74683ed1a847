// What an MTP head needs besides the decoder's ops, written once for both back ends. One team
// handles one packed token. The including file has defined narrow for Act.
//
// The head pairs each token with the target's hidden state of the token before. Between steps that
// state waits in `states`, [blocks, width]: each block keeps that of its last computed token.
#pragma once

#include "kernels.h"
#include "norm.h"

namespace tandem {

HOST_DEVICE int64_t block_of(const Batch& batch, int row, int position) {
  return batch.blocks_of(row)[position / batch.block_size];
}

// out[t] = the state before token t: from `hidden` if this step ran that token too, else from its
// block. Zeros at position 0.
struct RecallStates {
  Batch batch;
  Step step;
  const Act *hidden, *states;
  Act* out;
  int width;

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int64_t t) const {
    const int row = step.token_rows[t], position = step.positions[t];
    const Act* from = nullptr;
    if (row >= 0 && position > 0) {
      const bool ran_too = t > 0 && step.token_rows[t - 1] == row;
      from =
          ran_too ? hidden + (t - 1) * width : states + block_of(batch, row, position - 1) * width;
    }
    for (int i = team.rank; i < width; i += team.size) out[t * width + i] = from ? from[i] : Act{};
  }
};

// Runs after `update`, which has settled how many of the step's tokens stand.
struct KeepStates {
  Batch batch;
  Step step;
  const Act* hidden;
  Act* states;
  int width;

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int64_t t) const {
    const int row = step.token_rows[t], position = step.positions[t];
    if (row < 0 || position >= batch.computed[row]) return;
    if (position + 1 < batch.computed[row] && (position + 1) % batch.block_size) return;
    Act* to = states + block_of(batch, row, position) * width;
    for (int i = team.rank; i < width; i += team.size) to[i] = hidden[t * width + i];
  }
};

struct JoinNormed {
  NormedPair pair;

  template <class Team>
  HOST_DEVICE void operator()(const Team& team, int64_t t) const {
    const int width = pair.width;
    Act* out = pair.out + 2 * t * width;
    normalize(team, pair.left + t * width, pair.left_weight, pair.eps, out, width);
    normalize(team, pair.right + t * width, pair.right_weight, pair.eps, out + width, width);
  }
};

}  // namespace tandem
