// What the two kernels of the gated delta rule's chunked form share.
//
// For the 64 tokens of a chunk, with g the running sum of their decays' logarithms, the deltas are
//   U = T (V - e^g K S^T),   where T = (I + L)^-1 diag(beta),   L_ij = beta_i e^(g_i - g_j) k_i.k_j
// below the diagonal. The outputs are e^g Q S^T + P U, where P_ij = e^(g_i - g_j) q_i.k_j on and
// below it. T and P do not depend on S, so one kernel prepares them for all chunks at once, and
// another carries S through the chunks.
//
// No entry of L, T or P exceeds 1, so they and their products use the finer steps of float16. In
// bfloat16, T's rounding adds up over a run of equal keys to a tenth of the output.
//
// Chunks start at multiples of 64 in their row. So snapshots fall between them, and have nothing
// of a later token that overflows.
#pragma once

#include <cuda_fp16.h>

#include "gated_delta.cuh"

namespace tandem {

constexpr int kChunk = 64, kChunkVecs = kChunk / 8;
static_assert(kSnapshotInterval % kChunk == 0);

HOST_DEVICE int count_chunks(const RowSpan& span) {
  return ceil_div(span.settled, kChunk) - span.begin / kChunk;
}

HOST_DEVICE int chunk_start(const RowSpan& span, int chunk) {
  return (span.begin / kChunk + chunk) * kChunk;
}

HOST_DEVICE bool is_in_chunks(const RowSpan& span, int position) {
  return span.begin <= position && position < span.settled;
}

// The scratch memory, by packed token.
struct ChunkScratch {
  Bf16x8* unit_vectors;  // [tokens, key_heads, 2, kHeadVecs]: q and k
  Bf16x8* triangles;     // [tokens, value_heads, 2, kChunkVecs]: its rows of T and P, in float16
  float* decays;  // [value_heads, 2, tokens]: from the chunk's start to it, and from it to the end

  explicit ChunkScratch(const GatedDeltaParams& p)
      : unit_vectors(reinterpret_cast<Bf16x8*>(p.scratch)),
        triangles(unit_vectors + int64_t{p.tokens} * p.key_heads * 2 * kHeadVecs),
        decays(reinterpret_cast<float*>(triangles +
                                        int64_t{p.tokens} * p.value_heads * 2 * kChunkVecs)) {}
};

void prepare_delta_chunks(const GatedDeltaParams& p);

// Without the care that a division takes of huge divisors.
__device__ inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The convolution of eight channels over a thread's `Tokens` consecutive positions.
template <int Tokens>
struct ConvolutionRun {
  Bf16x8 taps[kTaps];  // channel by channel
  uint4 inputs[Tokens + kTaps - 1];

  __device__ static uint4 as_bits(const Bf16x8& x) { return reinterpret_cast<const uint4&>(x); }

  __device__ void load_taps(const GatedDeltaParams& p, int head, int part, int vec) {
    const Bf16x8* from = as_vecs(p.conv + p.column(head, part) * kTaps) + vec * kTaps;
#pragma unroll
    for (int i = 0; i < kTaps; ++i) taps[i] = from[i];
  }

  // `projected` is the vec of the span's first token. `history` is that of the earliest position
  // before it that counts, and those of the later ones follow at `history_stride`.
  __device__ void load(const RowSpan& span, int first, const Bf16x8* projected, int stride,
                       const Bf16x8* history, int history_stride) {
    const int earliest = first - (kTaps - 1) - span.begin;
    const Bf16x8* from = projected + int64_t{earliest} * stride;
    if (earliest >= 0 && first + Tokens <= span.settled) {
#pragma unroll
      for (int i = 0; i < Tokens + kTaps - 1; ++i) inputs[i] = as_bits(from[i * stride]);
      return;
    }
#pragma unroll
    for (int i = 0; i < Tokens + kTaps - 1; ++i) {
      const int index = earliest + i;
      const Bf16x8* source =
          index < 0 ? history + (index + kTaps - 1) * history_stride : from + i * stride;
      inputs[i] = -kTaps < index && span.begin + index < span.settled ? as_bits(*source) : uint4{};
    }
  }

  __device__ F32x8 output(int token) const {
    F32x8 x;
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const Bf16 input = reinterpret_cast<const Bf16x8&>(inputs[token + tap]).at[c];
        sum += to_float(input) * to_float(taps[c / 2].at[c % 2 * kTaps + tap]);
      }
      x.at[c] = sum * fast_reciprocal(1 + fast_exp2(-1.44269504f * sum));
    }
    return x;
  }
};

// A vec of the history before a span. `back` counts from its earliest position.
__device__ inline Bf16x8 read_history(const GatedDeltaParams& p, const RowSpan& span, int head,
                                      int back, int part, int vec) {
  const int position = span.begin - (kTaps - 1) + back;
  if (position < 0) return {};
  return *reinterpret_cast<const Bf16x8*>(
      p.state_at(span.row, 0, head, history_offset(p, position, part, vec)));
}

__device__ inline Bf16x8 round_vec(const F32x8& x, float scale = 1) {
  const auto pair = [&](int i) { return pack_bf16x2(x.at[i] * scale, x.at[i + 1] * scale); };
  const uint4 bits = {pair(0), pair(2), pair(4), pair(6)};
  return reinterpret_cast<const Bf16x8&>(bits);
}

__device__ inline uint32_t pack_half2(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// `mma` of float16, or else of bfloat16.
template <bool IsHalf>
__device__ inline void mma_of(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (IsHalf) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    mma(c, a, b0, b1);
  }
}

// Transposes a warp's 8x8 matrix of 16-bit values.
__device__ inline uint32_t movmatrix(uint32_t x) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x));
  return x;
}

}  // namespace tandem
