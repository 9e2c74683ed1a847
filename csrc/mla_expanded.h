// Multi-head latent attention (MLA) of prompts in the expanded form, which only Hopper has: each
// head's keys and values are computed from the cached latent vectors, and then attended to.
#pragma once

#include "attention.h"
#include "quant_gemm.h"

namespace tandem {

constexpr int kExpandedHeadSize = 128;  // of a value, and of a key without its rotated part

// Upper bounds on an entry's tokens, and on the positions up to its last.
struct PromptChunk {
  int tokens, context;
};

struct ExpandedAttentionParams {
  State state;
  RotateQueriesParams queries;
  KVCache cache;
  // A bfloat16 matrix for each head: [rank, head size] for keys, and [head size, rank] for values.
  QuantWeights key_weights, value_weights;
  Act* out;                   // [tokens, heads, head size]
  float scale;                // softmax scale
  const PromptChunk* chunks;  // on the host, for the entries from `first_entry` up to `entries`
  int first_entry, entries, tokens;
  int first_key;  // as in AttentionParams
  char* scratch;  // the more there is, the more keys are expanded at once
  int64_t scratch_bytes;
};

void expanded_latent_attention(const ExpandedAttentionParams& p, Workspace workspace);

}  // namespace tandem
