// Routing and both projections of the experts in one persistent kernel, for up to eight tokens on
// Hopper. The weights stream in without a pause between the projections.
//
// An item is one strip of an expert's matrix. Blocks claim them in order, the first projection's
// first. So an item of the second waits only for items that running blocks have. In each block:
//
//   one warp claims items, and copies their weights into a ring of stages;
//   one copies their inputs, for the second projection once the expert's count is complete;
//   several multiply a tile of each stage, as in quant_gemm_skinny.cu;
//   a few take turns to add up an item's sums and write them, which mostly waits for memory.
#include "../moe_fused.h"

#include "launch.cuh"

#if TANDEM_ARCH == 90
#include "moe_fused_route.cuh"
#include "quant_gemm_skinny.cuh"
#include "smem_carveout.cuh"

namespace tandem {
namespace fused_experts {
namespace {

constexpr int kMaxStages = 4, kSlots = 8, kWriters = 2;
// The least is more than half of an SM's, so that blocks spread out. The rest is for shared
// experts.
constexpr int kMinSharedBytes = 115 << 10, kMaxSharedBytes = 200 << 10;
constexpr int kMaxRoutingBytes = 40 << 10;

// That multiply. A stage then has 16 KB of codes.
HOST_DEVICE constexpr int warps_for(Element element) { return 64 / bits_of(element); }
HOST_DEVICE constexpr int threads_for(Element element) {
  return 32 * (warps_for(element) + 2 + kWriters);
}

struct Params {
  Gemm gemms[2];
  Divisor strips[2];
  MoeRoute route;
  SkinnyStage stage;
  int stages, ring;  // the ring starts at that byte of shared memory
  unsigned* counter;
};

struct Item {
  int expert, place;  // its place among the active ones; the expert is -1 after the last item
  int strip, is_down;
  int tokens, rows[kMaxTokens];  // known once its first stage is full
};

// The routing's scratch follows it, and later the warps' sums.
// Items are numbered within the block, and take the slots in turn. A slot is free once its writer
// and the warp that copies inputs are done with it.
struct alignas(128) Shared {
  Barrier full[kMaxStages], empty[kMaxStages];
  Barrier posted[kSlots], summed[kSlots], freed[kSlots];
  Item items[kSlots];
  Choices choices;

  __device__ Item& wait_item(unsigned number) {
    posted[number % kSlots].wait(number / kSlots);
    return items[number % kSlots];
  }
  __device__ Item& wait_slot(int number) {
    freed[number % kSlots].wait(number / kSlots - 1);
    return items[number % kSlots];
  }
  __device__ WarpSums sums(const Params& p) {
    return {reinterpret_cast<float4*>(this + 1), p.stage.warps, p.route.tokens};
  }
};

// A place in the ring.
struct Position {
  int stage = 0, phase = 0;

