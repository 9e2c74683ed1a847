// What an MTP head needs besides the decoder's ops, for both back ends. One thread group handles
// one packed token. The including file has defined `to_act`.
//
// The head pairs each token with the target's hidden state of the token before. Between steps that
// state is kept in `states`, [blocks, width]: each block has that of its last computed token.
#pragma once

#include "kernels.h"
#include "norm.h"

namespace tandem {

HOST_DEVICE int64_t block_of(const Batch& batch, int row, int position) {
  return batch.blocks_of(row)[position / batch.block_size];
}

// out[t] = the state before token t: from `hidden` if this step ran that token too, else from its
// block. Zeros at position 0.
struct LoadHiddenStates {
  Batch batch;
  Step step;
  const Act *hidden, *states;
  Act* out;
  int width;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    const int row = step.token_rows[t], position = step.positions[t];
    const Act* from = nullptr;
    if (row >= 0 && position > 0) {
      const bool ran_too = t > 0 && step.token_rows[t - 1] == row;
      from =
          ran_too ? hidden + (t - 1) * width : states + block_of(batch, row, position - 1) * width;
    }
    for (int i = threads.rank; i < width; i += threads.size) {
      out[t * width + i] = from ? from[i] : Act{};
    }
  }
};

// Runs after `advance`, which has settled how many of the step's tokens are accepted.
struct SaveHiddenStates {
  Batch batch;
  Step step;
  const Act* hidden;
  Act* states;
  int width;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    const int row = step.token_rows[t], position = step.positions[t];
    if (row < 0 || position >= batch.computed[row]) return;
    if (position + 1 < batch.computed[row] && (position + 1) % batch.block_size) return;
    Act* to = states + block_of(batch, row, position) * width;
    for (int i = threads.rank; i < width; i += threads.size) to[i] = hidden[t * width + i];
  }
};

struct ConcatRmsNorm {
  ConcatRmsNormParams pair;

  template <class ThreadGroup>
  HOST_DEVICE void operator()(const ThreadGroup& threads, int64_t t) const {
    const int width = pair.width;
    Act* out = pair.out + 2 * t * width;
    if (!pair.left_weight) {
      for (int i = threads.rank; i < width; i += threads.size) {
        out[i] = to_act(pair.left[t * width + i]), out[width + i] = pair.right[t * width + i];
      }
      return;
    }
    normalize(threads, pair.left + t * width, pair.left_weight, pair.eps, out, width, pair.offset);
    normalize(threads, pair.right + t * width, pair.right_weight, pair.eps, out + width, width,
              pair.offset);
  }
};

}  // namespace tandem
