// Carries the gated delta rule's matrices through their chunks. See gated_delta_chunks.cuh.
//
// The rows of a matrix do not depend on each other, so a block has 64 of them, for one value head
// of one prompt. Four warps keep 16 each as the sums of tensor cores. They work out the transposes
// of U and of the outputs, so that each result is the next product's first operand as it lies in
// registers. Four more warps convolve v, and on Hopper yet four more copy the chunks in. The gated
// norm needs both of a head's blocks, and is a kernel of its own.
#include "gated_delta_products.cuh"

namespace tandem {
namespace {

constexpr int kRows = 64, kRowVecs = kRows / 8, kTeam = 128;  // threads with the same job
// Other GPUs cannot move registers between warps, and some have only 99 KB of shared memory.
constexpr int kTeams = TANDEM_ARCH == 90 ? 3 : 2, kStages = TANDEM_ARCH == 90 ? 3 : 1;
constexpr int kRun = kChunk * kRowVecs / kTeam;

struct Stage {
  Bf16x8 vectors[2][tile_size(kChunk, kHeadSize)];  // q and k
  Bf16x8 triangles[2][tile_size(kChunk, kChunk)];   // T and P
  Bf16x8 values[tile_size(kChunk, kRows)];          // v, and then the outputs
};

struct Shared {
  Stage stages[kStages];
  float decays[kStages][2][kChunk];
  Bf16x8 history[kTaps - 1][kRowVecs];
  StatePages copies[1 + kSnapshots];
};
static_assert(sizeof(Stage) % 1024 == 0);

// The teams meet before each chunk, each from its own place in the code. Then that chunk's stage is
// full, and the one before it is free.
__device__ void sync_teams() {
  asm volatile("barrier.sync 1, %0;" ::"n"(kTeams * kTeam) : "memory");
}

struct Scan {
  const GatedDeltaParams& p;
  const ChunkScratch& scratch;
  Shared& shared;
  const RowSpan span;
  const int head = blockIdx.x / 2, half = blockIdx.x % 2, chunks = count_chunks(span);
  const int rank = threadIdx.x % kTeam, warp = rank / 32, lane = rank % 32;

  // Rows outside the span, and the tiles above the diagonal, are zeros.
  __device__ void fetch(int chunk) const {
    Stage& stage = shared.stages[chunk % kStages];
    const int start = chunk_start(span, chunk), vec = rank % 16;
    const auto nearest = [&](int row) {
      return span.token(min(max(start + row, span.begin), span.settled - 1));
    };
    const Bf16x8* vectors = scratch.unit_vectors + head / p.group_size * 2 * kHeadVecs + vec;
    const Bf16x8* triangles = scratch.triangles + head * 2 * kChunkVecs + vec;
#pragma unroll
    for (int i = 0; i < kChunk; i += kTeam / 16) {
      const int row = i + rank / 16, token = nearest(row);
      const bool is_real = is_in_chunks(span, start + row);
      const Bf16x8* query = vectors + int64_t{token} * (p.key_heads * 2 * kHeadVecs);
      copy_async(&stage.vectors[0][tile_index<kChunk>(row, vec)], query, is_real);
      copy_async(&stage.vectors[1][tile_index<kChunk>(row, vec)], query + kHeadVecs, is_real);
      copy_async(&stage.triangles[vec / 8][tile_index<kChunk>(row, vec % 8)],
                 triangles + int64_t{token} * (p.value_heads * 2 * kChunkVecs),
                 is_real && vec % 8 / 2 <= i / 16);
    }
    const int kind = rank / kChunk, row = rank % kChunk;
    copy_async(&shared.decays[chunk % kStages][kind][row],
               scratch.decays + int64_t{2 * head + kind} * p.tokens + nearest(row));
  }

  __device__ void load_values(ConvolutionRun<kRun>& run, int chunk) const {
    const int vec = rank % kRowVecs, first = chunk_start(span, chunk) + rank / kRowVecs * kRun;
    const Bf16x8* values = projected_vecs(p, span.first_token, head, 2) + half * kRowVecs + vec;
    run.load(span, first, values, p.stride / 8, &shared.history[0][vec], kRowVecs);
  }

