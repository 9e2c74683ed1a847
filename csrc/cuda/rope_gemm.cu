// The matmul of queries, keys and values, their RoPE and the cache write in one kernel, on Hopper.
//
// The first tiles have two spans of queries. Each of the others has some keys and their values,
// since a value that overflows marks its key.
#include "rope.cuh"

#if TANDEM_ARCH == 90
#include "decode_gemm.cuh"
#include "prefill_gemm.cuh"

namespace tandem {
namespace {

template <int Dim>
struct Rotating {
  RopeCacheParams p;
  int tokens;

  struct Token {
    float scale;
    int position, block;  // the last is -1 for a token that only pads the step
  };

  __device__ int first_row(int tile, int span, int rows) const {
    const int queries = p.layout.heads * Dim, later = tile - queries / (2 * rows);
    if (later < 0) return (2 * tile + span) * rows;
    return queries + span * p.layout.kv_heads * Dim + later * rows;
  }
  // It reads only the packed step, so it need not wait for prior kernels.
  __device__ Token locate(int token) const {
    const Step& step = p.state.step;
    const int row = __ldcg(step.token_rows + token), position = __ldcg(step.positions + token);
    return {1, position, block_of(row, position)};
  }
  __device__ int block_of(int row, int position) const {
    const int index = position >> (__ffs(p.cache.block_size) - 1);
    return row < 0 ? -1 : __ldcg(p.state.batch.blocks_of(row) + index);
  }
  __device__ Rotation rotation(int position, float frequency) const {
    return Rotation::by(__fmul_rn(position + p.rope.position_offset, frequency), p.rope.scale);
  }
  __device__ int slot(const Token& token) const {
    return token.position & (p.cache.block_size - 1);
  }
  __device__ Bf16* query(int token, int head) const {
    return p.qkv + (int64_t{token} * p.layout.stride() + head) * Dim;
  }
};

// A span is one head, and has blocks of its own.
template <int Dim>
struct DecodeRotating : Rotating<Dim> {
  static constexpr int kSpans = 2;
  using Token = typename Rotating<Dim>::Token;

  __device__ Token prepare(Token token, int index) const {
    return token.scale = thread_token_scale(this->p.scales, index), token;
  }

  struct Lane {
    using H = Head<Dim>;
    const Rotating<Dim>& e;
    int head;  // of the first span, among the queries and then the keys
    bool has_norm;
    H weight{};
    Rotator<Dim> rotator;
    int turned;  // the position that it is for

    __device__ Lane(const Rotating<Dim>& e, int tile, int, int token)
        : e(e), head(e.first_row(tile, 0, Dim) / Dim), rotator(e.p.rope) {
      const RopeParams& rope = e.p.rope;
      const Bf16* norm = head < e.p.layout.heads ? rope.q_norm : rope.k_norm;
      if ((has_norm = norm)) weight = H::load(norm);
      turn_to(__ldcg(e.p.state.step.positions + max(token, 0)));
    }
    __device__ void begin(int) {}
    __device__ void turn_to(int position) {
      turned = position;
      const bool interleaved = e.p.rope.interleaved;
      const int first = 8 * H::part(0);
      const float* pairs = e.p.rope.frequencies + (interleaved ? first / 2 : first % (Dim / 2));
      float frequencies[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) frequencies[j] = j < 4 || !interleaved ? __ldg(pairs + j) : 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const Rotation rotation =
            e.rotation(position, interleaved ? frequencies[j / 2] : frequencies[j]);
        const bool is_first = interleaved ? j % 2 == 0 : H::part(0) < H::kParts / 2;
        rotator.rotations[j] = is_first ? rotation.inverse() : rotation;
      }
    }
    __device__ void finish(int token, const Token own, const F32x8 (&sums)[2], int) {
      const RopeCacheParams& p = e.p;
      if (token >= 0 && own.position != turned) turn_to(own.position);
      const auto rotate = [&](H x) {
        const float scale = has_norm ? head_scale(p.rope, own.scale, x.mean_square()) : own.scale;
        return rotator(x, scale, has_norm, weight);
      };
      const bool is_wanted = token >= 0 && own.block >= 0;
      const H first = rotate({to_act(sums[0])}), second{to_act(sums[1])};
      if (head < p.layout.heads) {
        const H rotated = rotate(second);
        if (is_wanted) first.store(e.query(token, head)), rotated.store(e.query(token, head + 1));
        return;
      }
      const int kv_head = is_wanted ? head - p.layout.heads : -1;
      if (p.cache.is_quantized()) {
        write_kv<true>(p, own.block, e.slot(own), kv_head, own.scale, first, second);
      } else {
        write_kv<false>(p, own.block, e.slot(own), kv_head, own.scale, first, second);
      }
    }
  };
};

// A lane has four vecs of each span, among them both values of each of its pairs. A span takes
// three parts: one for the heads' norms, and one for each two vecs. Values come before their keys.
template <int Dim>
struct PrefillRotating : Rotating<Dim> {
  static constexpr int kParts = 12, kHeads = prefill_gemm::kTile / Dim;  // of a span

  struct Lane {
    const Rotating<Dim>& e;
    int first_token = 0, head = 0;  // the latter as in DecodeRotating
    typename Rotating<Dim>::Token tokens[2] = {{0, 0, -1}, {0, 0, -1}};
    float scales[kHeads];
    int overflows;  // a bit for each vec of the values

