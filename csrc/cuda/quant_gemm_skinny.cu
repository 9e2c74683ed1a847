// The kernel of quant_gemm for up to eight tokens on Hopper. What counts here is how much has been
// fetched while earlier kernels still run, and how little is left to do once they end.
//
// A block takes one strip. Its last warp is the producer: it copies runs of tiles, with their
// groups and their inputs, into a ring of stages. Each other warp multiplies one tile of every
// stage.
#if TANDEM_ARCH == 90
#include "quant_gemm_skinny.cuh"
#include "smem_carveout.cuh"

namespace tandem {
namespace {

constexpr int kMaxWarps = 16, kMaxStages = 16, kMaxSharedBytes = 200 << 10;

// Shared memory has the barriers, the warps' sums, and then the stages.
struct Plan : SkinnyStage {
  int stages, tiles;
  int ring;  // in bytes

  Plan(const Gemm& g, int warps, int max_bytes)
      : SkinnyStage(g.weights.format, g.tokens, warps), tiles(tiles_of(g)) {
    ring = 2 * kMaxStages * sizeof(Barrier) + warps * g.tokens * kStripRows * sizeof(float);
    stages =
        std::min(std::clamp((max_bytes - ring) / bytes, 2, kMaxStages), ceil_div(tiles, warps));
  }
  HOST_DEVICE int start_of(int stage) const { return ring + stage * bytes; }
};

struct Barriers {
  Barrier full[kMaxStages], empty[kMaxStages];
};

template <class W>
__device__ void produce(const Gemm& g, const Plan& plan, TokenTile tile, int own_row,
                        char* shared) {
  auto& barriers = *reinterpret_cast<Barriers*>(shared);
  const int runs = ceil_div(plan.tiles, plan.warps);
  const auto copy_weights = [&](int run, int stage) {
    if (threadIdx.x % 32) return;
    plan.copy_weights<W>(g, tile.matrix, blockIdx.x, run * plan.warps,
                         shared + plan.start_of(stage), barriers.full[stage]);
  };
  for (int run = 0; run < plan.stages; ++run) copy_weights(run, run);

  const char* x = g.input_bytes(own_row);
  wait_for_prior_kernels();
  for (int run = 0, stage = 0, phase = 0; run < runs; ++run) {
    if (run >= plan.stages) {
      barriers.empty[stage].wait(phase - 1);
      fence_async_proxy();
      copy_weights(run, stage);
    }
    plan.copy_inputs(g, x, tile.end, run * plan.warps, shared + plan.start_of(stage),
                     barriers.full[stage]);
    if (++stage == plan.stages) stage = 0, ++phase;
  }
}

template <class W>
__device__ void consume(Sums<8>& sums, const Gemm& g, const Plan& plan, char* shared, int warp) {
  auto& barriers = *reinterpret_cast<Barriers*>(shared);
  for (int tile = warp, stage = 0, phase = 0; tile < plan.tiles; tile += plan.warps) {
    barriers.full[stage].wait(phase);
    plan.multiply<W>(sums, g, shared + plan.start_of(stage), warp, tile);
    barriers.empty[stage].arrive();
    if (++stage == plan.stages) stage = 0, ++phase;
  }
}

// blockIdx is (strip, tile of tokens).
template <class W>
__global__ void __launch_bounds__(32 * (kMaxWarps + 1), 2)
    skinny_quant_gemm_kernel(const __grid_constant__ Gemm g, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(128) char shared[];
  if (threadIdx.x < kMaxStages) {
    auto& barriers = *reinterpret_cast<Barriers*>(shared);
    barriers.full[threadIdx.x].init(2), barriers.empty[threadIdx.x].init(32 * plan.warps);
    fence_async_proxy();
  }
  __syncthreads();
  g.wait_for_routing();
  const TokenTile tile = TileFinder<8>(g)(blockIdx.y);
  // A kernel must not end before the one before it, so the first tile waits even if it is empty.
  if (tile.end == 0) return blockIdx.y ? void() : wait_for_prior_kernels();
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const WarpSums all{reinterpret_cast<float4*>(shared + sizeof(Barriers)), plan.warps, g.tokens};
  if (warp < plan.warps) {
    Sums<8> sums = {};
    consume<W>(sums, g, plan, shared, warp);
    all.store(sums, warp, tile.end);
    __syncwarp();
    asm volatile("bar.arrive 1, %0;" ::"r"(blockDim.x) : "memory");
    return;
  }
  // The producer also adds up the warps' sums.
  const int output = blockIdx.x * kStripRows + lane % 8 * 4;
  const float4 scales = g.row_scales(tile.matrix, output);
  const int own_row = g.row(tile.matrix, min(lane, tile.end - 1));
  const OutputWriter writer(g, tile.matrix, output);
  produce<W>(g, plan, tile, own_row, shared);
  __syncwarp();
  asm volatile("bar.sync 1, %0;" ::"r"(blockDim.x) : "memory");
  all.write(writer, scales, own_row, tile.end);
}

}  // namespace

// Blocks that start early take whichever SM has room, and an SM with more than its share
// dequantizes more slowly than memory delivers. So a few ask for enough shared memory to spread
// out, and so do more of them if they have 4 bits. Others are kept small, so that they all run at
// once and leave room for the next kernel's; and so are those on the side stream, which have to fit
// in beside others.
void skinny_quant_gemm(const Gemm& g) {
  const dim3 grid(g.layout.strips, count_tiles(g, 8));
  const int each_sm = ceil_div(grid.x * grid.y, num_sms());
  const int alone = g.tokens > 2 ? 154 : 115, least = g.tokens > 2 ? 30 : 20;  // in KB
  const bool has_4_bits = bits_of(g.weights.format.element) == 4 && !g.expert_rows.counts;
  // Quantized experts are small enough for the second projection's blocks to start beside them.
  const int most = g.expert_rows.counts && g.weights.format.element != Element::kBf16 ? 1 : 2;
  const bool spreads =
      each_sm <= (has_4_bits ? std::min(9, 216 / least) : most) && !is_on_side_stream();
  const int share = each_sm == 1 ? alone : each_sm == 2 ? 99 : 228 / (each_sm + 1) + 2;
  // With so few blocks, four warps each unpack 4-bit experts more slowly than memory delivers.
  const bool is_wide =
      bits_of(g.weights.format.element) == 4 && g.expert_rows.is_reused && each_sm == 3;
  const int kilobytes = spreads ? share : is_wide ? 40 : std::clamp(100 / each_sm, least, 55);
  const int warps = (each_sm == 1 || is_wide ? 8 : 4) << (spreads && each_sm <= 2);
  const Plan plan(g, warps, kilobytes << 10);
  const int bytes = std::max(spreads ? kilobytes << 10 : 0, plan.start_of(plan.stages));
  dispatch_element(g.weights.format.element, [&](auto element) {
    constexpr auto kKernel = skinny_quant_gemm_kernel<StageWeights<element(), false>>;
    allow_large_smem<kKernel, kMaxSharedBytes>();
    leave_smem_for_others<kKernel>();
    launch_with_smem(kKernel, grid, 32 * (plan.warps + 1), bytes, g, plan);
  });
}

}  // namespace tandem
#endif
