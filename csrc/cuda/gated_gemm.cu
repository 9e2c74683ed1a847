// A gated MLP's first matmul and its activation in one kernel, on Hopper. A tile has a span of the
// gate's rows and the same of the up projection's, so a lane holds each gate with its partner.
#include "folded_norm.cuh"

#if TANDEM_ARCH == 90
#include "decode_gemm.cuh"
#include "prefill_gemm.cuh"

namespace tandem {
namespace {

struct Gating {
  GatedActivation activation;
  TokenScales scales;
  Bf16x8* out;
  int tokens, vecs;  // of `out`

  __device__ int first_row(int tile, int span, int rows) const {
    return span * 8 * vecs + tile * rows;
  }
};

struct DecodeGating : Gating {
  static constexpr int kSpans = 2;
  using Token = float;

  __device__ Token locate(int) const { return {}; }
  __device__ Token prepare(Token, int token) const { return thread_token_scale(scales, token); }

  struct Lane {
    const Gating& e;
    int vec;

    __device__ Lane(const Gating& e, int tile, int rows, int)
        : e(e), vec(tile * rows / 8 + threadIdx.x % (rows / 8)) {}
    __device__ void begin(int) {}
    __device__ void finish(int token, float scale, const F32x8 (&sums)[2], int) const {
      if (token < 0 || vec >= e.vecs) return;
      const Bf16x8 gate = to_act(sums[0]), up = to_act(sums[1]);
      e.out[int64_t{token} * e.vecs + vec] = e.activation.is_swiglu()
                                                 ? gate_vec<true>(e.activation, scale, gate, up)
                                                 : gate_vec<false>(e.activation, scale, gate, up);
    }
  };
};

template <bool IsSwiglu>
struct PrefillGating : Gating {
  static constexpr int kParts = 8;

  struct Lane {
    const Gating& e;
    int token, vec = 0;  // the first of each
    float scales[2] = {};

    __device__ explicit Lane(const Gating& e) : e(e), token(e.tokens) {}
    __device__ void begin(int tile, int first) {
      token = first, vec = tile * prefill_gemm::kTile / 8 + threadIdx.x % 4;
    }
    __device__ void prepare(int i) {
      scales[i] = token_scale(e.scales, min(token + 8 * i, e.tokens - 1));
    }
    __device__ void prefetch_all() {}
    __device__ void finish(int part, const prefill_gemm::Sums& sums, bool) const {
      const int i = part / 4, quarter = part % 4;
      const Bf16x8 gate = sums.mixed(i, 0, quarter), up = sums.mixed(i, 1, quarter);
      const uint4 mixed = bit_cast<uint4>(gate_vec<IsSwiglu>(e.activation, scales[i], gate, up));
      uint32_t words[] = {mixed.x, mixed.y, mixed.z, mixed.w};
      transpose_among_four(words);
      const int row = token + 8 * i, column = vec + 4 * quarter;
      if (row < e.tokens && column < e.vecs) {
        __stcs(reinterpret_cast<uint4*>(e.out + int64_t{row} * e.vecs + column),
               bit_cast<uint4>(words));
      }
    }
  };
};

}  // namespace

bool try_gated_gemm(Product product, TokenScales scales, GatedActivation activation, Bf16* out,
                    bool deterministic) {
  constexpr int kSavedColumns = 360;
  if (product.weight.rows % 16) return false;
  const Gating gating{activation, scales, as_vecs(out), product.tokens, product.weight.rows / 16};
  if (decode_gemm::try_launch(product, DecodeGating{gating}, deterministic, 0,
                              product.weight.rows / 2))
    return true;
  return activation.is_swiglu()
             ? prefill_gemm::try_launch(product, PrefillGating<true>{gating}, kSavedColumns)
             : prefill_gemm::try_launch(product, PrefillGating<false>{gating}, kSavedColumns);
}

}  // namespace tandem
#else
bool tandem::try_gated_gemm(Product, TokenScales, GatedActivation, Bf16*, bool) { return false; }
#endif