    __device__ explicit Lane(const Rotating<Dim>& e) : e(e) {}
    __device__ void begin(int tile, int token) {
      first_token = token, head = e.first_row(tile, 0, prefill_gemm::kTile) / Dim;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int own = min(token + 8 * i, e.tokens - 1);
        tokens[i].position = e.p.state.step.positions[own];
        tokens[i].block = token + 8 * i < e.tokens ? e.p.state.step.token_rows[own] : -1;
      }
    }
    // Each call waits for memory once. Until the second, a token's `block` is its row.
    __device__ void prepare(int i) {
#pragma unroll
      for (int j = 0; i && j < 2; ++j)
        tokens[j].block = e.block_of(tokens[j].block, tokens[j].position);
      tokens[i].scale = token_scale(e.p.scales, min(first_token + 8 * i, e.tokens - 1));
    }
    __device__ void prefetch_all() const {}
    __device__ bool has_queries() const { return head < e.p.layout.heads; }
    __device__ const Bf16* norm(int span) const {
      return has_queries() ? e.p.rope.q_norm : span ? nullptr : e.p.rope.k_norm;
    }

    __device__ void finish(int part, prefill_gemm::Sums& sums, bool) {
      const int i = part / 6, span = 1 - part / 3 % 2;
      part % 3 ? write(i, span, part % 3 - 1, sums) : find_scales(i, span, sums);
    }

    // The squares add up in the order of Head::mean_square.
    __device__ void find_scales(int i, int span, prefill_gemm::Sums& sums) {
      Bf16x8 vecs[4];
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) vecs[quarter] = sums.unmix(i, span, quarter);
      if (span) overflows = 0;
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        scales[h] = tokens[i].scale;
        if (!norm(span)) continue;
        const auto both = [&](int half) {
          return add_squares(vecs[low(half)]) + add_squares(vecs[low(half) + Dim / 64]);
        };
        const float squares = warp_sum<4>(kHeads == 1 ? both(0) + both(1) : both(h));
        scales[h] = head_scale(e.p.rope, scales[h], squares / Dim);
      }
    }

    // The quarter with the first values of the pairs.
    __device__ static int low(int half) { return half * kHeads; }

    __device__ void write(int i, int span, int half, const prefill_gemm::Sums& sums) {
      const RopeCacheParams& p = e.p;
      const int own_head = half * (kHeads - 1), vec = low(half) * 4 % (Dim / 8) + threadIdx.x % 4;
      Bf16x8 x[] = {sums.mixed(i, span, low(half)), sums.mixed(i, span, low(half) + Dim / 64)};
      if (span && !has_queries()) {
        for (int v = 0; v < 2; ++v) overflows |= scale_value(x[v], scales[0]) << (2 * half + v);
      } else {
        rotate(x, tokens[i], scales[own_head], norm(span), vec);
        for (int v = 0; v < 2; ++v) {
          if (!span && overflows >> (2 * half + v) & 1) x[v].at[0] = to_act(NAN);
        }
      }
      if (tokens[i].block < 0) return;
      const int slab = head - p.layout.heads + own_head + span * p.cache.heads;
      Bf16* target = has_queries() ? e.query(first_token + 8 * i, head + span * kHeads + own_head)
                                   : p.cache.vector(tokens[i].block, slab, e.slot(tokens[i]));
      as_vecs(target)[vec] = x[0], as_vecs(target)[vec + Dim / 16] = x[1];
    }

    __device__ void rotate(Bf16x8 (&x)[2], const typename Rotating<Dim>::Token& token, float scale,
                           const Bf16* norm, int vec) const {
      const RopeParams& rope = e.p.rope;
      const F32x8 frequencies = reinterpret_cast<const F32x8*>(rope.frequencies)[vec];
      Bf16x8 weights[2] = {};
      if (norm) weights[0] = as_vecs(norm)[vec], weights[1] = as_vecs(norm)[vec + Dim / 16];
      F32x8 firsts = scaled(rope, x[0], scale, norm, weights[0]);
      F32x8 seconds = scaled(rope, x[1], scale, norm, weights[1]);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const Rotation rotation = e.rotation(token.position, frequencies.at[j]);
        const float first = firsts.at[j], second = seconds.at[j];
        firsts.at[j] = rotation.inverse()(first, second), seconds.at[j] = rotation(second, first);
      }
      x[0] = to_act(firsts), x[1] = to_act(seconds);
    }
  };
};

template <int Dim>
bool try_launch(Product product, const RopeCacheParams& p, bool deterministic) {
  constexpr int kSavedColumns = 450, kHeads = PrefillRotating<Dim>::kHeads;
  const Rotating<Dim> rotating{p, product.tokens};
  if (p.layout.heads % 2) return false;
  if (decode_gemm::try_launch(product, DecodeRotating<Dim>{rotating}, deterministic, Dim)) {
    return true;
  }
  if (p.layout.heads % (2 * kHeads) || p.layout.kv_heads % kHeads) return false;
  if (p.rope.interleaved || p.rope.value_norm || p.cache.is_quantized()) return false;
  return prefill_gemm::try_launch(product, PrefillRotating<Dim>{rotating}, kSavedColumns);
}

}  // namespace

bool try_rope_gemm(Product product, const RopeCacheParams& p, bool deterministic) {
  const int dim = p.cache.head_dim;
  if (p.layout.gated || p.layout.keys_as_values) return false;
  if (2 * p.rope.pairs != dim || p.rope.is_3d() || p.rope.mean_squares) return false;
  if (dim == 64) return try_launch<64>(product, p, deterministic);
  return dim == 128 && try_launch<128>(product, p, deterministic);
}

}  // namespace tandem
#else
bool tandem::try_rope_gemm(Product, const RopeCacheParams&, bool) { return false; }
#endif
