// The basic types and the core ops that a back end implements, on raw pointers. The bindings have
// checked every shape. CUDA launchers queue their work on the calling thread's current stream and
// return at once.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstring>

#include "batch.h"

namespace tandem {

struct Bf16 {
  uint16_t bits;
};

// Weights are bfloat16 and the residual stream is float32. Act is the type of the other activations
// and of the KV cache.
#ifdef TANDEM_CUDA
using Act = Bf16;
#else
using Act = float;
#endif

HOST_DEVICE float to_float(Bf16 x) {
  const uint32_t bits = uint32_t{x.bits} << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

HOST_DEVICE float to_float(float x) { return x; }  // for code that is written for either Act

// A weight of `rows` outputs and `columns` inputs, in the layout that `repack` gives it.
struct Matrix {
  const Bf16* data;
  int rows, columns;
};

// Scratch memory and constraints, for the ops that choose among algorithms.
struct Workspace {
  void* data;  // scratch memory, whose content does not outlast an op
  size_t bytes;
  unsigned* counter;   // zero between ops
  bool deterministic;  // allows only algorithms whose result does not depend on the batch
};

// What a gated MLP makes of a gate g and its up projection u:
//
//   g * sigmoid(slope * g + cubic * g^3) * (u + shift), with g and |u| cut off at `limit`.
//
// The defaults give SwiGLU. GELU's tanh form has a cubic term, and gpt-oss a limit and a shift.
struct GatedActivation {
  float slope = 1, cubic = 0, limit = INFINITY, shift = 0;

  HOST_DEVICE bool is_swiglu() const {
    return slope == 1 && cubic == 0 && limit == INFINITY && shift == 0;
  }
};

// residual += delta, and then its RMSNorm. `offset` is added to each norm's weights, in float32.
struct ResidualNorm {
  float* residual;   // [tokens, width]
  const Act* delta;  // [tokens, width] or null
  const Bf16* weight;
  float eps, offset;
  const Bf16* delta_weight;  // of an RMSNorm that delta passes first, or null
  const Bf16* scalar;        // [1] or null: with a `delta_weight`, it multiplies the new residual
};

// An RMSNorm that is folded into the matmuls around it, on a GPU. Its scale is the same for all of
// a token's values, so it can wait until after the next matmul. The first half adds to the
// residual, multiplies by the norm's weights, and sums the squares in groups of columns. So it
// needs no whole row, and can end the matmul before. The op after the next matmul then applies the
// `TokenScales`.
//
// The CPU does the whole norm in the first half, and ignores the squares.
constexpr int kSquaresColumns = 64;
struct FoldedNorm {
  ResidualNorm norm;  // with no `delta_weight`
  Act* out;           // [tokens, width]
  float* squares;     // [tokens, groups]
};

struct TokenScales {
  const float* squares;  // null if every scale is 1
  int width;
  float inverse_width, eps;
};

// x * weight^T, for an op that takes the matmul over.
struct Product {
  const Act* x;
  Matrix weight;
  int tokens;
};

// x = the sum of the RMSNorms of x and y, which are [tokens, width].
struct SumRmsNormsParams {
  Act* x;
  const Act* y;
  const Bf16 *x_weight, *y_weight;
  float eps, offset;
  int width;
};

// Two RMSNorms side by side: [tokens, width] twice in, [tokens, 2 * width] out. Without weights,
// the halves are only copied.
struct ConcatRmsNormParams {
  const float* left;
  const Act* right;
  const Bf16 *left_weight, *right_weight;
  float eps, offset;
  Act* out;
  int width;
};

struct CaptureResidualParams {
  const float* residual;  // [tokens, width]
  const Bf16* weight;     // of an RMSNorm, or null for none
  float eps;
  Act* out;  // the first of `width` columns in [tokens, out_width]
  int width, out_width;
};

struct Eagle3InputsParams {
  float* residual;      // [tokens, width]
  const Act* previous;  // [tokens, width]
  const Bf16 *embedding_weight, *hidden_weight;
  float eps;
  bool norm_before_residual;
  Act* out;  // [tokens, 2 * width]
  int width;
};

struct AddNormedParams {
  float* residual;   // [tokens, width]
  const Act* delta;  // [tokens, width] or null
  const Bf16* weight;
  float eps;
  Act* out;
  int width;
};

struct GateLayerInputParams {
  Act* gates;                  // [tokens, width]
  GatedActivation activation;  // with no limit or shift
  int layer, layers, width;
  const int* ids;     // [tokens]
  const Bf16* table;  // [vocab, layers, width]
  float table_scale;
  const Act* projected;  // [tokens, layers, width]
  const Bf16* norm;      // [width]
  float eps;
};

struct ClampParams {
  const Act* x;        // [rows, width]
  const Bf16* bounds;  // the least and the most
  Act* out;            // the first `width` of every `out_width`
  int width, out_width;
};

// A draft's logits, of which only those in the best clusters of tokens are kept.
struct KeepClustersParams {
  const float* scores;    // [rows, clusters]
  const int* cluster_of;  // [vocab]
  float* logits;          // [rows, vocab]
  int clusters, vocab, kept;
};

// A pool seen as bytes, [layers, blocks, planes, plane_bytes], and the blocks to copy from or to.
struct BlockList {
  char* data;  // the first byte to copy in the first plane
  int64_t blocks, plane_bytes;
  const int* ids;  // on the host
};

// Blocks of a pool, and the host's slots for them. A slot has a block's layers end to end.
struct HostCopy {
  BlockList pool;  // all of a layer's planes count as one
  char* host;
  int64_t slot_bytes;
  const int* slots;
  int count, layers;
  bool to_host;

  char* in_pool(int i, int layer) const {
    return pool.data + (layer * pool.blocks + pool.ids[i]) * pool.plane_bytes;
  }
  char* on_host(int i, int layer) const {
    return host + slots[i] * slot_bytes + layer * pool.plane_bytes;
  }
  char* source(int i, int layer) const { return to_host ? in_pool(i, layer) : on_host(i, layer); }
  char* target(int i, int layer) const { return to_host ? on_host(i, layer) : in_pool(i, layer); }
};

void pack(const State& s, int entries, int tokens);
void sample(const State& s, const float* logits, float* scores, int vocab, const uint32_t* masks,
            int slots);
void advance(const State& s, int entries);
void gather_prompt_targets(const State& s, int entry, int first, int* packed, int* targets,
                           int count);
void top_logprobs(const TopLogprobsParams& params, int rows);

void draft_ngram(const State& s, int entries);
void begin_drafts(const State& target, const State& proposer, int entries, int lag);
void keep_clusters(const KeepClustersParams& params, int rows);
void draft(const State& target, const State& proposer, const float* logits, float* scores,
           Vocabulary v, int entries);
void load_hidden_states(const State& s, const Act* hidden, const Act* states, Act* out, int width,
                        int tokens);
void save_hidden_states(const State& s, const Act* hidden, Act* states, int width, int tokens);
void concat_rms_norm(const ConcatRmsNormParams& pair, int tokens);
void capture_residual(const CaptureResidualParams& params, int tokens);
void eagle3_inputs(const Eagle3InputsParams& params, int tokens);

void embed(const int* ids, Matrix table, float scale, float* out, int tokens);
void gather(const int* indices, const Act* x, Act* out, int width, int count);
void rms_norm(const ResidualNorm& norm, Act* out, int width, int tokens);
void fold_norm(const FoldedNorm& fold, int width, int tokens);
void norm_in_place(Act* x, const Bf16* weight, float eps, float offset, int width, int tokens);
void sum_rms_norms(const SumRmsNormsParams& pair, int tokens);
void add_normed(const AddNormedParams& params, int tokens);
void gate_layer_input(const GateLayerInputParams& params, int tokens);
void clamp(const ClampParams& params, int rows);
void swiglu(const Act* gate_up, TokenScales scales, GatedActivation activation, Act* out, int width,
            int tokens);
void soft_cap(float* logits, float cap, int vocab, int rows);
void matmul(const Act* x, Matrix weight, const Bf16* bias, void* out, bool out_is_float, int tokens,
            Workspace workspace);
// These do a matmul and the `swiglu` or `fold_norm` of its result in one kernel, with the same bits
// if `deterministic`. Where that would be slower than the two, they do nothing and return false.
bool try_gated_gemm(Product product, TokenScales scales, GatedActivation activation, Act* out,
                    bool deterministic);
bool try_residual_gemm(Product product, const FoldedNorm& fold, bool deterministic);
void copy_blocks(BlockList from, BlockList to, int count, int layers, int planes, int64_t bytes);
void copy_host_blocks(const HostCopy& copy);  // returns when they have arrived

// Ops between the first two start after all earlier ones, but a GPU may run them beside later ones,
// up to the join. The CPU runs everything in order.
void enter_side_stream(int tokens);
void leave_side_stream();
void join_side_stream();

// A repacked matrix has its rows padded to a multiple of this.
int row_multiple();

// Which variant of the kernels this is. Two builds of the same variant give the same bits.
const char* instruction_set();

#ifndef TANDEM_CUDA
void repack(const Bf16* plain, int rows, int columns, Bf16* repacked);
void set_threads(int count);
#endif

}  // namespace tandem
