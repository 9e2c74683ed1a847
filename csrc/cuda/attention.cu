// Paged causal attention. A thread block takes one tile of rows, and streams the context through
// shared memory 64 keys at a time. On Hopper, prefill and --deterministic have other kernels.
//
// Prefill has many rows: each of eight warps takes 16 rows and all 64 keys. Decoding has few: four
// warps share 16 rows and take 16 keys each. When that gives too few blocks to fill the GPU, the
// context is split over several blocks too, and a second kernel merges them.
//
// A warp has registers for the sums of 128 columns. So two or four warps share the rows and keys of
// wider heads, in tiles of as many times fewer. Each works out all their scores.
#include <type_traits>

#include "attention_quantized.cuh"
#include "attention_split_kv.cuh"
#include "head_sizes.cuh"

namespace tandem {
namespace {

constexpr int kBlocksPerSm = 4;

template <int HeadDim, bool Decoding, KVElement Element>
struct Shape {
  static constexpr int kDim = HeadDim;
  static constexpr bool kDecoding = Decoding, kQuantized = Element != KVElement::kAct;
  static constexpr int kColumns = std::min(kDim, 128), kColumnWarps = kDim / kColumns;
  static constexpr int kRowWarps = Decoding ? 1 : 8 / kColumnWarps;
  static constexpr int kKeyWarps = Decoding ? 4 / kColumnWarps : 1;
  static constexpr int kKeys = 64 / kColumnWarps, kStages = kQuantized ? 4 : 3;
  static constexpr int kRows = 16 * kRowWarps, kWarps = kRowWarps * kKeyWarps * kColumnWarps;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kMinBlocks = !Decoding ? 0 : kDim == 64 ? 4 : kDim <= 128 ? 3 : 2;  // per SM
  using Warp = std::conditional_t<kQuantized, QuantizedWarpAttention<kDim, kColumns, Element>,
                                  WarpAttention<kDim, kColumns>>;
  using Tile =
      std::conditional_t<kQuantized, QuantizedVector<kDim>[kKeys], Bf16x8[tile_size(kKeys, kDim)]>;
  static constexpr int kSharedBytes = kStages * 2 * sizeof(Tile);
  static_assert(kRows * kKeyWarps * sizeof(PartialRow<kDim>) <= kSharedBytes);

