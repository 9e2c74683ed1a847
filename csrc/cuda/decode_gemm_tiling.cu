// The rules and costs were fitted on an H100, to whole layers of five models of 0.6B to 14B.
#if TANDEM_ARCH == 90
#include "decode_gemm_tiling.cuh"

#include <array>

#include "launch.cuh"

namespace tandem::decode_gemm {
namespace {

constexpr int kHalfSmKib = 109;  // two such blocks fit on an SM, or one and the next kernel's

__global__ void whole_sm_kernel() {}

// The blocks that run at once with an SM each. A cluster stays within one GPC, so some SMs are
// left.
int usable_sms(int cluster) {
  static const auto counts = [] {
    std::array<int, kMaxCluster + 1> counts{};
    allow_large_smem<whole_sm_kernel, kMaxSharedBytes>();
    for (unsigned size = 1; size <= kMaxCluster; ++size) {
      cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
      attribute.val.clusterDim = {size, 1, 1};
      const cudaLaunchConfig_t config{size, 32, kMaxSharedBytes, nullptr, &attribute, 1};
      check(cudaOccupancyMaxActiveClusters(&counts[size], whole_sm_kernel, &config));
      counts[size] = std::max(counts[size], 1) * size;
    }
    return counts;
  }();
  return counts[cluster];
}

// A way to divide the matmul, whose blocks have so many rows and tokens.
struct Division {
  const Problem& p;
  int rows, tokens, splits, slices = 1;

  int cluster() const { return splits * slices * (p.span ? p.spans : 1); }
  int own_rows() const { return rows / slices; }
  int blocks() const {
    return ceil_div(p.rows, rows) * ceil_div(p.tokens, tokens) * splits * slices;
  }
  int blocks_per_sm() const { return ceil_div(blocks(), usable_sms(cluster())); }
  int depth() const {
    int depth = tokens <= (splits > 1 ? 16 : 32) ? 4 : tokens <= 96 ? 2 : 1;
    while (depth > 1 && fitting_stages(depth) < (tokens <= 64 ? 2 : 3)) depth /= 2;
    return depth;
  }
  int fitting_stages(int depth) const {
    return (shared_kib() << 10) / (depth * (own_rows() + tokens) * kDepth * 2);
  }
  int steps() const { return ceil_div(p.columns, kDepth * depth()); }

  int shared_kib() const {
    constexpr int kWhole = 216, kMost = 150;
    if (tokens > 64) return blocks_per_sm() == 1 || rows == kMaxRows ? kWhole : kHalfSmKib;
    // Memory is faster for a few deep streams than for twice as many.
    if (tokens <= 32 && blocks_per_sm() > 2) return kWhole;
    if (blocks_per_sm() > 1) return kHalfSmKib;
    return slices > 1 && p.spans == 1 ? kWhole : kMost;
  }

  Tiling tiling() const {
    const int stages = std::min({ceil_div(steps(), splits), fitting_stages(depth()), kMaxStages});
    return {p.span ? p.span : rows / p.spans, tokens, splits, slices, stages, depth()};
  }

  // With many tokens, the limit is how fast an SM takes in its operands. The epilogue follows.
  float microseconds() const {
    const float bytes = 2.f * p.columns / splits * (own_rows() + tokens),
                sums = own_rows() * tokens;
    const float streaming = bytes / (own_rows() == kMaxRows ? 80e3f : 77e3f);
    return blocks_per_sm() * (streaming + sums / 16384 * (cluster() > 1 ? 2.4f : 1.4f)) +
           (slices > 1);
  }
};

bool can_slice(const Problem& p) { return p.spans == 1 || p.span; }  // a block has one span

int tile_tokens(int tokens) {
  return *std::lower_bound(std::begin(kTileTokens), std::end(kTileTokens), tokens);
}

// Narrow blocks, and the fewest splits that keep memory busy. A small matrix is fetched whole while
// earlier kernels run, and then more SMs are sooner done with it.
std::optional<Tiling> tile_few_tokens(const Problem& p) {
  Division d{p, p.span ? p.span : 64, tile_tokens(p.tokens), 1};
  const bool is_small = !p.span && d.tokens <= 32 && int64_t{p.rows} * p.columns <= 8 << 20;
  const int wanted = num_sms() * (is_small ? 31 : 23) / 32;
  if (p.deterministic) {
    if (d.blocks() < wanted && can_slice(p)) d.slices = 2;
    return d.tiling();
  }
  for (const int splits : {2, 3, 4, 6, 8}) {
    const Division more{p, d.rows, d.tokens, splits};
    if (d.blocks() >= wanted || splits * p.spans > kMaxCluster || splits > d.steps()) break;
    if (d.tokens > 32 && more.cluster() > 4) break;
    if (splits % 3 || !p.span) d.splits = splits;
  }
  return d.tiling();
}

std::optional<Tiling> tile_many_tokens(const Problem& p) {
  // That of cuBLASLt and the epilogue's own kernel.
  const float unsplit = p.deterministic ? 1.3f : 1;
  float best = 8 + unsplit * 2.f * p.rows * p.columns * std::max(1 / 3e6f, p.tokens / 700e6f);
  std::optional<Tiling> chosen;
  for (const int rows : {64, kMaxRows}) {
    for (int parts = 1; parts <= 4 && (!p.span || rows == p.span); ++parts) {
      for (const auto [splits, slices] : {std::pair{1, 1}, {1, 2}, {2, 1}, {3, 1}, {4, 1}}) {
        if ((splits > 1 && p.deterministic) || (slices > 1 && !can_slice(p))) continue;
        if (slices > 1 && !p.span && rows > 64) continue;
        const Division d{p, rows, tile_tokens(ceil_div(p.tokens, parts)), splits, slices};
        if (d.tokens < 32 || d.cluster() > 4 || splits > d.steps()) continue;
        // Nothing hides one block's epilogue from the next block on its SM.
        if (d.blocks_per_sm() > (splits * slices > 1 ? 1 : 3) || d.microseconds() >= best) continue;
        best = d.microseconds(), chosen = d.tiling();
      }
    }
  }
  return chosen;
}

}  // namespace

std::optional<Tiling> choose_tiling(const Problem& p) {
  if (p.columns % kDepth || p.rows % (8 * p.spans) || p.tokens > kMaxTokens) return {};
  if (is_on_side_stream()) return {};  // its blocks would leave no room for the main stream's
  return p.tokens <= (p.deterministic ? 32 : 64) ? tile_few_tokens(p) : tile_many_tokens(p);
}

}  // namespace tandem::decode_gemm
#endif
