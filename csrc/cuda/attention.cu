// Paged causal attention.
//
// A "row" is one token with one query head, and the rows of an entry that share a KV head are
// tiled together, so each key is read once for the whole group. A thread block takes one tile of
// rows and one KV head, and streams the context through shared memory 64 keys at a time.
//
// Prompts have many rows: each of eight warps takes 16 rows and all 64 keys. Decoding has few: four
// warps share 16 rows and take 16 keys each. When that gives too few blocks to fill the card, the
// context is split over several blocks too, and a second kernel merges them.
#include <algorithm>

#include "attention_warp.cuh"

namespace tandem {
namespace {

constexpr int kTileKeys = 64, kStages = 3;
constexpr int kMaxSplits = 32;  // the merge gives each split a lane
constexpr int kBlocksPerMultiprocessor = 8;

template <int HeadDim, bool Decoding>
struct Shape {
  static constexpr int kDim = HeadDim;
  static constexpr bool kDecoding = Decoding;
  static constexpr int kRowWarps = Decoding ? 1 : 8, kKeyWarps = Decoding ? 4 : 1;
  static constexpr int kRows = 16 * kRowWarps, kThreads = 32 * kRowWarps * kKeyWarps;
  static constexpr int kTileOctets = kTileKeys * kDim / 8;
  static constexpr int kSharedBytes = kStages * 2 * kTileOctets * sizeof(Octet);
  static_assert(kRows * kKeyWarps * sizeof(RowSums<kDim>) <= kSharedBytes);
};

struct RowTile {
  int entry, first_row;
};

// Prompts differ in length, so entry e's tiles start at a bound that follows from its offset. The
// last tiles, which see the most keys, run first.
template <class S>
__device__ RowTile find_tile(const Attention& a, int group) {
  if constexpr (S::kDecoding) {
    const int tiles = gridDim.y / a.decodes;
    return {int(blockIdx.y) / tiles, int(blockIdx.y) % tiles * S::kRows};
  } else {
    const int tile = gridDim.y - 1 - blockIdx.y;
    const int* offsets = a.state.step.offsets;
    const auto first_tile = [&](int e) {
      return (offsets[e] - offsets[a.decodes]) * group / S::kRows + e - a.decodes;
    };
    int low = a.decodes, high = a.entries;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (first_tile(middle) <= tile ? low : high) = middle;
    }
    return {low, (tile - first_tile(low)) * S::kRows};
  }
}

// Starts the copy of a tile of keys and its values. Positions from `end` on become zeros, because
// the cache may hold anything there.
template <class S>
__device__ void fetch(Octet* stage, const Cache& cache, const int* blocks, int first, int end) {
  constexpr int kParts = S::kDim / 8, kStride = S::kThreads / kParts;
  const int part = threadIdx.x % kParts, shift = __ffs(cache.block_size) - 1;
  const Bf16* sources[kTileKeys / kStride];
#pragma unroll
  for (int i = 0; i < kTileKeys / kStride; ++i) {
    const int position = min(first + i * kStride + int(threadIdx.x) / kParts, end - 1);
    sources[i] = cache.key(__ldg(blocks + (position >> shift)), blockIdx.x,
                           position & (cache.block_size - 1)) + part * 8;
  }
#pragma unroll
  for (int i = 0; i < kTileKeys / kStride; ++i) {
    const int key = i * kStride + threadIdx.x / kParts, bytes = first + key < end ? 16 : 0;
    const Octet* target = stage + tile_index<S::kDim>(key, part);
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   :
                   : "r"(shared_address(target + v * S::kTileOctets)),
                     "l"(sources[i] + v * cache.key_to_value()), "r"(bytes)
                   : "memory");
    }
  }
}

// Runs the keys in [begin, end) past a warp, fetching two tiles ahead.
template <class S>
__device__ void stream_keys(WarpAttention<S::kDim>& warp, Octet* shared, const Cache& cache,
                            const int* blocks, int begin, int end) {
  constexpr int kWarpKeys = kTileKeys / S::kKeyWarps;
  const int own_key = threadIdx.x / 32 % S::kKeyWarps * kWarpKeys;
  const int tiles = ceil_div(end - begin, kTileKeys);
  const auto stage = [&](int tile) { return shared + tile % kStages * 2 * S::kTileOctets; };
  const auto prefetch = [&](int tile) {
    if (tile < tiles) fetch<S>(stage(tile), cache, blocks, begin + tile * kTileKeys, end);
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  for (int tile = 0; tile < kStages - 1; ++tile) prefetch(tile);
  for (int tile = 0; tile < tiles; ++tile) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();  // this tile has landed for all, and all are done with the one before
    prefetch(tile + kStages - 1);
    const Octet* keys = stage(tile) + own_key * (S::kDim / 8);
    warp.template attend<kWarpKeys>(keys, keys + S::kTileOctets,
                                    begin + tile * kTileKeys + own_key);
  }
  __syncthreads();
}

