// A branch's last matmul, its addition to the residual and the next norm's first half in one
// kernel, on Hopper.
#include "folded_norm.cuh"

#if TANDEM_ARCH == 90
#include "decode_gemm.cuh"
#include "prefill_gemm.cuh"

namespace tandem {
namespace {

struct Folding {
  FoldedNorm fold;
  int tokens, vecs, groups;  // the last two are a token's

  __device__ F32x8* residual(int token, int vec) const {
    return as_vecs(fold.norm.residual) + (int64_t{token} * vecs + vec);
  }
  __device__ float add(int token, int vec, F32x8 x, Bf16x8 delta, Bf16x8 weights) const {
    return fold_vec(fold, int64_t{token} * vecs + vec, x, delta, weights);
  }
  __device__ float& squares(int token, int vec) const {
    return fold.squares[int64_t{token} * groups + vec / kSquaresVecs];
  }
};

struct DecodeFolding : Folding {
  static constexpr int kSpans = 1;
  struct Token {};

  __device__ int first_row(int tile, int, int rows) const { return tile * rows; }
  __device__ Token locate(int) const { return {}; }
  __device__ Token prepare(Token, int) const { return {}; }

  struct Lane {
    const Folding& e;
    int vec;
    Bf16x8 weights;
    F32x8 residual;

    __device__ Lane(const Folding& e, int tile, int rows, int)
        : e(e),
          vec(tile * rows / 8 + threadIdx.x % (rows / 8)),
          weights(as_vecs(e.fold.norm.weight)[min(vec, e.vecs - 1)]) {}
    __device__ bool has(int token) const { return token >= 0 && vec < e.vecs; }
    __device__ void begin(int token) {
      if (has(token)) residual = *e.residual(token, vec);
    }
    __device__ void finish(int token, Token, const F32x8 (&sums)[1], int next) {
      const F32x8 x = residual;
      begin(next);
      const float own = has(token) ? e.add(token, vec, x, to_act(sums[0]), weights) : 0;
      const float squares = warp_sum<kSquaresVecs>(own);
      if (has(token) && vec % kSquaresVecs == 0) e.squares(token, vec) = squares;
    }
  };
};

// A part is one vec, and two parts are a token's group of squares. The residual is loaded two parts
// ahead.
struct PrefillFolding : Folding {
  static constexpr int kParts = 16, kInRegisters = 2;

  __device__ int first_row(int tile, int span, int rows) const { return (2 * tile + span) * rows; }

  struct Lane {
    const Folding& e;
    int first_token, first_vec = 0;
    F32x8 residual[kParts] = {};
    float squares;

    __device__ explicit Lane(const Folding& e) : e(e), first_token(e.tokens) {}
    __device__ int token(int part) const { return first_token + part / 8 * 8; }
    __device__ int vec(int part) const { return first_vec + part % 8 * 4; }
    __device__ bool has(int part) const {
      return part < kParts && token(part) < e.tokens && vec(part) < e.vecs;
    }
    __device__ void fetch(int part) {
      if (part < kParts) residual[part] = has(part) ? *e.residual(token(part), vec(part)) : F32x8{};
    }
    __device__ void begin(int tile, int token) {
      first_token = token, first_vec = tile * prefill_gemm::kTile / 4 + threadIdx.x % 4;
      if (threadIdx.x % 32 < 4)
        prefetch_to_l1(e.fold.norm.weight +
                       min(8 * (first_vec + threadIdx.x % 4 * 7), 8 * e.vecs - 1));
    }
    __device__ void prepare(int i) { fetch(i); }
    // After the last tile the sums' registers are free.
    __device__ void prefetch_all() {
#pragma unroll
      for (int part = kInRegisters; part < kParts; ++part) fetch(part);
    }
    __device__ void finish(int part, prefill_gemm::Sums& sums, bool is_last) {
      const Bf16x8 weights = as_vecs(e.fold.norm.weight)[min(vec(part), e.vecs - 1)];
      const Bf16x8 delta = sums.unmix(part / 8, part / 4 % 2, part % 4);
      const float own =
          has(part) ? e.add(token(part), vec(part), residual[part], delta, weights) : 0;
      if (!is_last) fetch(part + kInRegisters);
      squares = part % 2 ? warp_sum<4>(squares + own) : own;
      if (part % 2 && has(part - 1) && threadIdx.x % 4 == 0) {
        e.squares(token(part), vec(part)) = squares;
      }
    }
  };
};

}  // namespace

bool try_residual_gemm(Product product, const FoldedNorm& fold, bool deterministic) {
  constexpr int kSavedColumns = 1000;
  const int width = product.weight.rows;
  const Folding folding{fold, product.tokens, width / 8, ceil_div(width, kSquaresColumns)};
  return decode_gemm::try_launch(product, DecodeFolding{folding}, deterministic) ||
         prefill_gemm::try_launch(product, PrefillFolding{folding}, kSavedColumns);
}

}  // namespace tandem
#else
bool tandem::try_residual_gemm(Product, const FoldedNorm&, bool) { return false; }
#endif