  __device__ void convolve_chunks() const {
    ConvolutionRun<kRun> next;
    next.load_taps(p, head, 2, half * kRowVecs + rank % kRowVecs);
    wait_for_prior_kernels();
    load_values(next, 0);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const ConvolutionRun<kRun> run = next;
      load_values(next, chunk + 1);
      if (kStages == 1) sync_teams(), fetch(chunk);
      Bf16x8* values = shared.stages[chunk % kStages].values;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int row = rank / kRowVecs * kRun + i;
        values[tile_index<kChunk>(row, rank % kRowVecs)] = round_vec(run.output(i));
      }
      if (kStages == 1) wait_all_copies();
      sync_teams();
    }
  }

#if TANDEM_ARCH == 90
  __device__ void fetch_chunks() const {
    wait_for_prior_kernels();
    for (int chunk = 1 - kStages; chunk < chunks; ++chunk) {
      if (chunk >= 0) wait_copy_groups<kStages - 2>(), fence_async_proxy(), sync_teams();
      if (chunk + kStages - 1 < chunks) fetch(chunk + kStages - 1);
      commit_copy_group();
    }
  }
#endif

  __device__ int matrix_warp() const { return half * kRows / 16 + warp; }

  // Brings the matrix to the span's start.
  __device__ void restore(MatrixRows& matrix) const {
    const StatePages& state = shared.copies[0];
    const int count = p.layout.updates_before(span.begin, *state.at<int>(p.layout.header));
    matrix.load(state, matrix_warp());
    for (int slot = 0; slot < count; ++slot) {
      const auto place = [&](int index) { return p.layout.update_at(slot) + 4 * index; };
      const auto key = [&](int i) { return *state.at<float4>(place(16 * i + lane % 4 * 4)); };
      const auto value = [&](int index) { return *state.at<float>(place(index)); };
      const int delta = kHeadSize + 16 * matrix_warp() + lane / 4;
      matrix.apply(key, {value(delta), value(delta + 8)}, value(2 * kHeadSize));
    }
  }

  // A warp's outputs go through its own columns of the values' tile, to be transposed.
  __device__ void write_outputs(const float (&out)[kChunkVecs][4], Bf16x8* tile, int start) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kChunkVecs; ++i) {
      const uint32_t pair = pack_bf16x2(out[i / 2][i % 2 * 2], out[i / 2][i % 2 * 2 + 1]);
      Bf16x8* vec = tile + tile_index<kChunk>(i / 2 * 8 + lane / 4, 2 * warp + i % 2);
      reinterpret_cast<uint32_t*>(vec)[lane % 4] = movmatrix(pair);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunk; i += 16) {
      const int row = i + lane / 2, vec = 2 * warp + lane % 2;
      const int64_t vector = span.token(start + row) * p.value_heads + head;
      const uint4 x = reinterpret_cast<const uint4&>(tile[tile_index<kChunk>(row, vec)]);
      if (is_in_chunks(span, start + row)) {
        reinterpret_cast<uint4*>(p.out)[vector * kHeadVecs + half * kRowVecs + vec] = x;
      }
    }
  }

  __device__ void advance(MatrixRows& matrix, float (&sums)[kChunkVecs][4],
                          float (&out)[kChunkVecs][4], int chunk) const {
    Stage& stage = shared.stages[chunk % kStages];
    const auto& decays = shared.decays[chunk % kStages];
    const auto decay = [&](int kind, int tile) {
      return reinterpret_cast<const float2*>(decays[kind])[4 * tile + lane % 4];
    };
    const Operand<kHeadSize / 16> rounded(matrix.at);
    multiply(sums, rounded, stage.vectors[1], false);
    multiply(out, rounded, stage.vectors[0], false);
    uint32_t values[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 16 * i + lane / 16 * 8 + lane % 8, vec = 2 * warp + lane / 8 % 2;
      ldmatrix<true>(values[i], stage.values + tile_index<kChunk>(row, vec));
    }
    wait_for<1>(sums);
    const Operand<4, true> errors(sums, [&](int tile, int rows, float2 known) {
      const uint32_t v = values[tile / 2][tile % 2 * 2 + rows];
      return float2{__uint_as_float(v << 16) - known.x * decay(0, tile).x,
                    __uint_as_float(v & 0xffff0000) - known.y * decay(0, tile).y};
    });
    multiply(sums, errors, stage.triangles[0], false);
    wait_for<1>(out);
#pragma unroll
    for (int i = 0; i < 4 * kChunkVecs; ++i) {
      out[i / 4][i % 4] *= i % 2 ? decay(0, i / 4).y : decay(0, i / 4).x;
    }
    wait_for<0>(sums);
    const Operand<4, true> deltas(sums);
    multiply(out, deltas, stage.triangles[1], true);
    const Operand<4> decayed(sums, [&](int tile, int, float2 x) {
      return float2{x.x * decay(1, tile).x, x.y * decay(1, tile).y};
    });
    const float total = decays[0][kChunk - 1];
#pragma unroll
    for (int i = 0; i < 4 * kHeadVecs; ++i) matrix.at[i / 4][i % 4] *= total;
    multiply<true>(matrix.at, decayed, stage.vectors[1], true);
    wait_for<1>(out);
    write_outputs(out, stage.values, chunk_start(span, chunk));
    wait_for<0>(matrix.at);
  }

  __device__ void multiply_chunks() const {
    MatrixRows matrix;
    float sums[kChunkVecs][4] = {}, out[kChunkVecs][4] = {};
    if (span.begin > 0) restore(matrix);
    const int stops[] = {span.settled, p.snapshot(span, 0), p.snapshot(span, 1)};
    static_assert(kSnapshots == 2);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (kStages == 1) sync_teams();
      sync_teams();
      advance(matrix, sums, out, chunk);
      const int end = min(chunk_start(span, chunk + 1), span.settled);
      int due = (end == stops[0]) | (end == stops[1]) << 1 | (end == stops[2]) << 2;
      for (; due; due &= due - 1) matrix.store(shared.copies[__ffs(due) - 1], matrix_warp());
    }
  }

  __device__ void run() const {
    const int copy = threadIdx.x / 32;
    if (copy == 0 || (copy <= kSnapshots && p.snapshot(span, copy - 1) >= 0)) {
      shared.copies[copy].find(p, span.row, copy, head);
    }
    if (threadIdx.x / kTeam == 1 && rank < (kTaps - 1) * kRowVecs) {
      const int back = rank / kRowVecs, vec = rank % kRowVecs;
      shared.history[back][vec] = read_history(p, span, head, back, 2, half * kRowVecs + vec);
    }
    __syncthreads();
    const int team = __shfl_sync(kFullWarp, threadIdx.x / kTeam, 0);  // known to be uniform so
    if (team == 0) {
#if TANDEM_ARCH == 90
      asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
#endif
      multiply_chunks();
    } else if (team == 1) {
      convolve_chunks();
    } else {
#if TANDEM_ARCH == 90
      asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
      fetch_chunks();
#endif
    }
  }
};

