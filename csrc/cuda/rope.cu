// RoPE and the cache write. Queries are rotated in place; keys and values go to the cache.
//
// blockIdx.x is the token. Some neighbouring lanes hold a head, and take a few queries, a key and
// its value in turn with the same angles.
#include <algorithm>

#include "attention_tiles.cuh"
#include "head_sizes.cuh"

namespace tandem {
namespace {

constexpr int kThreads = 128;

// One lane's share of a head: a vec, or two of the widest heads. Lanes past the end hold zeros.
template <int Dim>
struct Head {
  static constexpr int kParts = Dim / 8, kLanes = Dim <= 64 ? 8 : Dim <= 128 ? 16 : 32;
  static constexpr int kVecs = (kParts + kLanes - 1) / kLanes;
  static constexpr int kPerBlock = kThreads / kLanes;
  Bf16x8 vecs[kVecs];

  __device__ static int part(int v) { return threadIdx.x % kLanes + v * kLanes; }
  __device__ static bool has(int v) { return kParts % kLanes == 0 || part(v) < kParts; }

  __device__ static Head load(const Bf16* from) {
    Head head{};
#pragma unroll
    for (int v = 0; v < kVecs; ++v) {
      if (has(v)) head.vecs[v] = as_vecs(from)[part(v)];
    }
    return head;
  }

  __device__ void store(Bf16* to) const {
#pragma unroll
    for (int v = 0; v < kVecs; ++v) {
      if (has(v)) as_vecs(to)[part(v)] = vecs[v];
    }
  }

  __device__ float operator[](int i) const { return to_float(vecs[i / 8].at[i % 8]); }

  // All lanes of a warp must call it.
  __device__ float mean_square() const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8 * kVecs; ++i) squares = fmaf((*this)[i], (*this)[i], squares);
    return warp_sum<kLanes>(squares) / Dim;
  }
};

// What all heads of a token share. It lies in shared memory.
template <int Dim>
struct TokenAngles {
  // For each of a head's values. The sine is negated for the first of a pair.
  F32x8 cos[Dim / 8], sin[Dim / 8];
  float mean_squares[2];  // of all queries and of all keys, if the norms span them

  __device__ void fill(const RopeParams& rope, const Step& step) {
#pragma unroll
    for (int start = 0; start < Dim / 2; start += kThreads) {
      const int pair = start + threadIdx.x;
      if (pair >= Dim / 2) break;
      float c = 1, s = 0;
      if (pair < rope.pairs) {
        sincosf(rope.angle(step, blockIdx.x, pair), &s, &c);
        c *= rope.scale, s *= rope.scale;
      }
      const bool is_adjacent = rope.interleaved || pair >= rope.pairs;
      const int first = is_adjacent ? 2 * pair : pair;
      set(first, c, -s), set(first + (is_adjacent ? 1 : rope.pairs), c, s);
    }
    if (rope.mean_squares && threadIdx.x < 2) {
      mean_squares[threadIdx.x] = rope.mean_square(blockIdx.x, threadIdx.x);
    }
    __syncthreads();
  }

  __device__ void set(int d, float c, float s) {
    cos[d / 8].at[d % 8] = c, sin[d / 8].at[d % 8] = s;
  }
};

template <int Dim>
struct Rotator {
  using H = Head<Dim>;
  const RopeParams& rope;
  const float* mean_squares;
  F32x8 cos[H::kVecs], sin[H::kVecs];  // of this lane's values
  int partners[H::kVecs];              // the vec that holds the other halves of the pairs

  __device__ Rotator(const RopeParams& rope, const TokenAngles<Dim>& angles)
      : rope(rope), mean_squares(angles.mean_squares) {
#pragma unroll
    for (int v = 0; v < H::kVecs; ++v) {
      const int part = H::part(v), half = rope.pairs / 8;
      cos[v] = angles.cos[H::has(v) ? part : 0], sin[v] = angles.sin[H::has(v) ? part : 0];
      partners[v] = part + (part < half ? half : part < 2 * half ? -half : 0);
    }
  }

  // Norms and rotates the query or key of head `number`. All lanes of a warp must call it.
  __device__ H operator()(H head, int number, bool is_key) const {
    float x[8 * H::kVecs];
#pragma unroll
    for (int i = 0; i < 8 * H::kVecs; ++i) x[i] = head[i];
    if (const Bf16* norm = is_key ? rope.k_norm : rope.q_norm) {
      const bool spans_heads = rope.mean_squares;
      const H weight = H::load(norm + (spans_heads ? number * Dim : 0));
      const float square = spans_heads ? mean_squares[is_key] : head.mean_square();
      const float scale = rsqrtf(square + rope.eps);
#pragma unroll
      for (int i = 0; i < 8 * H::kVecs; ++i) x[i] *= scale * (rope.norm_offset + weight[i]);
    }
#pragma unroll
    for (int i = 0; i < 8 * H::kVecs; ++i) {
      const int v = i / 8, j = i % 8;
      const float other = fetch(x, partners[v], j), partner = rope.interleaved ? x[i ^ 1] : other;
      head.vecs[v].at[j] = to_act(fmaf(x[i], cos[v].at[j], partner * sin[v].at[j]));
    }
    return head;
  }

