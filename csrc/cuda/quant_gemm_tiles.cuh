// What the kernels of quant_gemm share: how its rows are cut into tiles, and how sums are written.
#pragma once

#include <algorithm>

#include "quant_gemm_layout.cuh"
#include "tiles.cuh"

namespace tandem {

// Divides in two instructions, not twenty. The product of the two numbers must be below 2^31.
struct Divisor {
  unsigned reciprocal = 1u << 31;

  Divisor() = default;
  explicit Divisor(int divisor) : reciprocal(((1u << 31) + divisor - 1) / divisor) {}
  friend __device__ int operator/(int x, Divisor by) { return __umulhi(2 * x, by.reciprocal); }
};

// A GEMM whose inputs are ready: in the order of the columns, and in bfloat16 or FP8.
struct Gemm : QuantGemmParams {
  WeightLayout layout;
  int row_bytes, row_stride;  // of x, both in bytes
  // Split-K: several blocks share a sum where there would be too few to fill the GPU.
  int splits;
  float* partials;    // [splits, rows of the output, rows of the weights], if there are several
  Divisor per_input;  // `rows_per_input`

  // Unless the routing is new, the weights can start to come in while earlier kernels still run.
  __device__ void wait_for_routing() const {
    if (!expert_rows.counts) return;
    expert_rows.is_reused ? __threadfence() : wait_before_next_kernel();  // either clears L1
  }
  __device__ const char* input_bytes(int row) const {
    return reinterpret_cast<const char*>(x) + int64_t{row / per_input} * row_stride;
  }
  __device__ const char* matrix(int index) const { return weights.data + index * weights.stride; }
  __device__ const float4& row_scales(int index, int output) const {
    return reinterpret_cast<const float4*>(matrix(index) + layout.row_scales)[output / 4];
  }
  __device__ float4& partial(int split, int row, int output) const {
    const int64_t at = (int64_t{split} * tokens * per_token + row) * weights.rows + output;
    return *reinterpret_cast<float4*>(partials + at);
  }
};

// Makes the inputs if there is a `norm`. Reorders them, and rounds them if asked, into the scratch.
Gemm prepare_inputs(const QuantGemmParams& p, const ResidualNorm* norm, bool to_fp8);
// Adds up the partials, if there are any.
void reduce_splits(const Gemm& g);
void skinny_quant_gemm(const Gemm& g);
void quant_gemm_hopper(const Gemm& g, Workspace workspace);

// The host does not know the routing, so this is an upper bound.
inline int count_tiles(const QuantGemmParams& p, int tokens) {
  const int rows = p.tokens * p.per_token, matrices = p.weights.count;
  const int each_in_full = matrices * ceil_div(p.tokens, tokens);
  return std::min({rows, each_in_full, (rows + matrices * (tokens - 1)) / tokens});
}

// If tokens are routed, this allows for random imbalance, not for hot experts.
inline int tokens_per_matrix(const QuantGemmParams& p) {
  const int rows = p.tokens * p.per_token;
  if (!p.has_foreign_rows()) return std::min(p.tokens, ceil_div(3 * rows, 2 * p.weights.count));
  // A rank's few experts have many rows each, so half as many again would often be a second tile.
  const float mean = 1.f * rows / p.expert_rows.experts;
  return std::min<int>(p.tokens, ceilf(mean + fminf(mean / 2, 2.5f * sqrtf(mean))));
}

inline int max_splits(const QuantGemmParams& p, Workspace workspace) {
  if (workspace.deterministic || p.expert_rows.counts) return 1;
  const int room = workspace.bytes / (sizeof(float) * p.tokens * p.per_token * p.weights.rows);
  return std::max(1, std::min(p.weights.columns / 512, room));
}

// The tokens [first, end) of those that go to a matrix.
struct TokenTile {
  int matrix, first, end;
};

// The sum over this lane and the lower ones.
__device__ inline int warp_prefix_sum(int x) {
  for (int step = 1; step < 32; step *= 2) {
    const int lower = __shfl_up_sync(kFullWarp, x, step);
    x += threadIdx.x % 32 >= step ? lower : 0;
  }
  return x;
}

// Tiles are numbered by matrix, from the `first` on. Those beyond the last are empty. A whole warp
// must call it.
template <int Tokens>
__device__ TokenTile find_tile(const QuantGemmParams& p, int index, int first = 0) {
  const auto tile = [](int matrix, int own, int size) {
    return TokenTile{matrix, own * Tokens, min(size, (own + 1) * Tokens)};
  };
  if (!p.expert_rows.counts) {
    const int each = ceil_div(p.tokens, Tokens);
    return index < each * p.weights.count ? tile(index / each, index % each, p.tokens)
                                          : TokenTile{};
  }
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (; first < p.weights.count; first += 32) {
    const int size = first + lane < p.weights.count ? p.expert_rows.counts[first + lane] : 0;
    const int end = warp_prefix_sum(ceil_div(size, Tokens));
    if (const int holder = __ffs(__ballot_sync(kFullWarp, index < end)) - 1; holder >= 0) {
      const int own = __shfl_sync(kFullWarp, index - end + ceil_div(size, Tokens), holder);
      return tile(first + holder, own, __shfl_sync(kFullWarp, size, holder));
    }
    index -= __shfl_sync(kFullWarp, end, 31);
  }
  return {};
}

// A faster `find_tile` among hundreds of experts. Each lane counts the tiles of a run of them, once
// and all at the same time, and a search starts at the right run. The routing must be complete.
template <int Tokens>
class TileFinder {
 public:
  __device__ explicit TileFinder(const QuantGemmParams& p) : p_(p) {
    if (!run()) return;
    const int first = threadIdx.x % 32 * run(), end = min(first + run(), p.weights.count);
#pragma unroll 2
    for (int matrix = first; matrix < end; matrix += 4) {
      const int4 sizes = *reinterpret_cast<const int4*>(p.expert_rows.counts + matrix);
      for (const int size : {sizes.x, sizes.y, sizes.z, sizes.w}) end_ += ceil_div(size, Tokens);
    }
    end_ = warp_prefix_sum(end_);
  }