  __device__ void advance(const Params& p) {
    if (++stage == p.stages) stage = 0, phase ^= 1;
  }
  __device__ char* in(const Params& p, Shared& shared) const {
    return reinterpret_cast<char*>(&shared) + p.ring + stage * p.stage.bytes;
  }
};

// Only the first lane gets the ticket, so that the warp need not wait for it yet.
__device__ int claim(const Params& p) { return threadIdx.x % 32 ? 0 : atomicAdd(p.counter, 1); }

template <class W>
__device__ void fetch_weights(const Params& p, Shared& shared, int ticket) {
  const int lane = threadIdx.x % 32, active = shared.choices.list_active(p.route);
  const int firsts = active * p.gemms[0].layout.strips;
  const int items = firsts + active * p.gemms[1].layout.strips;
  Position at;
  int number = 0;
  for (; (ticket = __shfl_sync(kFullWarp, ticket, 0)) < items; ++number) {
    const bool is_down = ticket >= firsts;
    const Gemm& g = p.gemms[is_down];
    const int index = ticket - is_down * firsts, place = index / p.strips[is_down];
    const int expert = shared.choices.active[place], strip = index - place * g.layout.strips;
    Item& item = shared.wait_slot(number);
    if (lane == 0) {
      item.place = place, item.expert = expert, item.strip = strip, item.is_down = is_down;
    }
    shared.posted[number % kSlots].arrive();
    for (int tile = 0; tile < tiles_of(g); tile += p.stage.warps, at.advance(p)) {
      shared.empty[at.stage].wait(at.phase - 1);
      if (elect_one()) {
        p.stage.copy_weights<W, true>(g, expert, strip, tile, at.in(p, shared),
                                      shared.full[at.stage]);
      }
      __syncwarp();
    }
    ticket = claim(p);
  }
  start_next_kernel();  // any sooner, later kernels would fetch their weights ahead of these
  // Each block ends on one ticket too many.
  if (lane == 0 && ticket == items + gridDim.x - 1) *p.counter = 0;
  for (const int end = number + kWriters; number < end; ++number) {
    Item& item = shared.wait_slot(number);
    if (lane == 0) item.expert = -1;
    shared.posted[number % kSlots].arrive();
  }
}

// Waits for the first projection of the active expert at `place`. Returns the next place where it
// may not be complete. `counts` has the strips that are written.
__device__ int wait_for_inputs(const Params& p, const Choices& choices, int place) {
  const int own = min(place + int(threadIdx.x) % 32, choices.active_count - 1);
  const int* count = p.route.expert_rows.counts + choices.active[own];
  unsigned waiting = 1;
  while (waiting & 1) {
    int strips;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(strips) : "l"(count) : "memory");
    waiting = __ballot_sync(kFullWarp, strips < p.gemms[0].layout.strips);
  }
  __syncwarp();
  asm volatile("fence.proxy.async.global;" ::: "memory");
  return place + __clz(__brev(waiting));
}

// It also lists each item's rows, and fetches to L2 what its writer will load.
__device__ void fetch_inputs(const Params& p, Shared& shared) {
  const int lane = threadIdx.x % 32;
  Position at;
  for (int number = 0, complete = 0;; ++number) {
    Item& item = shared.wait_item(number);
    const int expert = item.expert, output = item.strip * kStripRows;
    if (expert < 0) return;
    const Gemm& g = p.gemms[item.is_down];
    const int tokens = shared.choices.list_rows(p.route, expert, item.rows);
    if (lane == 0) item.tokens = tokens;
    __syncwarp();
    const char* inputs = g.input_bytes(item.rows[min(lane, tokens - 1)]);
    if (lane < 4) prefetch_to_l2(&g.row_scales(expert, output + 8 * lane));
    if (g.bias && lane < 2) prefetch_to_l2(g.bias_of(expert) + plain_row(g.weights, output + lane));
    if (item.is_down && item.place >= complete) {
      complete = wait_for_inputs(p, shared.choices, item.place);
    }
    shared.freed[number % kSlots].arrive();
    for (int tile = 0; tile < tiles_of(g); tile += p.stage.warps, at.advance(p)) {
      shared.empty[at.stage].wait(at.phase - 1);
      p.stage.copy_inputs(g, inputs, tokens, tile, at.in(p, shared), shared.full[at.stage]);
    }
  }
}

template <class W>
__device__ void multiply(const Params& p, Shared& shared, int warp) {
  Position at;
  for (unsigned number = 0;; ++number) {
    const Item& item = shared.wait_item(number);
    if (item.expert < 0) return;
    const Gemm& g = p.gemms[item.is_down];
    const int tiles = tiles_of(g);
    Sums<8> sums = {};
    for (int tile = warp; tile - warp < tiles; tile += p.stage.warps, at.advance(p)) {
      shared.full[at.stage].wait(at.phase);
      if (tile < tiles) p.stage.multiply<W>(sums, g, at.in(p, shared), warp, tile);
      shared.empty[at.stage].arrive();
    }
    if (number) shared.freed[(number - 1) % kSlots].wait((number - 1) / kSlots);
    shared.sums(p).store(sums, warp, item.tokens);
    shared.summed[number % kSlots].arrive();
  }
}

__device__ void write_items(const Params& p, Shared& shared, int first) {
  const int lane = threadIdx.x % 32;
  if (blockIdx.x == 0 && first == kWriters - 1) shared.choices.publish(p.route);
  for (unsigned number = first;; number += kWriters) {
    const Item& item = shared.wait_item(number);
    const int expert = item.expert, is_down = item.is_down;
    if (expert < 0) return;
    const Gemm& g = p.gemms[is_down];
    const int output = item.strip * kStripRows + lane % 8 * 4;
    const float4 scales = g.row_scales(expert, output);
    const OutputWriter writer(g, expert, output);
    shared.summed[number % kSlots].wait(number / kSlots);
    shared.sums(p).write(writer, scales, item.rows[lane % kMaxTokens], item.tokens);
    shared.freed[number % kSlots].arrive();
    __syncwarp();
    if (is_down || lane) continue;
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(g.expert_rows.counts + expert)
                 : "memory");
  }
}

// Half of an SM's registers are left for shared experts.
template <class W>
__global__ void __launch_bounds__(threads_for(W::kElement), 2)
    fused_experts_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (const int i = threadIdx.x; i < kSlots) {
    if (i < kMaxStages) shared.full[i].init(2), shared.empty[i].init(32 * p.stage.warps);
    shared.posted[i].init(32), shared.summed[i].init(32 * p.stage.warps), shared.freed[i].init(64);
    fence_async_proxy();
  }
  const MoeRoute own = shared.choices.prepare(p.route, reinterpret_cast<float*>(&shared + 1));
  if (threadIdx.x == 0) prefetch_to_l2(p.counter), prefetch_to_l2(p.route.token_rows);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0), role = warp - p.stage.warps;
  wait_without_starting_next();
  const int ticket = role == 0 ? claim(p) : 0;
  shared.choices.choose(p.route, own);
  __syncthreads();
  if (role < 0) return multiply<W>(p, shared, warp);
  if (role == 0) return fetch_weights<W>(p, shared, ticket);
  role == 1 ? fetch_inputs(p, shared) : write_items(p, shared, role - 2);
}

