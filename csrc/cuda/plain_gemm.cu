// decode_gemm.cuh with no epilogue but a bias.
#include "skinny_gemm.cuh"

#if TANDEM_ARCH == 90
#include "decode_gemm.cuh"

namespace tandem {
namespace {

struct Store {
  static constexpr int kSpans = 1;
  struct Token {};
  GemmParams p;

  __device__ int first_row(int tile, int, int rows) const { return tile * rows; }
  __device__ Token locate(int) const { return {}; }
  __device__ Token prepare(Token, int) const { return {}; }

  struct Lane {
    const GemmParams& p;
    int vec;
    Bf16x8 bias{};

    __device__ Lane(const Store& e, int tile, int rows, int)
        : p(e.p), vec(tile * rows / 8 + threadIdx.x % (rows / 8)) {
      if (p.bias && 8 * vec < p.weight.rows) bias = as_vecs(p.bias)[vec];
    }
    __device__ void begin(int) {}
    __device__ void finish(int token, Token, const F32x8 (&sums)[1], int) const {
      if (token < 0 || 8 * vec >= p.weight.rows) return;
      const int64_t at = int64_t{token} * (p.weight.rows / 8) + vec;
      F32x8 sum = sums[0];
      for (int j = 0; j < 8; ++j) sum.at[j] += to_float(bias.at[j]);
      if (p.out_is_float) {
        static_cast<F32x8*>(p.out)[at] = sum;
      } else {
        static_cast<Bf16x8*>(p.out)[at] = to_act(sum);
      }
    }
  };
};

}  // namespace

bool try_plain_gemm(const GemmParams& p, bool deterministic) {
  return decode_gemm::try_launch({p.x.data, p.weight, p.x.rows}, Store{p}, deterministic);
}

}  // namespace tandem
#else
bool tandem::try_plain_gemm(const GemmParams&, bool) { return false; }
#endif