  // Value j of the head's vec `part`.
  __device__ static float fetch(const float (&x)[8 * H::kVecs], int part, int j) {
    const float low = __shfl_sync(kFullWarp, x[j], part, H::kLanes);
    if constexpr (H::kVecs == 1) {
      return low;
    } else {
      const float high = __shfl_sync(kFullWarp, x[8 + j], part, H::kLanes);
      return part < H::kLanes ? low : high;
    }
  }
};

__device__ bool any_has_overflowed(Bf16x8 vec) {
  const auto* pairs = reinterpret_cast<const __nv_bfloat162*>(vec.at);
  __nv_bfloat162 largest = __habs2(pairs[0]);
  for (int j = 1; j < 4; ++j) largest = __hmax2_nan(largest, __habs2(pairs[j]));
  return has_overflowed(__bfloat162float(__hmax_nan(largest.x, largest.y)));
}

// All lanes of a warp must call it. Those with no slab of their own pass a negative one.
template <int Dim>
__device__ void write_codes(const KVCache& cache, int block, int slab, int slot, Head<Dim> head) {
  using H = Head<Dim>;
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8 * H::kVecs; ++i) largest = fmaxf(largest, magnitude(head[i]));
  const KVRounding round(cache.element, warp_max<H::kLanes>(largest));
  if (slab < 0) return;
  struct alignas(8) Codes {
    uint8_t at[8];
  };
  auto* target = reinterpret_cast<Codes*>(cache.vector<uint8_t>(block, slab, slot));
#pragma unroll
  for (int v = 0; v < H::kVecs; ++v) {
    Codes codes;
    for (int j = 0; j < 8; ++j) codes.at[j] = round(head[8 * v + j]);
    if (H::has(v)) target[H::part(v)] = codes;
  }
  if (H::part(0) == 0) *cache.scale(block, slab, slot) = round.scale;
}

// Norms a value if it has a norm, and moves any overflow to its key (see KVCache).
template <int Dim>
__device__ void finish_value(const RopeParams& rope, Head<Dim>& key, Head<Dim>& value) {
  const float scale = rope.value_norm ? rsqrtf(value.mean_square() + rope.eps) : 1;
#pragma unroll
  for (int v = 0; v < Head<Dim>::kVecs; ++v) {
    Bf16x8& vec = value.vecs[v];
    if (rope.value_norm) {
      for (int j = 0; j < 8; ++j) vec.at[j] = to_act(to_float(vec.at[j]) * scale);
    }
    if (any_has_overflowed(vec)) key.vecs[v].at[0] = to_act(NAN), vec = {};
  }
}

