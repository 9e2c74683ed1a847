// Prepares the inputs of quant_gemm in its scratch: in the order of the columns, and in FP8.
#include <cuda_fp8.h>

#include "../fp8.h"
#include "quant_gemm_tiles.cuh"

namespace tandem {
namespace {

constexpr int kReorderThreads = 256, kMaxThreads = 1024;
// In a block. With one each, starting the blocks would take longer than their work.
constexpr int kShortRows = 4;

int64_t reordered_bytes(int columns, int64_t rows) {
  return (rows * columns * sizeof(Bf16) + 127) / 128 * 128;
}

// A block makes the input for one row of the output.
__global__ void reorder_kernel(const QuantGemmParams p, Bf16x8* out) {
  wait_for_prior_kernels();
  const TokenTile tile = find_tile<1>(p, blockIdx.x);
  if (tile.end == 0) return;
  const int64_t row = p.row(tile.matrix, tile.first), vecs = p.weights.columns / 8;
  const Bf16* x = p.input(row);
  const int4* order = reinterpret_cast<const int4*>(p.input_order) + 2 * tile.matrix * vecs;
  const auto at = [&](int input) { return input < 0 ? Bf16{} : x[input]; };
  for (int i = threadIdx.x; i < vecs; i += kReorderThreads) {
    const int4 a = order[2 * i], b = order[2 * i + 1];
    out[row * vecs + i] = {at(a.x), at(a.y), at(a.z), at(a.w), at(b.x), at(b.y), at(b.z), at(b.w)};
  }
}

// Sixteen inputs, which are one thread's at a time.
struct Step16 {
  Bf16x8 halves[2];

  __device__ float operator[](int i) const { return to_float(halves[i / 8].at[i % 8]); }

  __device__ uint4 to_fp8(float factor) const {
    uint32_t words[4] = {};
#pragma unroll
    for (int place = 0; place < 16; place += 2) {
      const float2 pair{(*this)[fp8_input_order(place)] * factor,
                        (*this)[fp8_input_order(place + 1)] * factor};
      words[place / 4] |= uint32_t{__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)}
                          << place % 4 * 8;
    }
    return {words[0], words[1], words[2], words[3]};
  }
};

// The largest of the first values in this lane of all warps, and the sum of the block's second
// values in a fixed order.
__device__ float2 block_reduce(float largest, float sum) {
  __shared__ float maxima[kMaxThreads], sums[kMaxThreads / 32];
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  maxima[threadIdx.x] = largest, sum = warp_sum(sum);
  if (lane == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
#pragma unroll 2
  for (int warp = 0; warp < warps; ++warp) largest = fmaxf(largest, maxima[32 * warp + lane]);
  return {largest, warp_sum(lane < warps ? sums[lane] : 0)};
}

// A few inputs are far larger than the rest, and their rounding is most of the error. Each lane has
// the largest of its share, and tries one scale on those of all lanes. With the result a NaN stays
// one, and an infinity becomes one.
__device__ float choose_scale(float own_largest) {
  const float largest = warp_max(own_largest);
  if (largest == INFINITY) return INFINITY;
  const float least = fp8_scale(largest), step = 1 + threadIdx.x % 32 / 32.f, factor = 1 / step;
  own_largest /= least;
  float squares = 0;
#pragma unroll 8
  for (int lane = 0; lane < 32; ++lane) {
    const float x = __shfl_sync(kFullWarp, own_largest, lane);
    const float rounded = __uint_as_float(__float_as_uint(x * factor) + 0x80000 & 0xfff00000);
    const float error = fmaf(rounded, step, -x);
    squares = fmaf(error, error, squares);
  }
  const unsigned rank = __float_as_uint(squares) & ~31 | threadIdx.x % 32;
  return least * (1 + __reduce_min_sync(kFullWarp, rank) % 32 / 32.f);
}

// Memory is idle while a GEMM's inputs are rounded, so the rounding fetches some of its weights to
// the L2 cache. They are evenly spread, and so shorten the work of all the GEMM's blocks alike.
class WeightPrefetch {
 public:
  WeightPrefetch() = default;
  WeightPrefetch(const QuantWeights& weights, int blocks) : data_(weights.data) {
    const int all = weights.count * weights.stride / kPieceBytes;
    stride_ = ceil_div(all, std::min(kMaxPieces, kPiecesPerBlock * blocks)) | 1,
    pieces_ = all / stride_;
  }

  __device__ void start() const {
#if TANDEM_ARCH == 90
#pragma unroll 1
    for (int i = blockIdx.x; threadIdx.x == 0 && i < pieces_; i += gridDim.x) {
      const char* piece = data_ + int64_t{i} * stride_ * kPieceBytes;
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(piece), "n"(kPieceBytes));
    }
#endif
  }

 private:
  static constexpr int kPieceBytes = 4096, kMaxPieces = 2560, kPiecesPerBlock = 20;

  const char* data_ = nullptr;
  int pieces_ = 0, stride_ = 0;  // an odd stride does not meet the same stages of every strip
};

struct Rounding {
  const Bf16x8* x;  // [rows, vecs]
  uint4* out;       // [rows, steps]
  float* scales;
  int vecs, steps;
  WeightPrefetch prefetch;

