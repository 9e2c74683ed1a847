// The ops that treat each token by itself. blockIdx.x is the token.
#include <cub/block/block_reduce.cuh>

#include "launch.cuh"

namespace tandem {
namespace {

constexpr int kThreads = 256;

__global__ void gather_kernel(const int* indices, const Octet* x, Octet* out, int octets) {
  const int64_t from = indices[blockIdx.x], to = blockIdx.x;
  if (from < 0) return;
  for (int i = threadIdx.x; i < octets; i += kThreads) out[to * octets + i] = x[from * octets + i];
}

// Eight values of the residual stream.
struct alignas(16) WideOctet {
  float at[8];
};

__global__ void embed_kernel(const int* ids, const Octet* table, WideOctet* out, int octets) {
  const int64_t from = ids[blockIdx.x], to = blockIdx.x;
  for (int i = threadIdx.x; i < octets; i += kThreads) {
    const Octet stored = table[from * octets + i];
    WideOctet x;
    for (int j = 0; j < 8; ++j) x.at[j] = widen(stored.at[j]);
    out[to * octets + i] = x;
  }
}

// Each thread reads back, in the second pass, only what it wrote in the first.
constexpr int kNormThreads = 512;
__global__ void rms_norm_kernel(WideOctet* residual, const Octet* delta, const Octet* weight,
                                float eps, Octet* out, int octets) {
  const int64_t start = int64_t{blockIdx.x} * octets;
  float squares = 0;
  for (int i = threadIdx.x; i < octets; i += kNormThreads) {
    WideOctet x = residual[start + i];
    if (delta) {
      const Octet d = delta[start + i];
      for (int j = 0; j < 8; ++j) x.at[j] += widen(d.at[j]);
      residual[start + i] = x;
    }
    for (int j = 0; j < 8; ++j) squares += x.at[j] * x.at[j];
  }
  using Reduce = cub::BlockReduce<float, kNormThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ float scale;
  squares = Reduce(storage).Sum(squares);
  if (threadIdx.x == 0) scale = rsqrtf(squares / (8 * octets) + eps);
  __syncthreads();
  for (int i = threadIdx.x; i < octets; i += kNormThreads) {
    const WideOctet x = residual[start + i];
    Octet y = weight[i];
    for (int j = 0; j < 8; ++j) y.at[j] = narrow(x.at[j] * scale * widen(y.at[j]));
    out[start + i] = y;
  }
}

__global__ void swiglu_kernel(const Octet* gate_up, Octet* out, int octets) {
  const int64_t token = blockIdx.x;
  const int i = blockIdx.y * kThreads + threadIdx.x;
  if (i >= octets) return;
  Octet gate = gate_up[2 * token * octets + i];
  const Octet up = gate_up[(2 * token + 1) * octets + i];
  for (int j = 0; j < 8; ++j) {
    const float g = widen(gate.at[j]);
    gate.at[j] = narrow(__fdividef(g, 1 + __expf(-g)) * widen(up.at[j]));
  }
  out[token * octets + i] = gate;
}

// Dim / 8 neighbouring lanes hold one head, an octet each. Queries are rotated in place; keys and
// values go to the cache.
template <int Dim>
__global__ void rope_cache_kernel(State s, Octet* qkv, int heads, Rope rope, Cache cache) {
  constexpr int kParts = Dim / 8, kPairs = Dim / 2;
  const int64_t token = blockIdx.x;
  const int row = s.step.token_rows[token], position = s.step.positions[token];
  if (row < 0) return;
  const int all_heads = heads + 2 * cache.heads, part = threadIdx.x % kParts;
  const int head = (blockIdx.y * kThreads + threadIdx.x) / kParts;
  Octet* own = qkv + (token * all_heads + head) * kParts + part;
  Octet octet = head < all_heads ? *own : Octet{};
  const int block = s.batch.blocks_of(row)[position / cache.block_size];

  __shared__ float cos[kPairs], sin[kPairs];
  if (threadIdx.x < kPairs) {
    sincosf(position * rope.frequencies[threadIdx.x], sin + threadIdx.x, cos + threadIdx.x);
  }
  __syncthreads();

  float x[8], squares = 0;
  for (int j = 0; j < 8; ++j) x[j] = widen(octet.at[j]), squares += x[j] * x[j];
  const float norm_scale = rsqrtf(lane_sum<kParts>(squares) / Dim + rope.eps);
  if (const Bf16* norm = head < heads ? rope.q_norm : rope.k_norm) {
    const Octet weight = reinterpret_cast<const Octet*>(norm)[part];
    for (int j = 0; j < 8; ++j) x[j] *= norm_scale * widen(weight.at[j]);
  }
  const bool is_value = head >= heads + cache.heads;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const int d = part * 8 + j, pair = rope.interleaved ? d / 2 : d % kPairs;
    const bool is_first = rope.interleaved ? j % 2 == 0 : d < kPairs;
    const float across = __shfl_xor_sync(kFullWarp, x[j], kParts / 2);
    const float partner = rope.interleaved ? x[j ^ 1] : across;
    const float rotated = x[j] * cos[pair] + (is_first ? -partner : partner) * sin[pair];
    if (!is_value) octet.at[j] = narrow(rotated * rope.scale);
  }
  if (head < heads) {
    *own = octet;
  } else if (head < all_heads) {
    // A block's value heads follow its key heads, as they do in qkv.
    Bf16* target = cache.key(block, head - heads, position % cache.block_size);
    reinterpret_cast<Octet*>(target)[part] = octet;
  }
}

Octet* octets(Bf16* x) { return reinterpret_cast<Octet*>(x); }
const Octet* octets(const Bf16* x) { return reinterpret_cast<const Octet*>(x); }
WideOctet* octets(float* x) { return reinterpret_cast<WideOctet*>(x); }

}  // namespace

void gather(const int* indices, const Bf16* x, Bf16* out, int width, int count) {
  require_octets(width);
  launch(gather_kernel, count, kThreads, 0, indices, octets(x), octets(out), width / 8);
}

void embed(const int* ids, Matrix table, float* out, int tokens) {
  require_octets(table.columns);
  launch(embed_kernel, tokens, kThreads, 0, ids, octets(table.data), octets(out),
         table.columns / 8);
}

void rms_norm(float* residual, const Bf16* delta, const Bf16* weight, float eps, Bf16* out,
              int width, int tokens) {
  require_octets(width);
  launch(rms_norm_kernel, tokens, kNormThreads, 0, octets(residual), octets(delta), octets(weight),
         eps, octets(out), width / 8);
}

void swiglu(const Bf16* gate_up, Bf16* out, int width, int tokens) {
  require_octets(width);
  launch(swiglu_kernel, dim3(tokens, ceil_div(width / 8, kThreads)), kThreads, 0, octets(gate_up),
         octets(out), width / 8);
}

void rope_cache(const State& s, Bf16* qkv, int heads, Rope rope, Cache cache, int tokens) {
  const int dim = cache.head_dim;
  if (dim != 64 && dim != 128) throw std::invalid_argument("the head size must be 64 or 128");
  const dim3 grid(tokens, ceil_div((heads + 2 * cache.heads) * dim / 8, kThreads));
  launch(dim == 64 ? rope_cache_kernel<64> : rope_cache_kernel<128>, grid, kThreads, 0, s,
         octets(qkv), heads, rope, cache);
}

}  // namespace tandem
