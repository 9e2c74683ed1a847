// Prepares the chunks of the gated delta rule. See gated_delta_chunks.cuh.
//
// A block has one key head of one chunk. Its threads convolve and norm q and k. Then each warp
// takes a value head, and works out T and P in registers, in tiles of 16 x 16.
#include "gated_delta_chunks.cuh"

namespace tandem {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kTiles = kChunk / 16;
constexpr int kRun = 8, kPartThreads = kThreads / 2;  // half of the threads have q, and half k
// Nothing is left after such a decay, and a larger one would make the running sums coarse.
constexpr float kMinLogDecay = -30;

struct Shared {
  Bf16x8 vectors[2][tile_size(kChunk, kHeadSize)];  // q and k
  Bf16x8 history[kTaps - 1][2][kHeadVecs];
  float log_decays[kWarps][kChunk], betas[kWarps][kChunk];  // the first are sums, to the base 2
};

// A tile as the first operand of `mma`.
struct Tile {
  uint32_t at[4];

  __device__ Tile transposed() const {
    return {{movmatrix(at[0]), movmatrix(at[2]), movmatrix(at[1]), movmatrix(at[3])}};
  }
};

// A tile as the sums of `mma`. A lane has eight values.
struct Sums {
  float at[2][4] = {};

  __device__ float& operator[](int i) { return at[i / 4][i % 4]; }
  __device__ static int row(int i) { return threadIdx.x % 32 / 4 + i % 4 / 2 * 8; }
  __device__ static int column(int i) { return threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2; }

  __device__ Tile halves() {
    Tile tile;
#pragma unroll
    for (int i = 0; i < 4; ++i) tile.at[i] = pack_half2((*this)[2 * i], (*this)[2 * i + 1]);
    return tile;
  }

  // Adds a b^T.
  template <bool IsHalf = true>
  __device__ Sums& add_products(const Tile& a, const Tile& b) {
    mma_of<IsHalf>(at[0], a.at, b.at[0], b.at[2]), mma_of<IsHalf>(at[1], a.at, b.at[1], b.at[3]);
    return *this;
  }
};

// (I - N)^-1 for a tile N that is zero on and above the diagonal. From the inverse X of the blocks
// of some size on the diagonal, that of blocks twice as large is X + X N' X, where N' is what they
// add. Unlike powers of N, these stay small.
__device__ Sums invert(Sums n) {
  const auto added_at = [&](int size) {
    Sums part;
#pragma unroll
    for (int i = 0; i < 8; ++i) part[i] = (Sums::row(i) ^ Sums::column(i)) / size == 1 ? n[i] : 0;
    return part;
  };
  Sums inverse = added_at(1);
#pragma unroll
  for (int i = 0; i < 8; ++i) inverse[i] += Sums::row(i) == Sums::column(i);
#pragma unroll
  for (int size = 2; size < 16; size *= 2) {
    const Tile x = inverse.halves(), added = added_at(size).halves();
    inverse.add_products(x, Sums().add_products(x.transposed(), added).halves());
  }
  return inverse;
}

struct Chunk {
  const GatedDeltaParams& p;
  const ChunkScratch& scratch;
  Shared& shared;
  const RowSpan span;
  const int start;  // a position
  const int first_head = blockIdx.x * p.group_size;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  __device__ bool has(int index) const { return is_in_chunks(span, start + index); }
  __device__ int64_t token(int index) const { return span.token(start + index); }

  // So that memory's latency is paid once, and not for the gates and for each run.
  __device__ void prefetch() const {
    const int index = threadIdx.x / 2;
    if (!has(index)) return;
    const Bf16x8* vector = projected_vecs(p, token(index), first_head, threadIdx.x % 2);
    prefetch_to_l2(vector), prefetch_to_l2(vector + 8), prefetch_to_l2(vector + kHeadVecs - 1);
  }

  __device__ void convolve(int first) const {
    const int part = threadIdx.x / kPartThreads, vec = threadIdx.x % kHeadVecs;
    ConvolutionRun<kRun> run;
    run.load_taps(p, first_head, part, vec);
    run.load(span, start + first, projected_vecs(p, span.first_token, first_head, part) + vec,
             p.stride / 8, &shared.history[0][part][vec], 2 * kHeadVecs);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const F32x8 x = run.output(i);
      float squares = 0;
      for (const float value : x.at) squares += value * value;
      squares = (warp_sum<kHeadVecs>(squares) + kL2NormEps) * (part ? 1 : kHeadSize);
      const Bf16x8 unit = round_vec(x, rsqrtf(squares));
      shared.vectors[part][tile_index<kChunk>(first + i, vec)] = unit;
      const int64_t vector = (token(first + i) * p.key_heads + blockIdx.x) * 2 + part;
      if (has(first + i)) scratch.unit_vectors[vector * kHeadVecs + vec] = unit;
    }
  }

