// The kernel of quant_gemm for up to eight tokens on Hopper. What counts here is how much has been
// fetched while earlier kernels still run, and how little is left to do once they end.
//
// A block takes one strip. Its last warp is the producer: it copies runs of tiles, with their
// groups and their inputs, into a ring of stages. Each other warp multiplies one tile of every
// stage.
#if TANDEM_ARCH == 90
#include "hopper.cuh"
#include "quant_gemm_dequantize.cuh"
#include "quant_gemm_tiles.cuh"

namespace tandem {
namespace {

constexpr int kMaxWarps = 16, kMaxStages = 16, kMaxSharedBytes = 200 << 10;

// Shared memory has the barriers, the warps' sums as [warps, tokens, rows], and then the stages.
struct Plan {
  int warps;  // that multiply; a power of two
  int stages, tiles;
  int ring, stage_bytes;
  int groups, x, x_stride;  // within a stage, which starts with the tiles; all in bytes

  Plan(const Gemm& g, int warps, int max_bytes) : warps(warps) {
    const Element element = g.weights.format.element;
    tiles = ceil_div(g.weights.columns, kTileInputs);
    ring = 2 * kMaxStages * sizeof(Barrier) + warps * g.tokens * kStripRows * sizeof(float);
    groups = warps * kStripRows * kTileInputs * bits_of(element) / 8;
    x = groups + g.weights.format.groups(warps * kTileInputs) * group_bytes(element);
    x_stride = warps * 128 + 16;  // the 16 move each token to other memory banks
    stage_bytes = ceil_div(x + g.tokens * x_stride, 128) * 128;
    stages = std::min(std::clamp((max_bytes - ring) / stage_bytes, 2, kMaxStages),
                      ceil_div(tiles, warps));
  }
  int bytes() const { return ring + stages * stage_bytes; }
};

struct Barriers {
  Barrier full[kMaxStages], empty[kMaxStages];
};

template <class W>
__device__ void produce(const Gemm& g, const Plan& plan, TokenTile tile, int own_row,
                        char* shared) {
  constexpr int kGroupBytes = group_bytes(W::kElement), kTileBytes = sizeof(typename W::Tile);
  auto& barriers = *reinterpret_cast<Barriers*>(shared);
  const int lane = threadIdx.x % 32, runs = ceil_div(plan.tiles, plan.warps);
  const char* codes = g.matrix(tile.matrix) + int64_t{blockIdx.x} * g.layout.tiles * kTileBytes;
  const char* groups =
      g.matrix(tile.matrix) + g.layout.scales + int64_t{blockIdx.x} * g.layout.groups * kGroupBytes;
  const auto copy_weights = [&](int run, int stage) {
    const int first = run * plan.warps, count = min(plan.warps, plan.tiles - first);
    const int group = first * kTileInputs >> g.layout.group_shift;
    const int groups_bytes = min(plan.x - plan.groups, (g.layout.groups - group) * kGroupBytes);
    char* target = shared + plan.ring + stage * plan.stage_bytes;
    Barrier& full = barriers.full[stage];
    if (lane > 0) return;
    full.arrive_and_expect(count * kTileBytes + groups_bytes);
    copy_bulk(target, codes + first * kTileBytes, count * kTileBytes, full);
    if (groups_bytes)
      copy_bulk(target + plan.groups, groups + group * kGroupBytes, groups_bytes, full);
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
    const int start = run * plan.warps * 128, bytes = min(plan.warps * 128, g.row_bytes - start);
    char* target = shared + plan.ring + stage * plan.stage_bytes + plan.x + lane * plan.x_stride;
    if (lane == 0) barriers.full[stage].arrive_and_expect(tile.end * bytes);
    __syncwarp();
    if (lane < tile.end) copy_bulk(target, x + start, bytes, barriers.full[stage]);
    if (++stage == plan.stages) stage = 0, ++phase;
  }
}

// Tokens that the tile lacks spoil only sums that are not written.
template <class W>
__device__ void consume(Sums<8>& sums, const Gemm& g, const Plan& plan, char* shared, int warp) {
  auto& barriers = *reinterpret_cast<Barriers*>(shared);
  const int lane = threadIdx.x % 32;
  const int own_codes = warp * sizeof(typename W::Tile);
  const int own_groups = plan.groups + W::groups_offset(g.layout, warp);
  const int own_x =
      plan.x + min(lane % 8, g.tokens - 1) * plan.x_stride + warp * 128 + lane / 8 * 16;
  for (int tile = warp, stage = 0, phase = 0; tile < plan.tiles; tile += plan.warps) {
    const char* start = shared + plan.ring + stage * plan.stage_bytes;
    barriers.full[stage].wait(phase);
    const Dequantizer<W> dequantize(
        reinterpret_cast<const Bf16x8*>(start + own_codes),
        *reinterpret_cast<const typename W::Groups*>(start + own_groups), g.layout);
    uint32_t x[2][4], a[4];
    ldmatrix<false>(x[0], reinterpret_cast<const Bf16x8*>(start + own_x));
    ldmatrix<false>(x[1], reinterpret_cast<const Bf16x8*>(start + own_x + 64));
    if (const int vecs = g.row_bytes / 16 - 8 * tile; __builtin_expect(vecs < 8, 0)) {
#pragma unroll
      for (int i = 1; i < 8; ++i) x[i / 4][i % 4] = i < vecs ? x[i / 4][i % 4] : 0;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      dequantize(a, i / 2, i % 2);
      mma(sums[i % 2][0], a, x[i / 4][i & 2], x[i / 4][(i & 2) + 1]);
    }
    barriers.empty[stage].arrive_as_warp();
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
    barriers.full[threadIdx.x].init(2), barriers.empty[threadIdx.x].init(plan.warps);
    fence_async_proxy();
  }
  __syncthreads();
  g.wait_for_routing();
  const TokenTile tile = TileFinder<8>(g)(blockIdx.y);
  // A kernel must not end before the one before it, so the first tile waits even if it is empty.
  if (tile.end == 0) return blockIdx.y ? void() : wait_for_prior_kernels();
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  float4* all = reinterpret_cast<float4*>(shared + sizeof(Barriers));
  if (warp < plan.warps) {
    Sums<8> sums = {};
    consume<W>(sums, g, plan, shared, warp);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = lane % 4 * 2 + i;
      if (token < tile.end) all[(warp * g.tokens + token) * 8 + lane / 4] = four_sums<8>(sums, i);
    }
    __syncwarp();
    asm volatile("bar.arrive 1, %0;" ::"r"(blockDim.x) : "memory");
    return;
  }
  // The producer also adds up the warps' sums: a lane has four outputs, of two tokens at most.
  const int output = blockIdx.x * kStripRows + lane % 8 * 4;
  const float4 scales = g.row_scales(tile.matrix, output);
  const int own_row = g.row(tile.matrix, min(lane, tile.end - 1));
  const OutputWriter writer(g, tile.matrix, output);
  produce<W>(g, plan, tile, own_row, shared);
  __syncwarp();
  asm volatile("bar.sync 1, %0;" ::"r"(blockDim.x) : "memory");
  for (int first = 0; first < tile.end; first += 4) {
    const int token = min(first + lane / 8, tile.end - 1),
              row = __shfl_sync(kFullWarp, own_row, token);
    float4 sum{};
#pragma unroll 4
    for (int other = 0; other < plan.warps; ++other)
      sum = sum + all[(other * g.tokens + token) * 8 + lane % 8];
    writer.write(first + lane / 8 < tile.end ? row : -1, sum * scales);
  }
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
  const int bytes = std::max(spreads ? kilobytes << 10 : 0, plan.bytes());
  dispatch_element(g.weights.format.element, [&](auto element) {
    constexpr auto kKernel = skinny_quant_gemm_kernel<StageWeights<element(), false>>;
    allow_large_smem<kKernel, kMaxSharedBytes>();
    launch_with_smem(kKernel, grid, 32 * (plan.warps + 1), bytes, g, plan);
  });
}

}  // namespace tandem
#endif
