// Launches the kernel of quant_gemm_hopper.cuh: chooses its tiling, and whether to split K.
#if TANDEM_ARCH == 90
#include "quant_gemm_hopper.cuh"
#include "tensor_map.cuh"

namespace tandem {
namespace hopper {
namespace {

// Enough to keep the memory busy. More would only lengthen its queues, in which every other load of
// this kernel and of the next has to wait.
constexpr int kBytesInFlight = 8'000'000;
constexpr int kScaleBlockShift = 2;
static_assert(kStripRows << kScaleBlockShift == kScaleBlockRows);

// A cluster needs room within one group of SMs, so a part of the GPU's room cannot be used.
template <class T>
bool sums_in_cluster(int blocks, int splits) {
  return T::kCanSumInCluster && splits > 1 &&
         blocks <= (is_on_side_stream() ? 1 : 1.55f) * num_sms();
}

template <class T>
void run(const Gemm& g) {
  using W = typename T::Weights;
  const auto map_strips = [&](int64_t start, int words, int box_words, int rows, int box_rows,
                              int shift = 0) {
    return make_map(
        g.weights.data + start,
        {{words, 4, box_words},
         {rows, 4 * words, box_rows},
         {ceil_div(g.layout.strips, 1 << shift), 4 * words * rows << shift, T::kStrips >> shift},
         {g.weights.count, g.weights.stride, 1}},
        CU_TENSOR_MAP_SWIZZLE_NONE);
  };
  Schedule s{};
  s.codes =
      map_strips(0, 256, 256, g.layout.tiles * W::kBits / 4, W::kBits / 4);  // in rows of 1 KB
  if (const int words = g.layout.groups * group_bytes(W::kElement) / 4) {
    s.groups_shift = W::kFp8Inputs && g.weights.has_scale_blocks ? kScaleBlockShift : 0;
    s.groups =
        map_strips(g.layout.scales, words, sizeof(typename W::Groups) / 4, 1, 1, s.groups_shift);
  }
  s.has_map = g.rows_per_input == 1 && !g.expert_rows.counts;
  if (s.has_map) {
    const int64_t token_bytes = int64_t{g.row_stride} * g.per_token;
    s.x_bytes = 128 * std::min(g.tokens, T::kTokens);  // the copy engine is slow to fill in zeros
    s.x = make_map(g.x,
                   {{g.row_bytes / 4, 4, 32},
                    {g.tokens, token_bytes, s.x_bytes / 128},
                    {g.per_token, g.row_stride, 1},
                    {1, token_bytes * g.tokens, 1}},
                   CU_TENSOR_MAP_SWIZZLE_128B);
  }
  s.across = ceil_div(g.layout.strips, T::kStrips) * g.splits;
  s.tiles = count_tiles(g, T::kTokens), s.splits = Divisor(g.splits);
  const int items = s.tiles * s.across;
  s.sums_in_cluster = sums_in_cluster<T>(items, g.splits);
  // With mma there are blocks for one tile of each expert, which the GPU deals out. More would
  // mostly find no work, and keep the next kernel from starting.
  const int blocks = T::kUsesMma ? g.weights.count * s.across : T::kBlocksPerSm * num_sms();
  const Grid grid(std::min(items, blocks), s.sums_in_cluster ? g.splits : 1);
  s.reads_weights_once = tokens_per_matrix(g) <= T::kTokens;
  const int round_bytes = grid.blocks.x * T::kStrips * W::kBytes;
  const bool is_limited = s.reads_weights_once && T::kMovesRegisters;
  s.in_flight =
      is_limited ? std::clamp(ceil_div(kBytesInFlight, round_bytes), 2, T::kStages) : T::kStages;
  launch_with_large_smem<quant_gemm_kernel<T>, sizeof(typename T::Ring)>(grid, T::kThreads, g, s);
  if (!s.sums_in_cluster) reduce_splits(g);
}

// A fit to the times of the llama-8b shape's matrices on an H100 and an H200, from 16 to 1,024
// tokens. The latency of scaled sums is from DeepSeek-V3's matrices at 128 tokens.
template <class T>
float estimate_microseconds(const Gemm& g, int splits) {
  const int matrices = std::min(g.weights.count, g.tokens * g.per_token);
  const int tiles = matrices * ceil_div(tokens_per_matrix(g), T::kTokens);
  const int blocks = tiles * ceil_div(g.layout.strips, T::kStrips) * splits;
  const bool in_cluster = sums_in_cluster<T>(blocks, splits);
  const float each_sm = in_cluster ? 1.f * blocks / num_sms() : ceil_div(blocks, num_sms());
  const int rounds = ceil_div(blocks, T::kBlocksPerSm * num_sms());
  // A stage takes at least its latency, and the consumers of an SM take turns.
  constexpr bool kScalesAlone = T::kScalesSums && T::kStrips == 4;  // and so waits for each wgmma
  const float latency = kScalesAlone             ? 0.2f + 0.0042f * T::kTokens
                        : T::Weights::kIsOperand ? 0.15f + 0.0017f * T::kTokens
                                                 : 0.25f + 0.0011f * T::kTokens;
  const float turns = each_sm * T::kStrips / 4 * (0.15f + 0.0015f * T::kTokens);
  const float working = fmaxf(rounds * latency, turns) * T::Weights::count(g.layout) / splits +
                        rounds * 0.016f * T::kTokens;
  const float reading = matrices * g.weights.stride / 3e6f;
  const float partials = 4e-6f * splits * g.tokens * g.per_token * g.weights.rows;  // in MB
  return hypotf(working, reading) + (in_cluster   ? 0.3f * splits
                                     : splits > 1 ? 1.5f + 0.4f * partials
                                                  : 0);
}

template <class... Tilings>
void run_fastest(Gemm g, Workspace workspace) {
  void (*best)(const Gemm&) = nullptr;
  float to_beat = INFINITY;
  // On the side stream, more blocks would only take the room of other work.
  const int most = std::min(is_on_side_stream() ? 2 : kMaxSplits, max_splits(g, workspace));
  const auto consider = [&](auto run, float (*estimate)(const Gemm&, int)) {
    for (int splits = 1; splits <= most; ++splits) {
      if (const float time = estimate(g, splits); time < to_beat) {
        best = run, g.splits = splits, to_beat = time;
      }
    }
  };
  (consider(run<Tilings>, estimate_microseconds<Tilings>), ...);
  g.partials = static_cast<float*>(workspace.data);
  best(g);
}

// For shared experts. They then overlap the routed ones too, but do not hold up the router.
template <class T>
void run_on_few_sms(Gemm g, Workspace workspace) {
  const int blocks = count_tiles(g, T::kTokens) * ceil_div(g.layout.strips, T::kStrips);
  g.splits = std::clamp(num_sms() / 4 / blocks, 1, std::min(kMaxSplits, max_splits(g, workspace)));
  g.partials = static_cast<float*>(workspace.data);
  run<T>(g);
}

// Each tiling takes seconds to compile, so the rarer formats have fewer.
template <Element E>
void choose_tiling(const Gemm& g, Workspace workspace) {
  using W = StageWeights<E, E == Element::kFp8>;
  using Small = Tiling<W, W::kFp8Inputs, 32, 1, 2>;
  using Medium = Tiling<W, W::kFp8Inputs, 64, 1, 2>;
  using Large = Tiling<W, W::kFp8Inputs, 128, 2>;
  // With more bits, reading the experts hides the time of wgmma.
  if constexpr (W::kBits == 4) {
    if (g.expert_rows.counts && tokens_per_matrix(g) <= 16)
      return run<Tiling<W, false, 16, 2, 2>>(g);
  }
  if constexpr (E == Element::kFp8) {
    if (g.layout.groups && is_in_background) return run_on_few_sms<Large>(g, workspace);
    // Under expert parallelism a decode step's experts have about 64 or 128 rows.
    if (g.layout.groups && g.has_foreign_rows()) {
      return run_fastest<Small, Medium, Tiling<W, true, 96, 2>, Large, Tiling<W, true, 160, 2>>(
          g, workspace);
    }
    if (g.layout.groups) return run_fastest<Small, Medium, Large>(g, workspace);
    if (g.has_foreign_rows() && tokens_per_matrix(g) > 128) {
      return run_fastest<Tiling<W, false, 128, 2>, Tiling<W, false, 160, 2>>(g, workspace);
    }
    run_fastest<Tiling<W, false, 32, 1>, Tiling<W, false, 64, 1>, Tiling<W, false, 128, 1>,
                Tiling<W, false, 96, 2>, Tiling<W, false, 128, 2>>(g, workspace);
  } else if constexpr (E == Element::kInt4) {
    run_fastest<Small, Medium, Tiling<W, false, 96, 2>, Large, Tiling<W, false, 160, 2>>(g,
                                                                                         workspace);
  } else {
    run_fastest<Small, Medium, Large>(g, workspace);
  }
}

}  // namespace
}  // namespace hopper

void quant_gemm_hopper(const Gemm& g, Workspace workspace) {
  dispatch_element(g.weights.format.element,
                   [&](auto element) { hopper::choose_tiling<element()>(g, workspace); });
}

}  // namespace tandem
#endif