// Bytes in flight beyond what keeps the memory busy only delay the shared experts, and leave the
// blocks with uneven work at the end.
void run(const MoeRoute& route, const Gemm& gate_up, const Gemm& down, Workspace workspace) {
  const QuantFormat format = gate_up.weights.format;
  const SkinnyStage stage(format, route.tokens, warps_for(format.element));
  const int sums = stage.warps * route.tokens * kStripRows * sizeof(float);
  const int ring =
      sizeof(Shared) + ceil_div(std::max(sums, routing_scratch_bytes(route)), 128) * 128;
  const int stages = route.tokens <= 2 ? kMaxStages - 1 : kMaxStages;
  const int bytes = std::max(kMinSharedBytes, ring + stages * stage.bytes);
  const Divisor first(gate_up.layout.strips), second(down.layout.strips);
  const Params p{{gate_up, down}, {first, second}, route, stage, stages, ring, workspace.counter};
  dispatch_element(format.element, [&](auto element) {
    constexpr auto kKernel = fused_experts_kernel<StageWeights<element(), false>>;
    allow_large_smem<kKernel, kMaxSharedBytes>(), leave_smem_for_others<kKernel>();
    launch_with_smem(kKernel, num_sms(), threads_for(element()), bytes, p);
  });
}

bool can_run(const MoeRoute& route, const QuantGemmParams& gate_up, const QuantGemmParams& down) {
  const QuantFormat first = gate_up.weights.format, second = down.weights.format;
  return route.tokens <= kMaxTokens && route.tokens * route.top_k <= kMaxRows &&
         routing_scratch_bytes(route) <= kMaxRoutingBytes && !gate_up.input_order &&
         !down.input_order && first.element == second.element &&
         first.group_size == second.group_size;
}

}  // namespace
}  // namespace fused_experts

bool try_fused_experts(const MoeRoute& route, const QuantGemmParams& gate_up,
                       const QuantGemmParams& down, Workspace workspace) {
  if (workspace.deterministic || !fused_experts::can_run(route, gate_up, down)) return false;
  fused_experts::run(route, prepare_inputs(gate_up, nullptr, false),
                     prepare_inputs(down, nullptr, false), workspace);
  return true;
}

}  // namespace tandem
#else
bool tandem::try_fused_experts(const MoeRoute&, const QuantGemmParams&, const QuantGemmParams&,
                               Workspace) {
  return false;
}
#endif