  __device__ static int key_warp() { return threadIdx.x / 32 % kKeyWarps; }
  __device__ static int first_row() { return threadIdx.x / 32 / kKeyWarps % kRowWarps * 16; }
  __device__ static int first_column() {
    return kColumnWarps == 1 ? 0 : threadIdx.x / 32 / (kKeyWarps * kRowWarps) * kColumns;
  }
};

template <class S>
__device__ RowTile find_tile(const AttentionParams& a) {
  if constexpr (S::kDecoding) {
    return decode_tile<S::kRows>(a, blockIdx.x);
  } else {
    return prefill_tile<S::kRows>(a, blockIdx.y, blockIdx.x);
  }
}

// One warp attends to the keys of `span`, while the other stages are being fetched. Those of
// earlier steps start to come in before it waits for prior kernels and calls `load_query`.
template <class S, class LoadQuery>
__device__ void stream_keys(typename S::Warp& warp, Bf16x8* shared, const KVCache& cache,
                            const RowTile& rows, KeySpan span, ScoreScale scale,
                            LoadQuery load_query) {
  constexpr int kKeys = S::kKeys, kWarpKeys = kKeys / S::kKeyWarps, kStages = S::kStages;
  const int own_key = S::key_warp() * kWarpKeys, column = S::first_column();
  const int begin = S::kDecoding ? span.begin : span.begin / kKeys * kKeys;
  const int tiles = ceil_div(span.end - begin, kKeys);
  auto* stages = reinterpret_cast<typename S::Tile(*)[2]>(shared);  // keys and values
  [[maybe_unused]] VectorCopy<S::kDim, kKeys, kKeys / S::kWarps> vectors(cache, rows, begin, span);
  int fetched = 0;
  const auto fetch_next = [&] {
    auto& stage = stages[fetched % kStages];
    if constexpr (S::kQuantized) {
      vectors.start_next(stage);
    } else {
      const KeyCopy<S::kDim, kKeys, S::kThreads> copy(cache, rows, begin + fetched * kKeys, span);
      copy.start(stage[0], 0);
      copy.start(stage[1], cache.key_to_value());
    }
    ++fetched;
  };
  const auto prefetch = [&](int tile) {
    if (tile == fetched && tile < tiles) fetch_next();
    commit_copy_group();
  };
  const int earlier = S::kDecoding ? (min(rows.first_position, span.end) - begin) / kKeys : 0;
  while (fetched < min(earlier, kStages)) fetch_next();
  if constexpr (S::kDecoding && !S::kQuantized) {
    if (fetched < min(tiles, kStages)) {  // the tile with this step's keys has earlier ones too
      const KeyCopy<S::kDim, kKeys, S::kThreads> copy(cache, rows, begin + fetched * kKeys, span);
      copy.prefetch(0), copy.prefetch(cache.key_to_value());
      wait_for_prior_kernels();
      copy.start(stages[fetched][0], 0), copy.start(stages[fetched][1], cache.key_to_value());
      ++fetched;
    }
  }
  wait_for_prior_kernels();
  load_query();
  for (int tile = 0; tile < kStages - 1; ++tile) prefetch(tile);
  for (int tile = 0; tile < tiles; ++tile) {
    wait_copy_groups<kStages - 2>();
    // This tile has landed for all its readers, and they are done with the one before. A warp with
    // keys of its own reads just the codes that it has copied itself.
    if constexpr (S::kQuantized && S::kKeyWarps == S::kWarps) {
      __syncwarp();
    } else {
      __syncthreads();
    }
    prefetch(tile + kStages - 1);
    const auto& [keys, values] = stages[tile % kStages];
    const int own = S::kQuantized ? own_key : tile_index<kKeys>(own_key, 0);
    const int first = begin + tile * kKeys + own_key;
    float scores[kWarpKeys / 8][4] = {};
    warp.template score<kKeys>(scores, keys + own);
    if constexpr (S::kQuantized) {
      warp.template add_values<kKeys>(scores, values + own, first, scale, column);
    } else {
      warp.template add_values<kKeys>(scores, values + own + column / 8 * kKeys, first, scale);
    }
  }
  __syncthreads();
}

// Adds up the key warps' `sums`, and writes each row's result or this split's part of it. The warps
// take the rows in turn, and lane i has the `sinks` entry of its warp's row i.
template <class S>
__device__ void write_rows(const AttentionParams& a, const RowTile& tile,
                           const PartialRow<S::kDim>* sums, Bf16 sinks,
                           PartialRow<S::kDim>* partials) {
  constexpr int kDim = S::kDim, kValues = kDim / 32;
  const int lane = threadIdx.x % 32, splits = gridDim.z;
  for (int row = threadIdx.x / 32; row < tile.rows; row += S::kWarps) {
    float row_max = kLowest, total = 0, values[kValues] = {};
    for (int w = 0; w < S::kKeyWarps; ++w) {
      row_max = fmaxf(row_max, sums[w * S::kRows + row].row_max);
    }
    for (int w = 0; w < S::kKeyWarps; ++w) {
      const PartialRow<kDim>& part = sums[w * S::kRows + row];
      const float weight = fast_exp2(part.row_max - row_max);
      total += weight * part.total;
      for (int i = 0; i < kValues; ++i) values[i] += weight * part.values[i * 32 + lane];
    }
    if (splits > 1 && reach(a, tile.position(row)) >= least_keys(gridDim)) {
      PartialRow<kDim>& partial = partials[tile.index(a, row) * splits + own_split()];
      for (int i = 0; i < kValues; ++i) partial.values[i * 32 + lane] = values[i];
      if (lane == 0) partial.row_max = row_max, partial.total = total;
    } else if (own_split() == 0) {
      if (a.sinks) {
        total += sink_weight(__shfl_sync(kFullWarp, to_float(sinks), row / S::kWarps), row_max);
      }
      for (int i = 0; i < kValues; ++i) values[i] = __fdividef(values[i], total);
      if (a.gated) {
        const Bf16* gate = tile.query(a, row) + kDim;
        for (int i = 0; i < kValues; ++i) values[i] = apply_gate(values[i], gate[i * 32 + lane]);
      }
      Bf16* out = a.out + tile.index(a, row) * kDim;
      for (int i = 0; i < kValues; ++i) out[i * 32 + lane] = to_act(values[i]);
    }
  }
}

// blockIdx is (KV head, tile of rows, split from the last).
template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kMinBlocks)
    attention_kernel(const __grid_constant__ AttentionParams a, ScoreScale scale,
                     PartialRow<S::kDim>* partials) {
  extern __shared__ Bf16x8 shared[];
  invalidate_l1();
  if (a.last_keys) wait_for_prior_kernels();
  const RowTile tile = find_tile<S>(a);
  const KeySpan span = tile.rows > 0 ? own_keys<S::kKeys>(tile.visible(a)) : KeySpan{};
  // The first split waits even if it has no work.
  if (span.begin >= span.end) return own_split() ? void() : wait_for_prior_kernels();

  const int first_row = S::first_row();
  typename S::Warp warp;
  set_positions(warp, a, tile, first_row);
  const Bf16* queries[] = {tile.query(a, own_row(tile, first_row, 0)),
                           tile.query(a, own_row(tile, first_row, 1))};
  const int sink_row = threadIdx.x / 32 + threadIdx.x % 32 * S::kWarps;
  const Bf16 sinks = a.sinks ? a.sinks[tile.head(sink_row)] : Bf16{};
  stream_keys<S>(warp, shared, a.cache, tile, span, scale,
                 [&] { warp.set_query(0, queries[0]), warp.set_query(1, queries[1]); });
  if (S::kDecoding && gridDim.z > 1) mark_empty_splits(a, tile, span, partials);

  auto* sums = reinterpret_cast<PartialRow<S::kDim>*>(shared);  // [key warps, rows]
  warp.write(sums + S::key_warp() * S::kRows + first_row, S::first_column(), tile.rows - first_row);
  __syncthreads();
  write_rows<S>(a, tile, sums, sinks, partials);
}

template <class S>
void run(const AttentionParams& a, dim3 grid, PartialRow<S::kDim>* partials) {
  launch_with_large_smem<attention_kernel<S>, S::kSharedBytes>(grid, S::kThreads, a, score_scale(a),
                                                               partials);
}

template <class S>
void decode(AttentionParams a, Workspace workspace) {
  a.last_keys = nullptr;  // which are the tokens' own positions
  const int width = a.state.step.width;
  dim3 grid(a.cache.heads, a.decodes * ceil_div(width * (a.heads / a.cache.heads), S::kRows));
  // A little fewer will do, or a power of two would be split once more for a few blocks' sake.
  int splits = ceil_div(kBlocksPerSm * num_sms() * 31 / 32, grid.x * grid.y);
  if (a.window) {  // one that fits the stages has arrived before a merge could start
    const int keys = a.window + width - 1;
    splits = keys <= S::kStages * S::kKeys ? 1 : min_int(splits, ceil_div(keys, least_keys(grid)));
  }
  grid.z = limit_splits<S::kDim>(a, workspace, splits);
  auto* partials = static_cast<PartialRow<S::kDim>*>(workspace.data);
  run<S>(a, grid, partials);
  merge_splits(a, partials, grid, true);
}

template <int Dim, KVElement Element>
void attend(AttentionParams a, Workspace workspace) {
  // A prompt's row sums over its keys in order, in tiles at fixed positions, whatever the batch.
#if TANDEM_ARCH == 90
  if (workspace.deterministic && !suits_ordered_attention(a)) a.decodes = 0;
  if (a.entries > a.decodes) prefill_attention_hopper(a, workspace);
  if (workspace.deterministic && a.decodes > 0) return ordered_attention(a);
#else
  if (workspace.deterministic) a.decodes = 0;
  if (a.entries > a.decodes) {
    using Prefill = Shape<Dim, false, Element>;
    run<Prefill>(a, dim3(a.cache.heads, prefill_tiles<Prefill::kRows>(a)), nullptr);
  }
#endif
  if (a.decodes > 0) decode<Shape<Dim, true, Element>>(a, workspace);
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
  with_head_size(a.cache.head_dim, [&](auto dim) { attend<dim()>(a, workspace); });
}

}  // namespace tandem
