// The kernels' view of the batch and of one step. ops/batch.py owns the buffers and documents their
// shapes.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ inline
// For a short loop of a kernel that runs once a layer. A layer's weights push all code out of the
// L2 cache, so such a kernel takes longer to fetch than to run.
#define NO_UNROLL _Pragma("unroll 1")
#else
#define HOST_DEVICE inline
#define NO_UNROLL
#endif

namespace tandem {

// Mirrors RowStatus in engine/scheduler/output.py.
enum Status : int { kEmpty, kRunning, kPaused, kStopped, kAtLength, kNonFinite };

// Mirror the limits in core/sampling_params.py.
constexpr int kMaxEndTokens = 128;
constexpr int kMaxBiases = 512;
constexpr int kMaxPhraseTokens = 2048;
constexpr int kLogprobsPerToken = 1 + 20;  // a target token and the top logprobs

// Mirror the same in ops/batch.py.
constexpr int kSnapshots = 2;
constexpr int kSnapshotInterval = 64;

// Token sequences laid end to end, each as its length and then its tokens.
struct TokenSequences {
  int size;
  int data[kMaxPhraseTokens];
};

// Mirrors core.reasoning.Reasoning.
struct Reasoning {
  int opening, closing;  // -1 for a request that has none
  int has_begun, max_tokens;
};

// A request's sampling and stopping parameters, fixed while it runs. Mirrors ops.batch.SETTINGS.
struct Settings {
  uint64_t seed;
  int prompt_length;
  int max_length;  // prompt and output together
  int min_tokens;
  int position_offset;  // under 3D RoPE, of the text after the last picture
  int top_k;            // 0 for no limit
  float temperature, top_p, min_p, top_n_sigma;
  float repetition_penalty, frequency_penalty, presence_penalty;
  int penalized;     // whether `Penalize` has anything to do
  int guided;        // whether a grammar masks its logits
  int adapter_slot;  // -1 for none
  Reasoning reasoning;
  int num_end_tokens, num_biases;
  int end_tokens[kMaxEndTokens];
  int bias_tokens[kMaxBiases];
  float bias_values[kMaxBiases];
  TokenSequences stop_sequences, bad_words;

  HOST_DEVICE bool ends_at(int token) const {
    for (int i = 0; i < num_end_tokens; ++i) {
      if (end_tokens[i] == token) return true;
    }
    return false;
  }
};

// One row per request; lives from step to step.
struct Batch {
  int max_rows, max_length, max_blocks, block_size, free_capacity;
  int max_width;  // the most tokens that a decoding row handles in any step
  const Settings* settings;
  int *tokens, *length, *computed, *num_drafts, *status;
  int *block_table, *num_blocks;
  int tables, state_width;
  const int *table_parts, *state_blocks, *snapshot_positions;
  int *free_blocks, *free_head, *free_tail;

  HOST_DEVICE int* tokens_of(int row) const { return tokens + int64_t{row} * max_length; }
  HOST_DEVICE int* blocks_of(int row) const { return block_table + int64_t{row} * max_blocks; }
  // Of the row's recurrent state. Copy 0 is the running one, and copy 1 + i is snapshot i.
  HOST_DEVICE const int* state_of(int row, int copy) const {
    return state_blocks + (int64_t{row} * (1 + kSnapshots) + copy) * state_width;
  }
  // How many more drafts fit. A step ends on a token from the target model, which must fit too.
  HOST_DEVICE int max_drafts(int row) const { return settings[row].max_length - length[row] - 1; }
};

struct Entry {
  int row;    // -1 pads a graph's batch
  int count;  // the most tokens that the row may run
};

struct Report {
  int accepted, status, blocks_taken, drafts;
};

struct Coordinates {
  int time, height, width;
};

// One step's inputs and outputs. Entry e samples into slots e * width to (e + 1) * width.
struct Step {
  int max_tokens;
  int width;  // k + 1, for this step's k drafts a row
  const Entry* entries;
  int *offsets, *token_ids, *token_rows, *positions, *slot_tokens, *sampled;
  Coordinates* coordinates;
  float* logprobs;
  Report* reports;
};

struct State {
  Batch batch;
  Step step;
};

// The tokens that a row of logits covers. Without `ids` and `indices`, the whole vocabulary.
struct Vocabulary {
  int size;
  const int* ids;      // [size], ascending
  const int* indices;  // [the model's vocabulary], the inverse of ids, or -1

  HOST_DEVICE int token(int index) const { return ids ? ids[index] : index; }
  HOST_DEVICE int index_of(int token) const { return indices ? indices[token] : token; }
};

// Row r of the results gets its target token, then its counts[r] likeliest tokens.
struct TopLogprobsParams {
  const float* logits;  // [rows, vocab]
  int vocab;
  const int *targets, *counts;  // [rows]; a negative count skips the row
  int* tokens;                  // [rows, kLogprobsPerToken], -1 where the vocabulary has run out
  float* logprobs;
};

HOST_DEVICE int min_int(int a, int b) { return a < b ? a : b; }
HOST_DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

// True for a NaN, an infinity, and a number so large that scaling or subtracting may give one.
HOST_DEVICE bool has_overflowed(float x) { return !(fabsf(x) < 1e35f); }

// Whether `phrase` ends right before `end` without reaching back past `begin`.
HOST_DEVICE bool ends_with(const int* tokens, int begin, int end, const int* phrase, int size) {
  if (end - size < begin) return false;
  for (int i = 0; i < size; ++i) {
    if (tokens[end - size + i] != phrase[i]) return false;
  }
  return true;
}

}  // namespace tandem