// Keys and values go to the first thread blocks along y, and queries to those from `query_block`
// on. A few tokens find their blocks and angles while prior kernels still run, from the packed
// step. Many tokens do so while their heads are on the way.
template <int Dim, int Queries, bool Quantized>
__global__ void __launch_bounds__(kThreads, Dim == 96 || Dim == 512 ? 3
                                            : Queries == 1          ? 9
                                                                    : 6)
    rope_cache_kernel(State s, Bf16* qkv, QKVLayout layout, const __grid_constant__ RopeParams rope,
                      KVCache cache, int query_block) {
  using H = Head<Dim>;
  constexpr int kStride = H::kPerBlock;
  __shared__ TokenAngles<Dim> angles;
  int block, slot;
  const auto find_token = [&] {
    const int row = s.step.token_rows[blockIdx.x], position = s.step.positions[blockIdx.x];
    if (row < 0) return false;
    block = s.batch.blocks_of(row)[position / cache.block_size];
    slot = position % cache.block_size;
    angles.fill(rope, s.step);
    return true;
  };
  start_next_kernel();
  if constexpr (Queries == 1) {
    invalidate_l1();
    for (const Bf16* norm : {rope.q_norm, rope.k_norm}) {
      if (norm && threadIdx.x < H::kParts) prefetch_to_l2(norm + 8 * threadIdx.x);
    }
    if (rope.is_3d() || rope.mean_squares) wait_without_starting_next();  // later ops write these
    if (!find_token()) return wait_without_starting_next();
  }
  wait_without_starting_next();
  const int kv_head = blockIdx.y * kStride + threadIdx.x / H::kLanes;
  const int first = (blockIdx.y - query_block) * Queries * kStride + threadIdx.x / H::kLanes;
  const auto has_query = [&](int i) { return first >= 0 && first + i * kStride < layout.heads; };
  const bool has_key = kv_head < layout.kv_heads;
  Bf16* own = qkv + int64_t{blockIdx.x} * layout.stride() * Dim;
  Bf16* own_queries = own + layout.query(first) * Dim;
  const int64_t query_step = layout.query(kStride) * Dim;
  const auto query_at = [&](int i) { return own_queries + i * query_step; };
  H queries[Queries] = {};
#pragma unroll
  for (int i = 0; i < Queries; ++i) {
    if (has_query(i)) queries[i] = H::load(query_at(i));
  }
  // Lanes with no key read the last head, since a branch would keep the loads from overlapping.
  const int own_key = min(kv_head, layout.kv_heads - 1);
  H key = H::load(own + layout.key(own_key) * Dim);
  H value = H::load(own + layout.value(own_key) * Dim);
  if (Queries > 1 && !find_token()) return;
  const Rotator<Dim> rotate(rope, angles);
#pragma unroll
  for (int i = 0; i < Queries; ++i) {
    if (!__any_sync(kFullWarp, has_query(i))) break;
    const H rotated = rotate(queries[i], has_query(i) ? first + i * kStride : 0, false);
    if (has_query(i)) rotated.store(query_at(i));
  }
  if (!__any_sync(kFullWarp, has_key)) return;
  key = rotate(key, own_key, true);
  finish_value(rope, key, value);
  if constexpr (Quantized) {
    write_codes(cache, block, has_key ? kv_head : -1, slot, key);
    write_codes(cache, block, has_key ? cache.heads + kv_head : -1, slot, value);
  } else if (has_key) {
    Bf16* target = cache.vector(block, kv_head, slot);
    key.store(target);
    value.store(target + cache.key_to_value());
  }
}

// A few tokens are fastest if each lane rotates one vec, and many with more loads in flight.
template <int Dim>
void run(const State& s, Bf16* qkv, QKVLayout layout, RopeParams rope, KVCache cache, int tokens) {
  constexpr int kStride = Head<Dim>::kPerBlock;
  const int queries = tokens <= 64 ? 1 : 4, key_blocks = ceil_div(layout.kv_heads, kStride);
  const int query_block = queries == 1 ? key_blocks : 0;
  const int blocks = std::max(key_blocks, query_block + ceil_div(layout.heads, queries * kStride));
  const bool has_codes = cache.is_quantized();
  const auto few = has_codes ? rope_cache_kernel<Dim, 1, true> : rope_cache_kernel<Dim, 1, false>;
  const auto many = has_codes ? rope_cache_kernel<Dim, 4, true> : rope_cache_kernel<Dim, 4, false>;
  launch(queries == 1 ? few : many, dim3(tokens, blocks), kThreads, s, qkv, layout, rope, cache,
         query_block);
}

// blockIdx is (token, whether it takes the keys).
__global__ void qk_mean_squares_kernel(const Bf16x8* qkv, QKVLayout layout, int parts, float* out) {
  __shared__ float sums[kThreads / 32];
  wait_for_prior_kernels();
  const Bf16x8* own = qkv + int64_t{blockIdx.x} * layout.stride() * parts;
  const int vecs = (blockIdx.y ? layout.kv_heads : layout.heads) * parts;
  float squares = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < vecs; i += kThreads) {
    const int head = blockIdx.y ? layout.key(i / parts) : layout.query(i / parts);
    const Bf16x8 vec = own[head * parts + i % parts];
    for (const Bf16 x : vec.at) squares = fmaf(to_float(x), to_float(x), squares);
  }
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = warp_sum<kThreads / 32>(sums[threadIdx.x % (kThreads / 32)]);
  if (threadIdx.x == 0) out[2 * blockIdx.x + blockIdx.y] = squares / (8 * vecs);
}

}  // namespace

void qk_mean_squares(const Bf16* qkv, QKVLayout layout, int head_dim, float* out, int tokens) {
  launch(qk_mean_squares_kernel, dim3(tokens, 2), kThreads, as_vecs(qkv), layout, head_dim / 8,
         out);
}

void rope_cache(const State& s, Bf16* qkv, QKVLayout layout, RopeParams rope, KVCache cache,
                int tokens) {
  if (rope.pairs % 8) throw std::invalid_argument("RoPE's pairs must be a multiple of 8");
  with_head_size(cache.head_dim,
                 [&](auto dim) { run<dim()>(s, qkv, layout, rope, cache, tokens); });
}

}  // namespace tandem