// blockIdx is (KV head, tile of rows, split). `partials` is [tokens, heads, splits].
template <class S>
__global__ void __launch_bounds__(S::kThreads)
    attention_kernel(const __grid_constant__ Attention a, RowSums<S::kDim>* partials) {
  constexpr int kDim = S::kDim;
  extern __shared__ Octet shared[];
  const Step& step = a.state.step;
  const int group = a.heads / a.cache.heads, splits = gridDim.z;
  const RowTile tile = find_tile<S>(a, group);
  const int entry = tile.entry, base = tile.first_row;
  const int offset = step.offsets[entry];
  const int rows = min(S::kRows, (step.offsets[entry + 1] - offset) * group - base);
  if (rows <= 0) return;
  const auto token_of = [&](int row) { return int64_t{offset} + (base + row) / group; };
  const auto head_of = [&](int row) { return blockIdx.x * group + (base + row) % group; };
  const auto index_of = [&](int row) { return token_of(row) * a.heads + head_of(row); };

  const int context = step.positions[token_of(rows - 1)] + 1;
  const int share = ceil_div(ceil_div(context, splits), kTileKeys) * kTileKeys;
  const int begin = blockIdx.z * share, end = min(context, begin + share);
  if (begin >= end) {
    if (threadIdx.x < rows) partials[index_of(threadIdx.x) * splits + blockIdx.z].total = 0;
    return;
  }

  const int row_warp = threadIdx.x / 32 / S::kKeyWarps, key_warp = threadIdx.x / 32 % S::kKeyWarps;
  WarpAttention<kDim> warp;
  warp.first_key = a.first_key;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // Rows past the end repeat the last one and are not written.
    const int row = min(row_warp * 16 + half * 8 + int(threadIdx.x) % 32 / 4, rows - 1);
    const int64_t token = token_of(row);
    warp.set_row(half, a.qkv + (token * (a.heads + 2 * a.cache.heads) + head_of(row)) * kDim,
                 step.positions[token]);
  }
  stream_keys<S>(warp, shared, a.cache, a.state.batch.blocks_of(step.entries[entry].row), begin, end);

  auto* sums = reinterpret_cast<RowSums<kDim>*>(shared);  // [key warps, rows]
  warp.write(sums + key_warp * S::kRows + row_warp * 16);
  __syncthreads();
  for (int row = threadIdx.x / 32; row < rows; row += S::kThreads / 32) {
    float top = kLowest, total = 0, values[kDim / 32] = {};
    const int lane = threadIdx.x % 32;
    for (int w = 0; w < S::kKeyWarps; ++w) top = fmaxf(top, sums[w * S::kRows + row].top);
    for (int w = 0; w < S::kKeyWarps; ++w) {
      const RowSums<kDim>& part = sums[w * S::kRows + row];
      const float weight = power_of_two(part.top - top);
      total += weight * part.total;
      for (int i = 0; i < kDim / 32; ++i) values[i] += weight * part.values[i * 32 + lane];
    }
    if (splits == 1) {
      Bf16* out = a.out + index_of(row) * kDim;
      for (int i = 0; i < kDim / 32; ++i) out[i * 32 + lane] = narrow(__fdividef(values[i], total));
    } else {
      RowSums<kDim>& partial = partials[index_of(row) * splits + blockIdx.z];
      for (int i = 0; i < kDim / 32; ++i) partial.values[i * 32 + lane] = values[i];
      if (lane == 0) partial.top = top, partial.total = total;
    }
  }
}

// blockIdx is (head, token), and each thread sums one value over the splits that saw a key. Those
// are the first ones, because a row sees every key up to its own.
template <int Dim>
__global__ void merge_kernel(const __grid_constant__ Attention a, const RowSums<Dim>* partials,
                             int splits) {
  if (blockIdx.y >= a.state.step.offsets[a.decodes]) return;
  const int64_t index = int64_t{blockIdx.y} * a.heads + blockIdx.x;
  const RowSums<Dim>* parts = partials + index * splits;
  const int lane = threadIdx.x % 32;
  const float total = lane < splits ? parts[lane].total : 0;
  const float top = total != 0 ? parts[lane].top : kLowest;
  const float weight = power_of_two(top - lane_max(top));
  const int used = __popc(__ballot_sync(kFullWarp, total != 0));
  float value = 0;
#pragma unroll 8
  for (int s = 0; s < used; ++s) {
    value += __shfl_sync(kFullWarp, weight, s) * parts[s].values[threadIdx.x];
  }
  a.out[index * Dim + threadIdx.x] = narrow(value / lane_sum(weight * total));
}

template <class S>
void run(const Attention& a, int tiles, int splits, RowSums<S::kDim>* partials) {
  static const cudaError_t allowed = cudaFuncSetAttribute(
      attention_kernel<S>, cudaFuncAttributeMaxDynamicSharedMemorySize, S::kSharedBytes);
  check(allowed);
  launch(attention_kernel<S>, dim3(a.cache.heads, tiles, splits), S::kThreads, S::kSharedBytes, a,
         partials);
}

int multiprocessors() {
  int count;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0));
  return count;
}

template <int Dim>
void attend(const Attention& a, Workspace workspace) {
  using Prompt = Shape<Dim, false>;
  using Decode = Shape<Dim, true>;
  const int group = a.heads / a.cache.heads, width = a.state.step.width;
  if (a.entries > a.decodes) {
    run<Prompt>(a, a.tokens * group / Prompt::kRows + a.entries - a.decodes, 1, nullptr);
  }
  if (a.decodes == 0) return;
  static const int wanted_blocks = kBlocksPerMultiprocessor * multiprocessors();
  const int tiles = a.decodes * ceil_div(width * group, Decode::kRows), tokens = a.decodes * width;
  const int room = workspace.bytes / (sizeof(RowSums<Dim>) * tokens * a.heads);
  const int splits = std::clamp(least(ceil_div(wanted_blocks, tiles * a.cache.heads), room), 1,
                                kMaxSplits);
  auto* partials = static_cast<RowSums<Dim>*>(workspace.data);
  run<Decode>(a, tiles, splits, partials);
  if (splits > 1) launch(merge_kernel<Dim>, dim3(a.heads, tokens), Dim, 0, a, partials, splits);
}

}  // namespace

void attention(const Attention& a, Workspace workspace) {
  if (a.cache.head_dim == 64) return attend<64>(a, workspace);
  if (a.cache.head_dim == 128) return attend<128>(a, workspace);
  throw std::invalid_argument("the head size must be 64 or 128");
}

}  // namespace tandem