  // A lane has two tokens. Those outside the span have a beta of 0 and no decay.
  __device__ void compute_gates(int head) const {
    float logs[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = 2 * lane + i;
      shared.betas[warp][index] = has(index) ? beta_of(p.b(token(index), head)) : 0;
      if (has(index))
        logs[i] = log_decay_of(p.a(token(index), head), p.a_log[head], p.dt_bias[head]);
      logs[i] = 1.44269504f * (logs[i] < kMinLogDecay ? kMinLogDecay : logs[i]);
    }
    float sum = logs[0] + logs[1];
    for (int step = 1; step < 32; step *= 2) {
      const float earlier = __shfl_up_sync(kFullWarp, sum, step);
      if (lane >= step) sum += earlier;
    }
    const float total = __shfl_sync(kFullWarp, sum, 31);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = 2 * lane + i;
      const float g = shared.log_decays[warp][index] = i ? sum : sum - logs[1];
      if (!has(index)) continue;
      float* decays = scratch.decays + int64_t{head} * 2 * p.tokens + token(index);
      decays[0] = fast_exp2(g), decays[p.tokens] = fast_exp2(total - g);
    }
    __syncwarp();
  }

  __device__ Tile operand(int part, int tile, int step) const {
    Tile x;
    const int index = tile_index<kChunk>(16 * tile + lane % 16, 2 * step + lane / 16);
    ldmatrix<false>(x.at, &shared.vectors[part][index]);
    return x;
  }

  // Tile (i, j) of T (0) or P (1).
  __device__ void store(int head, int triangle, int i, int j, Sums x) const {
#pragma unroll
    for (int n = 0; n < 8; n += 2) {
      const int row = 16 * i + Sums::row(n), column = 16 * j + Sums::column(n);
      Bf16x8* to =
          scratch.triangles + ((token(row) * p.value_heads + head) * 2 + triangle) * kChunkVecs;
      if (has(row)) reinterpret_cast<uint32_t*>(to)[column / 2] = pack_half2(x[n], x[n + 1]);
    }
  }

  __device__ void store_inverse(int head, int i, int j, Sums x) const {
#pragma unroll
    for (int n = 0; n < 8; ++n) x[n] *= shared.betas[warp][16 * j + Sums::column(n)];
    store(head, 0, i, j, x);
  }

  // Stores tile (i, j) of P, and returns that of -L.
  __device__ Sums products(int head, int i, int j) const {
    Sums keys, queries;
#pragma unroll 4
    for (int step = 0; step < kHeadSize / 16; ++step) {
      const Tile earlier = operand(1, j, step);
      keys.add_products<false>(i == j ? earlier : operand(1, i, step), earlier);
      queries.add_products<false>(operand(0, i, step), earlier);
    }
    const float* g = shared.log_decays[warp];
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int row = 16 * i + Sums::row(n), column = 16 * j + Sums::column(n);
      const float decay = fast_exp2(g[row] - g[column]);
      keys[n] = i > j || row > column ? -shared.betas[warp][row] * decay * keys[n] : 0;
      queries[n] = i > j || row >= column ? decay * queries[n] : 0;
    }
    store(head, 1, i, j, queries);
    return keys;
  }

  // Forward substitution: tile (i, j) of the inverse X is X_ii times the sum of -L_im X_mj.
  __device__ void compute_triangles(int head) const {
    Tile transposes[kTiles][kTiles];  // of X's tiles
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      Tile negated[kTiles];
#pragma unroll
      for (int j = 0; j < i; ++j) negated[j] = products(head, i, j).halves();
      Sums inverse = invert(products(head, i, i));
      store_inverse(head, i, i, inverse);
      const Tile diagonal = inverse.halves();
      if (i + 1 < kTiles) transposes[i][i] = diagonal.transposed();
#pragma unroll
      for (int j = 0; j < i; ++j) {
        Sums sum, x;
#pragma unroll
        for (int m = j; m < i; ++m) sum.add_products(transposes[m][j], negated[m]);
        store_inverse(head, i, j, x.add_products(diagonal, sum.halves()));
        if (i + 1 < kTiles) transposes[i][j] = x.halves().transposed();
      }
    }
  }

  __device__ void run() const {
    constexpr int kVecs = 2 * kHeadVecs;
    const int i = threadIdx.x;
    if (start < span.begin + kTaps - 1 && i < (kTaps - 1) * kVecs) {
      const int back = i / kVecs, part = i % kVecs / kHeadVecs, vec = i % kHeadVecs;
      shared.history[back][part][vec] = read_history(p, span, first_head, back, part, vec);
    }
    __syncthreads();
    wait_for_prior_kernels();
    prefetch();
    if (warp < p.group_size) compute_gates(first_head + warp);
#pragma unroll 1
    for (int run = threadIdx.x % kPartThreads / kHeadVecs; run < kChunk / kRun;
         run += kPartThreads / kHeadVecs) {
      convolve(run * kRun);
    }
    __syncthreads();
#pragma unroll 1
    for (int member = warp; member < p.group_size; member += kWarps) {
      if (member != warp) __syncwarp(), compute_gates(first_head + member);
      compute_triangles(first_head + member);
    }
  }
};

// A prompt of n tokens has at most n / kChunk + 2 chunks, so its blocks can start here along y.
__device__ int first_block(const GatedDeltaParams& p, int entry) {
  const int* offsets = p.state.step.offsets;
  return (offsets[entry] - offsets[p.decodes]) / kChunk + 2 * (entry - p.decodes);
}

__global__ void __launch_bounds__(kThreads, 4)
    prepare_chunks_kernel(const __grid_constant__ GatedDeltaParams p,
                          const __grid_constant__ ChunkScratch scratch) {
  __shared__ Shared shared;
  invalidate_l1();
  int entry = p.decodes;
  for (int high = p.entries; high - entry > 1;) {
    const int middle = (entry + high) / 2;
    (first_block(p, middle) <= blockIdx.y ? entry : high) = middle;
  }
  const RowSpan span = p.span(entry);
  const int chunk = blockIdx.y - first_block(p, entry);
  if (!runs_in_chunks(p, entry, span) || chunk >= count_chunks(span)) {
    return wait_for_prior_kernels();
  }
  Chunk{p, scratch, shared, span, chunk_start(span, chunk)}.run();
}

}  // namespace

void prepare_delta_chunks(const GatedDeltaParams& p) {
  const dim3 grid(p.key_heads, p.tokens / kChunk + 2 * (p.entries - p.decodes));
  launch(prepare_chunks_kernel, grid, kThreads, p, ChunkScratch(p));
}

}  // namespace tandem