__global__ void __launch_bounds__(kTeams* kTeam, 1)
    scan_chunks_kernel(const __grid_constant__ GatedDeltaParams p,
                       const __grid_constant__ ChunkScratch scratch) {
  extern __shared__ __align__(1024) char memory[];
  invalidate_l1();
  const int entry = p.decodes + blockIdx.y;
  const RowSpan span = p.span(entry);
  if (!runs_in_chunks(p, entry, span)) return wait_for_prior_kernels();
  Scan{p, scratch, *reinterpret_cast<Shared*>(memory), span}.run();
}

constexpr int kNormThreads = 256;

// In place, with a thread for each vec. It also passes over the prompts' tokens that were in no
// chunk, whose outputs the next kernel writes.
__global__ void gated_norm_kernel(const __grid_constant__ GatedDeltaParams p) {
  invalidate_l1();
  const int token = p.state.step.offsets[p.decodes] + blockIdx.x;
  const int index = blockIdx.y * kNormThreads + threadIdx.x, vecs = p.value_heads * kHeadVecs;
  const bool is_real = token < p.state.step.offsets[p.entries] && index < vecs;
  const F32x8 weight = reinterpret_cast<const F32x8*>(p.norm)[index % kHeadVecs];
  wait_for_prior_kernels();
  Bf16x8* out = as_vecs(p.out) + int64_t{token} * vecs + index;
  Bf16x8 x{}, z{};
  if (is_real) x = *out, z = projected_vecs(p, token, 0, 3)[index];
  float squares = 0;
  for (const Bf16 value : x.at) squares += to_float(value) * to_float(value);
  const float scale = rsqrtf(warp_sum<kHeadVecs>(squares) / kHeadSize + p.eps);
  F32x8 y;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    y.at[i] = swiglu_of(to_float(z.at[i]), to_float(x.at[i]) * scale * weight.at[i]);
  }
  if (is_real) *out = round_vec(y);
}

}  // namespace

void gated_delta_chunks(const GatedDeltaParams& p) {
  prepare_delta_chunks(p);
  const dim3 halves(2 * p.value_heads, p.entries - p.decodes);
  launch_with_large_smem<scan_chunks_kernel, sizeof(Shared)>(halves, kTeams * kTeam, p,
                                                             ChunkScratch(p));
  const dim3 vecs(p.tokens, ceil_div(p.value_heads * kHeadVecs, kNormThreads));
  launch(gated_norm_kernel, vecs, kNormThreads, p);
}

}  // namespace tandem
