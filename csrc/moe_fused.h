// Routing and both projections of the experts in one op, for a few tokens on a GPU.
#pragma once

#include "moe.h"

namespace tandem {

// Does `moe_route` and the two `quant_gemm` in one kernel. It lists no rows, and leaves a count
// that is not zero for each expert at work. Where there is no such kernel for these arguments, it
// does nothing and returns false.
bool try_fused_experts(const MoeRoute& route, const QuantGemmParams& gate_up,
                       const QuantGemmParams& down, Workspace workspace);

}  // namespace tandem