  __device__ TokenTile operator()(int index) const {
    int runs_before = 0;
    if (run()) {
      runs_before = __popc(__ballot_sync(kFullWarp, end_ <= index));
      const int tiles_before = __shfl_sync(kFullWarp, end_, runs_before - 1);
      index -= runs_before ? tiles_before : 0;
    }
    return find_tile<Tokens>(p_, index, runs_before * run());
  }

  // Of routed tokens.
  __device__ int count() const {
    if (run()) return __shfl_sync(kFullWarp, end_, 31);
    int tiles = 0;
#pragma unroll 1
    for (int matrix = threadIdx.x % 32; matrix < p_.weights.count; matrix += 32)
      tiles += ceil_div(p_.expert_rows.counts[matrix], Tokens);
    return __reduce_add_sync(kFullWarp, tiles);
  }

 private:
  // The experts of a lane, or 0 for a plain search.
  __device__ int run() const {
    const int count = p_.weights.count;
    return p_.expert_rows.counts && count > 64 && count % 4 == 0 ? ceil_div(count, 128) * 4 : 0;
  }

  const QuantGemmParams& p_;
  int end_ = 0;  // of the tiles of the lane's run
};

// A warp's sums for a strip: [half, 8 tokens], as `mma` has them.
template <int Tokens>
using Sums = float[2][Tokens / 8][4];

// A lane's four rows for its token `i`: it has two of every eight.
template <int Tokens>
__device__ float4 four_sums(const Sums<Tokens>& sums, int i) {
  const float (&low)[4] = sums[0][i / 2], (&high)[4] = sums[1][i / 2];
  return {low[i % 2], low[i % 2 + 2], high[i % 2], high[i % 2 + 2]};
}

__device__ inline float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}
__device__ inline float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

// Stores without a branch, so that the compiler can overlap the work for one with that for the
// next.
#define TANDEM_STORE(type, registers, ...)                                                    \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." type " [%1], " registers \
               "; }" ::"r"(int{is_wanted}),                                                   \
               "l"(target), __VA_ARGS__)

