// Launches the quantized GEMM: chooses its kernel and tiling.
#include "quant_gemm_kernel.cuh"

namespace tandem {
namespace {

constexpr int kReduceThreads = 128;
// Up to here reading the weights is all that takes time, and FP8 ones take bfloat16 inputs.
constexpr int kFewTokens = 8;

__global__ void reduce_splits_kernel(const __grid_constant__ Gemm g) {
  const int row = blockIdx.x, output = 4 * (blockIdx.y * kReduceThreads + threadIdx.x);
  const OutputWriter writer(g, output);
  wait_for_prior_kernels();
  if (output >= g.weights.rows) return;
  float4 sum{};
#pragma unroll 4
  for (int split = 0; split < g.splits; ++split) {
    const float4 more = g.partial(split, row, output);
    sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
  }
  g.weights.is_gated ? writer.write_gated(row, sum) : writer.write_plain(row, sum);
}

// Blocks that start early take whichever SM has room, and an SM with two of them dequantizes more
// slowly than memory delivers. So they ask for enough shared memory to spread out.
template <class W, int Tokens>
void run_skinny(const Gemm& g, Workspace workspace) {
  if constexpr (TANDEM_ARCH == 90 && W::kBits < 16) {
    const int blocks = count_tiles(g, Tokens) * g.layout.strips;
    if (blocks <= num_sms()) return run_tiling<Tiling<W, Tokens, 1, 16, 154>>(g, workspace);
    if (blocks > 2 * num_sms()) {
      return run_tiling<Tiling<W, Tokens, 1, Tokens == 2 ? 8 : 4, 56>>(g, workspace);
    }
  }
  run_tiling<Tiling<W, Tokens, 1, 8, 99>>(g, workspace);
}

template <class W>
void run_many(const Gemm& g, Workspace workspace) {
  if constexpr (TANDEM_ARCH == 90) {
    quant_gemm_hopper(g, workspace);
  } else {  // these add up each output in the same order
    if (tokens_per_matrix(g) <= 16) return run_tiling<Tiling<W, 16, 4, 1, 72>>(g, workspace);
    tokens_per_matrix(g) > 64 ? run_tiling<Tiling<W, 128, 4, 1, 98>>(g, workspace)
                              : run_tiling<Tiling<W, 64, 4, 1, 98>>(g, workspace);
  }
}

template <Element E>
void choose_tiling(const QuantGemmParams& p, Workspace workspace) {
  using W = StageWeights<E, false>;
  if (p.tokens > kFewTokens || workspace.deterministic) {
    constexpr bool kFp8Inputs = E == Element::kFp8 && TANDEM_ARCH >= 89;
    return run_many<StageWeights<E, kFp8Inputs>>(prepare_inputs(p, kFp8Inputs), workspace);
  }
  const Gemm g = prepare_inputs(p, false);
  // Shared memory that tokens do not need holds more weights.
  constexpr int kMinTokens = TANDEM_ARCH == 90 && W::kBits < 16 ? 2 : 8;
  p.tokens > kMinTokens ? run_skinny<W, 8>(g, workspace) : run_skinny<W, kMinTokens>(g, workspace);
}

}  // namespace

void reduce_splits(const Gemm& g) {
  if (g.splits == 1) return;
  const dim3 grid(g.tokens * g.per_token, ceil_div(g.weights.rows, 4 * kReduceThreads));
  launch(reduce_splits_kernel, grid, kReduceThreads, g);
}

void quant_gemm(const QuantGemmParams& p, Workspace workspace) {
  dispatch_element(p.weights.format.element,
                   [&](auto element) { choose_tiling<element()>(p, workspace); });
}

}  // namespace tandem
