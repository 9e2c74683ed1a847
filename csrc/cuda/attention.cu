// Paged causal attention. A thread block takes one tile of rows, and streams the context through
// shared memory 64 keys at a time. On Hopper, prefill has a kernel of its own.
//
// Prefill has many rows: each of eight warps takes 16 rows and all 64 keys. Decoding has few: four
// warps share 16 rows and take 16 keys each. When that gives too few blocks to fill the GPU, the
// context is split over several blocks too, and a second kernel merges them.
#include <type_traits>

#include "attention_quantized.cuh"
#include "attention_split_kv.cuh"

namespace tandem {
namespace {

constexpr int kTileKeys = 64;
constexpr int kBlocksPerSm = 4;

template <int HeadDim, bool Decoding, KVElement Element>
struct Shape {
  static constexpr int kDim = HeadDim;
  static constexpr bool kDecoding = Decoding, kQuantized = Element != KVElement::kAct;
  using Warp =
      std::conditional_t<kQuantized, QuantizedWarpAttention<kDim, Element>, WarpAttention<kDim>>;
  using Tile = std::conditional_t<kQuantized, QuantizedVector<kDim>[kTileKeys],
                                  Bf16x8[kTileKeys * kDim / 8]>;
  static constexpr int kStages = kQuantized ? 4 : 3;
  static constexpr int kRowWarps = Decoding ? 1 : kPrefillRows / 16, kKeyWarps = Decoding ? 4 : 1;
  static constexpr int kRows = 16 * kRowWarps, kThreads = 32 * kRowWarps * kKeyWarps;
  static constexpr int kMinBlocks = !Decoding ? 0 : kDim == 64 ? 4 : 3;  // per SM
  static constexpr int kSharedBytes = kStages * 2 * sizeof(Tile);
  static_assert(kRows * kKeyWarps * sizeof(PartialRow<kDim>) <= kSharedBytes);
};

template <class S>
__device__ RowTile find_tile(const AttentionParams& a) {
  if constexpr (S::kDecoding) {
    const int tiles = gridDim.y / a.decodes, entry = a.decodes - 1 - blockIdx.y / tiles;
    return row_tile(a, entry, blockIdx.x, blockIdx.y % tiles * S::kRows, S::kRows);
  } else {
    return prefill_tile(a, blockIdx.y, blockIdx.x);
  }
}

// One warp attends to the keys in [begin, end), while the other stages are being fetched. Those of
// earlier steps start to come in before `load_query`, which waits for prior kernels.
template <class S, class LoadQuery>
__device__ void stream_keys(typename S::Warp& warp, Bf16x8* shared, const KVCache& cache,
                            const RowTile& rows, int begin, int end, LoadQuery load_query) {
  constexpr int kWarpKeys = kTileKeys / S::kKeyWarps, kStages = S::kStages;
  const int own_key = threadIdx.x / 32 % S::kKeyWarps * kWarpKeys;
  const int tiles = ceil_div(end - begin, kTileKeys);
  auto* stages = reinterpret_cast<typename S::Tile(*)[2]>(shared);  // keys and values
  using Copy = VectorCopy<S::kDim, kTileKeys, kTileKeys * 32 / S::kThreads>;
  [[maybe_unused]] Copy vectors(cache, rows, begin, end);
  int fetched = 0;
  const auto fetch_next = [&] {
    auto& stage = stages[fetched % kStages];
    if constexpr (S::kQuantized) {
      vectors.start_next(stage);
    } else {
      const int first = begin + fetched * kTileKeys;
      const KeyCopy<S::kDim, kTileKeys, S::kThreads> copy(cache, rows, first, end);
      copy.start(stage[0], 0);
      copy.start(stage[1], cache.key_to_value());
    }
    ++fetched;
  };
  const auto prefetch = [&](int tile) {
    if (tile == fetched && tile < tiles) fetch_next();
    commit_copy_group();
  };
  const int earlier = S::kDecoding ? (min(rows.first_position, end) - begin) / kTileKeys : 0;
  while (fetched < min(earlier, kStages)) fetch_next();
  load_query();
  for (int tile = 0; tile < kStages - 1; ++tile) prefetch(tile);
  for (int tile = 0; tile < tiles; ++tile) {
    wait_copy_groups<kStages - 2>();
    // This tile has landed for all its readers, and they are done with the one before. A decoding
    // warp reads just the codes that it has copied itself.
    if constexpr (S::kQuantized && S::kDecoding) {
      __syncwarp();
    } else {
      __syncthreads();
    }
    prefetch(tile + kStages - 1);
    const auto& [keys, values] = stages[tile % kStages];
    const int own = S::kQuantized ? own_key : tile_index<kTileKeys>(own_key, 0);
    float scores[kWarpKeys / 8][4] = {};
    warp.template score<kTileKeys>(scores, keys + own);
    warp.template add_values<kTileKeys>(scores, values + own, begin + tile * kTileKeys + own_key);
  }
  __syncthreads();
}

// blockIdx is (KV head, tile of rows, split from the last).
template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kMinBlocks)
    attention_kernel(const __grid_constant__ AttentionParams a, PartialRow<S::kDim>* partials) {
  constexpr int kDim = S::kDim;
  extern __shared__ Bf16x8 shared[];
  invalidate_l1();
  const RowTile tile = find_tile<S>(a);
  const int rows = tile.rows, splits = gridDim.z;
  const KeySpan span = rows > 0 ? own_keys<kTileKeys>(tile) : KeySpan{};
  // The first split waits even if it has no work.
  if (span.begin >= span.end) return own_split() ? void() : wait_for_prior_kernels();

  const int row_warp = threadIdx.x / 32 / S::kKeyWarps, key_warp = threadIdx.x / 32 % S::kKeyWarps;
  typename S::Warp warp;
  set_positions(warp, a, tile, row_warp * 16);
  const Bf16* queries[] = {tile.query(a, own_row(tile, row_warp * 16, 0)),
                           tile.query(a, own_row(tile, row_warp * 16, 1))};
  stream_keys<S>(warp, shared, a.cache, tile, span.begin, span.end, [&] {
    wait_for_prior_kernels();
    warp.set_query(0, queries[0]), warp.set_query(1, queries[1]);
  });
  mark_empty_splits(a, tile, span, partials);

  auto* sums = reinterpret_cast<PartialRow<kDim>*>(shared);  // [key warps, rows]
  warp.write(sums + key_warp * S::kRows + row_warp * 16);
  __syncthreads();
  for (int row = threadIdx.x / 32; row < rows; row += S::kThreads / 32) {
    float row_max = kLowest, total = 0, values[kDim / 32] = {};
    const int lane = threadIdx.x % 32;
    for (int w = 0; w < S::kKeyWarps; ++w) {
      row_max = fmaxf(row_max, sums[w * S::kRows + row].row_max);
    }
    for (int w = 0; w < S::kKeyWarps; ++w) {
      const PartialRow<kDim>& part = sums[w * S::kRows + row];
      const float weight = fast_exp2(part.row_max - row_max);
      total += weight * part.total;
      for (int i = 0; i < kDim / 32; ++i) values[i] += weight * part.values[i * 32 + lane];
    }
    if (splits == 1 || tile.position(row) < least_keys(gridDim)) {
      if (own_split()) continue;
      Bf16* out = a.out + tile.index(a, row) * kDim;
      for (int i = 0; i < kDim / 32; ++i) out[i * 32 + lane] = to_act(__fdividef(values[i], total));
    } else {
      PartialRow<kDim>& partial = partials[tile.index(a, row) * splits + own_split()];
      for (int i = 0; i < kDim / 32; ++i) partial.values[i * 32 + lane] = values[i];
      if (lane == 0) partial.row_max = row_max, partial.total = total;
    }
  }
}

template <class S>
void run(const AttentionParams& a, int tiles, int splits, PartialRow<S::kDim>* partials) {
  const dim3 grid(a.cache.heads, tiles, splits);
  launch_with_large_smem<attention_kernel<S>, S::kSharedBytes>(grid, S::kThreads, a, partials);
  merge_splits(a, partials, grid, true);
}

template <int Dim, KVElement Element>
void attend(AttentionParams a, Workspace workspace) {
  using Decode = Shape<Dim, true, Element>;
  const int group = a.heads / a.cache.heads, width = a.state.step.width;
  // A prompt's row sums over its keys in order, in tiles at fixed positions, whatever the batch.
  if (workspace.deterministic) a.decodes = 0;
  if (a.entries > a.decodes) {
#if TANDEM_ARCH == 90
    prefill_attention_hopper<Dim, Decode::kQuantized>(a, workspace);
#else
    run<Shape<Dim, false, Element>>(a, prefill_tiles(a), 1, nullptr);
#endif
  }
  if (a.decodes == 0) return;
  // A little fewer will do, or a power of two would be split once more for a few blocks' sake.
  const int wanted_blocks = kBlocksPerSm * num_sms() * 31 / 32;
  const int tiles = a.decodes * ceil_div(width * group, Decode::kRows);
  const int splits =
      limit_splits<Dim>(a, workspace, ceil_div(wanted_blocks, tiles * a.cache.heads));
  auto* partials = static_cast<PartialRow<Dim>*>(workspace.data);
  run<Decode>(a, tiles, splits, partials);
}

template <int Dim>
void attend(const AttentionParams& a, Workspace workspace) {
  switch (a.cache.element) {
    case KVElement::kAct: return attend<Dim, KVElement::kAct>(a, workspace);
    case KVElement::kInt8: return attend<Dim, KVElement::kInt8>(a, workspace);
    case KVElement::kFp8: return attend<Dim, KVElement::kFp8>(a, workspace);
  }
}

}  // namespace

void attention(const AttentionParams& a, Workspace workspace) {
  const KVCache& c = a.cache;
  if (c.rope_dim) return mla_attention(a, workspace);
  if (a.window || a.last_keys || a.soft_cap || a.sinks || a.gated ||
      a.scale != 1 / sqrtf(c.head_dim)) {
    throw std::invalid_argument("a GPU runs only plain causal attention");
  }
  if (c.head_dim == 64) return attend<64>(a, workspace);
  if (c.head_dim == 128) return attend<128>(a, workspace);
  throw std::invalid_argument("the head size must be 64 or 128");
}

}  // namespace tandem
