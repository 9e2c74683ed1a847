// RoPE and the cache write. Queries are rotated in place; keys and values go to the cache.
//
// blockIdx.x is the token. Some neighbouring lanes hold a head, and take a few queries, a key and
// its value in turn with the same angles.
#include <algorithm>

#include "head_sizes.cuh"
#include "rope.cuh"

namespace tandem {
namespace {

constexpr int kThreads = 128;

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
      const auto [c, s] = pair < rope.pairs
                              ? Rotation::by(rope.angle(step, blockIdx.x, pair), rope.scale)
                              : Rotation{1, 0};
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

  __device__ Rotator<Dim> rotator(const RopeParams& rope) const {
    using H = Head<Dim>;
    Rotator<Dim> made(rope);
#pragma unroll
    for (int v = 0; v < H::kVecs; ++v) {
      const int part = H::has(v) ? H::part(v) : 0;
      const F32x8 c = cos[part], s = sin[part];
      for (int j = 0; j < 8; ++j) made.rotations[8 * v + j] = {c.at[j], s.at[j]};
    }
    return made;
  }
};

// Keys and values go to the first thread blocks along y, and queries to those from `query_block`
// on. A few tokens find their blocks and angles while prior kernels still run, from the packed
// step. Many tokens do so while their heads are on the way.
template <int Dim, int Queries, bool Quantized>
__global__ void __launch_bounds__(kThreads, Dim == 96 || Dim == 512 ? 3
                                            : Queries == 1          ? 9
                                                                    : 6)
    rope_cache_kernel(const __grid_constant__ RopeCacheParams p, int query_block) {
  const State& s = p.state;
  const QKVLayout& layout = p.layout;
  const RopeParams& rope = p.rope;
  using H = Head<Dim>;
  constexpr int kStride = kThreads / H::kLanes;
  __shared__ TokenAngles<Dim> angles;
  int block, slot;
  const auto find_token = [&] {
    const int row = s.step.token_rows[blockIdx.x], position = s.step.positions[blockIdx.x];
    if (row < 0) return false;
    block = s.batch.blocks_of(row)[position / p.cache.block_size];
    slot = position % p.cache.block_size;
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
  Bf16* own = p.qkv + int64_t{blockIdx.x} * layout.stride() * Dim;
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
  const float scale = block_token_scale(p.scales, blockIdx.x);
  if (Queries > 1 && !find_token()) return;
  const Rotator<Dim> rotator = angles.rotator(rope);
  const auto rotate = [&](H head, int number, bool is_key) {
    const Bf16* norm = is_key ? rope.k_norm : rope.q_norm;
    if (!norm) return rotator(head, scale, false, {});
    const bool spans_heads = rope.mean_squares;
    const H weight = H::load(norm + (spans_heads ? number * Dim : 0));
    const float square = spans_heads ? angles.mean_squares[is_key] : head.mean_square();
    return rotator(head, head_scale(rope, scale, square), true, weight);
  };
#pragma unroll
  for (int i = 0; i < Queries; ++i) {
    if (!__any_sync(kFullWarp, has_query(i))) break;
    const H rotated = rotate(queries[i], has_query(i) ? first + i * kStride : 0, false);
    if (has_query(i)) rotated.store(query_at(i));
  }
  if (!__any_sync(kFullWarp, has_key)) return;
  write_kv<Quantized>(p, block, slot, has_key ? kv_head : -1, scale, rotate(key, own_key, true),
                      value);
}

// A few tokens are fastest if each lane rotates one vec, and many with more loads in flight.
template <int Dim>
void run(const RopeCacheParams& p, int tokens) {
  const QKVLayout& layout = p.layout;
  constexpr int kStride = kThreads / Head<Dim>::kLanes;
  const int queries = tokens <= 64 ? 1 : 4, key_blocks = ceil_div(layout.kv_heads, kStride);
  const int query_block = queries == 1 ? key_blocks : 0;
  const int blocks = std::max(key_blocks, query_block + ceil_div(layout.heads, queries * kStride));
  const bool has_codes = p.cache.is_quantized();
  const auto few = has_codes ? rope_cache_kernel<Dim, 1, true> : rope_cache_kernel<Dim, 1, false>;
  const auto many = has_codes ? rope_cache_kernel<Dim, 4, true> : rope_cache_kernel<Dim, 4, false>;
  launch(queries == 1 ? few : many, dim3(tokens, blocks), kThreads, p, query_block);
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

void rope_cache(const RopeCacheParams& p, int tokens) {
  if (p.rope.pairs % 8) throw std::invalid_argument("RoPE's pairs must be a multiple of 8");
  with_head_size(p.cache.head_dim, [&](auto dim) { run<dim()>(p, tokens); });
}

}  // namespace tandem