  Rounding(const Bf16* x, int columns, char* codes, float* scales)
      : x(as_vecs(x)),
        out(reinterpret_cast<uint4*>(codes)),
        scales(scales),
        vecs(columns / 8),
        steps(fp8_row_bytes(columns) / 16) {}

  bool is_short() const { return steps <= 64; }
  int blocks(int rows) const { return is_short() ? ceil_div(rows, kShortRows) : rows; }
  int threads() const {
    return is_short() ? 32 * kShortRows : std::min(kMaxThreads, ceil_div(steps, 64) * 32);
  }
};

// A block takes a row, or a warp does if it is short. A thread's first two steps stay in registers,
// and it reads any others twice.
template <bool IsShort>
__device__ void round_row(const Rounding& r, int64_t row) {
  const int vecs = r.vecs, steps = r.steps;
  const int threads = IsShort ? 32 : blockDim.x, first = IsShort ? threadIdx.x % 32 : threadIdx.x;
  const auto load = [&](int step) {
    const auto vec = [&](int i) { return i < vecs ? r.x[row * vecs + i] : Bf16x8{}; };
    return Step16{{vec(2 * step), vec(2 * step + 1)}};
  };
  float largest = 0;
  const auto include = [&](const Step16& own) {
#pragma unroll
    for (int i = 0; i < 16; ++i) largest = fmaxf(largest, fabsf(own[i]));
  };
  const int second = first + threads;
  const Step16 kept[] = {load(first), load(second)};
  include(kept[0]), include(kept[1]);
#pragma unroll 1
  for (int step = second + threads; step < steps; step += threads) include(load(step));

  const float scale = choose_scale(IsShort ? largest : block_reduce(largest, 0).x),
              factor = 1 / scale;
  if (first == 0) r.scales[row] = scale;
  uint4* out = r.out + row * steps;
  if (first < steps) out[first] = kept[0].to_fp8(factor);
  if (second < steps) out[second] = kept[1].to_fp8(factor);
#pragma unroll 1
  for (int step = second + threads; step < steps; step += threads) {
    out[step] = load(step).to_fp8(factor);
  }
}

template <bool IsShort>
__device__ int own_row() {
  return IsShort ? blockIdx.x * kShortRows + threadIdx.x / 32 : blockIdx.x;
}

template <bool IsShort>
__global__ void __launch_bounds__(kMaxThreads) round_to_fp8_kernel(const Rounding r, int rows) {
  r.prefetch.start();
  wait_for_prior_kernels();
  if (own_row<IsShort>() < rows) round_row<IsShort>(r, own_row<IsShort>());
}

void round_rows(const Rounding& r, int rows) {
  launch(r.is_short() ? round_to_fp8_kernel<true> : round_to_fp8_kernel<false>, r.blocks(rows),
         r.threads(), r, rows);
}

// Only the rows in the experts' lists. The grid is for as many as there usually are.
template <bool IsShort>
__global__ void __launch_bounds__(kMaxThreads)
    round_listed_kernel(const Rounding r, const __grid_constant__ QuantGemmParams p) {
  p.expert_rows.is_reused ? invalidate_l1() : wait_for_prior_kernels();
  r.prefetch.start();
  for (int index = own_row<IsShort>();; index += gridDim.x * (IsShort ? kShortRows : 1)) {
    const TokenTile tile = find_tile<1>(p, index);
    const int row = tile.end ? p.row(tile.matrix, tile.first) : -1;
    wait_for_prior_kernels();
    if (row < 0) return;
    round_row<IsShort>(r, row);
    if (!IsShort) __syncthreads();  // before the next block_reduce
  }
}

// Adds a step of the delta to x, after the delta's own norm.
__device__ void add_normed(const ResidualNorm& norm, const Step16& delta, int vecs, F32x8 (&x)[2]) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) squares += delta[i] * delta[i];
  const float scale = rsqrtf(block_reduce(0, squares).y / (8 * vecs) + norm.eps);
  __syncthreads();  // before the next block_reduce
  const float scalar = norm.scalar ? to_float(*norm.scalar) : 1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Bf16x8 weights = as_vecs(norm.delta_weight)[min(2 * threadIdx.x + half, vecs - 1)];
    for (int j = 0; j < 8; ++j) {
      const float weight = to_float(weights.at[j]) + norm.offset;
      x[half].at[j] = fmaf(delta[8 * half + j] * scale, weight, x[half].at[j]) * scalar;
    }
  }
}

