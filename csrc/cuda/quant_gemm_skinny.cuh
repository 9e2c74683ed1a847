// What the kernels for up to eight tokens on Hopper share. A stage holds a run of a strip's tiles,
// one for each warp that multiplies, with their groups and their inputs.
#pragma once

#include "hopper.cuh"
#include "quant_gemm_dequantize.cuh"
#include "quant_gemm_tiles.cuh"

namespace tandem {

// Of a strip, without the one that may pad FP8.
HOST_DEVICE int tiles_of(const Gemm& g) {
  return (g.weights.columns + kTileInputs - 1u) / kTileInputs;
}

// Like `copy_bulk`, but L2 evicts these bytes first, and so keeps activations and code.
__device__ inline void copy_bulk_once(void* target, const void* source, int bytes,
                                      Barrier& barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], policy; }"
      :
      : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// Where things lie in a stage, which starts with the tiles. All but `warps` are in bytes.
struct SkinnyStage {
  int warps;  // a power of two
  int groups, x, x_stride, bytes;

  SkinnyStage(QuantFormat format, int tokens, int warps) : warps(warps) {
    groups = warps * kStripRows * kTileInputs * bits_of(format.element) / 8;
    x = groups + format.groups(warps * kTileInputs) * group_bytes(format.element);
    x_stride = warps * 128 + 16;  // the 16 move each token to other memory banks
    bytes = ceil_div(x + tokens * x_stride, 128) * 128;
  }

  // For one thread. It arrives once at `full`.
  template <class W, bool EvictsFirst = false>
  __device__ void copy_weights(const Gemm& g, int matrix, int strip, int first_tile, char* stage,
                               Barrier& full) const {
    constexpr int kGroupBytes = group_bytes(W::kElement), kTileBytes = sizeof(typename W::Tile);
    const WeightLayout& layout = g.layout;
    const int count = min(warps, tiles_of(g) - first_tile);
    const int group = first_tile * kTileInputs >> layout.group_shift;
    const int groups_bytes = min(x - groups, (layout.groups - group) * kGroupBytes);
    const char* start = g.matrix(matrix);
    full.arrive_and_expect(count * kTileBytes + groups_bytes);
    const char* codes = start + (int64_t{strip} * layout.tiles + first_tile) * kTileBytes;
    (EvictsFirst ? copy_bulk_once : copy_bulk)(stage, codes, count * kTileBytes, full);
    if (!groups_bytes) return;
    copy_bulk(stage + groups, start + layout.scales + (strip * layout.groups + group) * kGroupBytes,
              groups_bytes, full);
  }

  // For a whole warp, whose first lanes each have a token's `inputs`. It arrives once at `full`.
  __device__ void copy_inputs(const Gemm& g, const char* inputs, int tokens, int first_tile,
                              char* stage, Barrier& full) const {
    const int lane = threadIdx.x % 32, size = min(warps * 128, g.row_bytes - first_tile * 128);
    if (lane == 0) full.arrive_and_expect(tokens * size);
    __syncwarp();
    if (lane >= tokens) return;
    copy_bulk(stage + x + lane * x_stride, inputs + first_tile * 128, size, full);
  }

  // Adds the product of a warp's `tile`. Tokens that the stage lacks spoil only their own sums.
  template <class W>
  __device__ void multiply(Sums<8>& sums, const Gemm& g, const char* stage, int warp,
                           int tile) const {
    const int lane = threadIdx.x % 32;
    const char* own_groups = stage + groups + W::groups_offset(g.layout, warp);
    const char* own_x =
        stage + x + min(lane % 8, g.tokens - 1) * x_stride + warp * 128 + lane / 8 * 16;
    const Dequantizer<W> dequantize(reinterpret_cast<const typename W::Tile*>(stage)[warp],
                                    *reinterpret_cast<const typename W::Groups*>(own_groups),
                                    g.layout);
    uint32_t inputs[2][4], a[4];
    ldmatrix<false>(inputs[0], reinterpret_cast<const Bf16x8*>(own_x));
    ldmatrix<false>(inputs[1], reinterpret_cast<const Bf16x8*>(own_x + 64));
    if (const int vecs = g.row_bytes / 16 - 8 * tile; __builtin_expect(vecs < 8, 0)) {
#pragma unroll
      for (int i = 1; i < 8; ++i) inputs[i / 4][i % 4] = i < vecs ? inputs[i / 4][i % 4] : 0;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      dequantize(a, i / 2, i % 2);
      mma(sums[i % 2][0], a, inputs[i / 4][i & 2], inputs[i / 4][(i & 2) + 1]);
    }
  }
};

// The warps' sums of a strip in shared memory, as [warps, tokens, rows].
struct WarpSums {
  float4* all;
  int warps, tokens;

  __device__ void store(const Sums<8>& sums, int warp, int count) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = lane % 4 * 2 + i;
      if (token < count) all[(warp * tokens + token) * 8 + lane / 4] = four_sums<8>(sums, i);
    }
  }

  // A warp adds them up and writes them. A lane has four outputs, of two tokens at most. The first
  // `count` lanes each know a token's row.
  __device__ void write(const OutputWriter& writer, float4 scales, int own_row, int count) const {
    const int lane = threadIdx.x % 32;
    for (int first = 0; first < count; first += 4) {
      const int token = min(first + lane / 8, count - 1);
      const int row = __shfl_sync(kFullWarp, own_row, token);
      float4 sum{};
#pragma unroll 4
      for (int warp = 0; warp < warps; ++warp) {
        sum = sum + all[(warp * tokens + token) * 8 + lane % 8];
      }
      writer.write(first + lane / 8 < count ? row : -1, sum * scales);
    }
  }
};

}  // namespace tandem