__device__ inline void store_if(bool is_wanted, void* target, uint32_t x) {
  TANDEM_STORE("b32", "%2", "r"(x));
}
__device__ inline void store_if(bool is_wanted, void* target, uint2 x) {
  TANDEM_STORE("v2.b32", "{%2, %3}", "r"(x.x), "r"(x.y));
}
__device__ inline void store_if(bool is_wanted, void* target, float4 x) {
  TANDEM_STORE("v4.f32", "{%2, %3, %4, %5}", "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w));
}

// Finishes and writes the sums of four stored rows of the weights, from `output` on.
class OutputWriter {
 public:
  __device__ OutputWriter(const Gemm& g, int matrix, int output) : g_(g), output_(output) {
    const Bf16* bias = g.bias_of(matrix);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool has_bias = g.bias && output < g.weights.rows;
      bias_[i] = has_bias ? to_float(bias[plain_row(g.weights, output + i)]) : -0.f;
    }
  }

  // A negative row is not written.
  __device__ void write(int row, float4 sums) const {
    if (!g_.weights.is_gated) return write_plain(row, sums);
    g_.activation.is_swiglu() ? write_gated<true>(row, sums) : write_gated<false>(row, sums);
  }

  __device__ void write_plain(int row, float4 sums) const {
    store_if(exists(row), g_.out + output_ + int64_t{row} * g_.weights.rows, rounded(sums));
  }

  template <bool IsSwiglu>
  __device__ void write_gated(int row, float4 sums) const {
    const uint2 pairs = rounded(sums);
    const auto product = [&](uint32_t pair) {
      const float gate = __uint_as_float(pair << 16), up = __uint_as_float(pair & 0xffff0000);
      return IsSwiglu ? swiglu_of(gate, up) : gated(g_.activation, gate, up);
    };
    store_if(exists(row), g_.out + output_ / 2 + int64_t{row} * (g_.weights.rows >> 1),
             pack_bf16x2(product(pairs.x), product(pairs.y)));
  }

  __device__ void write_partial(int split, int row, float4 sums) const {
    store_if(exists(row), &g_.partial(split, row, output_), sums);
  }

 private:
  __device__ bool exists(int row) const { return row >= 0 && output_ < g_.weights.rows; }
  __device__ uint2 rounded(float4 sums) const {
    return {pack_bf16x2(__fadd_rn(sums.x, bias_[0]), __fadd_rn(sums.y, bias_[1])),
            pack_bf16x2(__fadd_rn(sums.z, bias_[2]), __fadd_rn(sums.w, bias_[3]))};
  }

  const Gemm& g_;
  int output_;
  float bias_[4];
};

// Scales a warp's sums and writes them. `load` must come first.
template <int Tokens, bool Fp8Inputs>
class Epilogue {
 public:
  __device__ Epilogue(const Gemm& g, int strip)
      : g_(g), output_(strip * kStripRows + threadIdx.x % 32 / 4 * 4) {}

  // For a caller that has no registers to `load` early.
  __device__ void prefetch(TokenTile tile) const { prefetch_to_l2(&row_scales(tile)); }

  __device__ void load(TokenTile tile) {
    matrix_ = tile.matrix;
    scales_ = row_scales(tile);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int token = tile.first + 32 * i + threadIdx.x % 32;
      rows_[i] = token < tile.end ? g_.row(tile.matrix, token) : -1;
      if (Fp8Inputs) input_scales_[i] = g_.input_scales[max(rows_[i], 0) / g_.per_input];
    }
  }

  __device__ void operator()(const Sums<Tokens>& sums, int split) const {
    const OutputWriter writer(g_, matrix_, output_);
    if (g_.splits > 1) {
      for_each(sums, [&](int row, float4 four) { writer.write_partial(split, row, four); });
    } else if (g_.weights.is_gated && g_.activation.is_swiglu()) {
      for_each(sums, [&](int row, float4 four) { writer.write_gated<true>(row, four); });
    } else if (g_.weights.is_gated) {
      for_each(sums, [&](int row, float4 four) { writer.write_gated<false>(row, four); });
    } else {
      for_each(sums, [&](int row, float4 four) { writer.write_plain(row, four); });
    }
  }

  // Calls write(row, four sums) for each of the lane's tokens.
  template <class Write>
  __device__ void for_each(const Sums<Tokens>& sums, Write write) const {
#pragma unroll
    for (int i = 0; i < Tokens / 8 * 2; ++i) {
      const int holder = i / 2 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const int row = __shfl_sync(kFullWarp, rows_[i / 8], holder);
      const float scale = Fp8Inputs ? __shfl_sync(kFullWarp, input_scales_[i / 8], holder) : 1;
      write(row, four_sums<Tokens>(sums, i) * scales_ * float4{scale, scale, scale, scale});
    }
  }

 private:
  static constexpr int kEach = (Tokens + 31) / 32;  // tokens that a lane looks up

  __device__ const float4& row_scales(TokenTile tile) const {
    return g_.row_scales(tile.matrix, min(output_, g_.weights.rows - 4));
  }

  const Gemm& g_;
  int matrix_, output_;
  float4 scales_;
  int rows_[kEach];
  float input_scales_[kEach];
};

}  // namespace tandem