// RMSNorm and then the same. A block takes a row, and a thread one step.
template <bool NormsDelta>
__global__ void __launch_bounds__(kMaxThreads)
    norm_to_fp8_kernel(const ResidualNorm norm, int vecs, uint4* out, int steps, float* scales) {
  Bf16x8 weights[2] = {};
  const auto exists = [&](int half) { return 2 * threadIdx.x + half < vecs; };
  const auto load_weights = [&] {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (exists(half)) weights[half] = as_vecs(norm.weight)[2 * threadIdx.x + half];
    }
  };
  if (!NormsDelta) load_weights();  // or else there are too few registers to hold them so long
  wait_for_prior_kernels();
  const int64_t row = blockIdx.x, first = row * vecs + 2 * threadIdx.x;
  F32x8 x[2] = {};
  Bf16x8 delta[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (exists(half)) x[half] = as_vecs(norm.residual)[first + half];
    if (exists(half) && norm.delta) delta[half] = as_vecs(norm.delta)[first + half];
  }
  if (NormsDelta) add_normed(norm, {{delta[0], delta[1]}}, vecs, x), load_weights();
  float largest = 0, squares = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    for (int j = 0; !NormsDelta && j < 8; ++j) x[half].at[j] += to_float(delta[half].at[j]);
    if (exists(half) && norm.delta) as_vecs(norm.residual)[first + half] = x[half];
    for (int j = 0; j < 8; ++j) {
      squares += x[half].at[j] * x[half].at[j];
      x[half].at[j] *= to_float(weights[half].at[j]) + norm.offset;
      largest = fmaxf(largest, fabsf(x[half].at[j]));
    }
  }
  const float2 all = block_reduce(largest, squares);
  const float inverse_rms = rsqrtf(all.y / (8 * vecs) + norm.eps);
  const float scale = choose_scale(to_float(to_act(all.x * inverse_rms)));
  Step16 normed;
#pragma unroll
  for (int i = 0; i < 16; ++i)
    normed.halves[i / 8].at[i % 8] = to_act(x[i / 8].at[i % 8] * inverse_rms);
  if (threadIdx.x == 0) scales[row] = scale;
  if (threadIdx.x < steps) out[row * steps + threadIdx.x] = normed.to_fp8(1 / scale);
}

}  // namespace

bool has_fp8_inputs() { return TANDEM_ARCH >= 89; }

int64_t quant_scratch_bytes(const MatrixShape& shape, bool is_reordered, int input_rows,
                            int output_rows) {
  const int64_t rows = is_reordered ? output_rows : input_rows;
  const bool is_fp8 = shape.format.element == Element::kFp8 && has_fp8_inputs();
  return (is_reordered ? reordered_bytes(shape.columns, rows) : 0) +
         (is_fp8 ? rows * (fp8_row_bytes(shape.columns) + sizeof(float)) : 0);
}

void round_to_fp8(const Bf16* x, int rows, int columns, char* codes, float* scales) {
  require_multiple_of_8(columns);
  round_rows({x, columns, codes, scales}, rows);
}

Gemm prepare_inputs(const QuantGemmParams& p, const ResidualNorm* norm, bool to_fp8) {
  const int columns = p.weights.columns, output_rows = p.tokens * p.per_token;
  const int row_bytes = to_fp8 ? fp8_row_bytes(columns) : 2 * columns;
  Gemm g{p, WeightLayout(p.weights), row_bytes, to_fp8 || p.input_order ? row_bytes : 2 * p.width,
         1};
  g.per_input = Divisor(p.input_order ? 1 : p.rows_per_input);
  if (p.input_scales) return g;
  char* spare = p.scratch;
  const bool fuses_norm = norm && to_fp8 && !p.input_order && columns <= 16 * kMaxThreads;
  if (norm && !fuses_norm) write_normed_inputs(*norm, p);
  if (p.input_order) {
    launch(reorder_kernel, output_rows, kReorderThreads, p, reinterpret_cast<Bf16x8*>(spare));
    g.x = reinterpret_cast<const Bf16*>(spare), g.rows_per_input = 1;
    spare += reordered_bytes(columns, output_rows);
  }
  if (to_fp8) {
    const int rows = output_rows / g.rows_per_input, steps = g.row_bytes / 16;
    float* scales = reinterpret_cast<float*>(spare + int64_t{rows} * g.row_bytes);
    uint4* out = reinterpret_cast<uint4*>(spare);
    Rounding r(g.x, columns, spare, scales);
    // With fewer tokens the rounding is too short, and with more the GEMM does not wait for memory.
    const int tokens = tokens_per_matrix(p);
    if (64 < tokens && tokens <= 128 && !is_on_side_stream())
      r.prefetch = WeightPrefetch(p.weights, r.blocks(rows));
    if (fuses_norm) {
      launch(norm->delta_weight ? norm_to_fp8_kernel<true> : norm_to_fp8_kernel<false>, rows,
             ceil_div(steps, 32) * 32, *norm, columns / 8, out, steps, scales);
    } else if (g.has_foreign_rows() && g.rows_per_input == 1) {
      const int usual = std::min(rows, tokens_per_matrix(p) * p.weights.count);
      launch(r.is_short() ? round_listed_kernel<true> : round_listed_kernel<false>, r.blocks(usual),
             r.threads(), r, p);
    } else {
      round_rows(r, rows);
    }
    g.x = reinterpret_cast<const Bf16*>(spare), g.input_scales = scales;
  }
  return g;
}

}  // namespace tandem
