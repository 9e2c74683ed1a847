// Collectives among the ranks of a tensor-parallel group. All ranks make the same calls in the same
// order.
#pragma once

#include "kernels.h"

namespace tandem {

// Mirrors ops.collectives.ProcessGroup.
struct ProcessGroup {
  int64_t rank, size;
  void* comm;                                    // shared memory, or an NCCL communicator
  void *all_gather, *all_reduce, *error_string;  // NCCL's functions, since we do not link to it
};

// The columns that a rank holds of a matrix that is `width` wide. Every rank holds `part` of them,
// so the last ranks overlap if the width does not divide evenly. The LM head is sharded this way.
struct Columns {
  int part, width;

  HOST_DEVICE int first_of(int rank) const { return min_int(rank * part, width - part); }
};

// The most bytes that one `exchange` takes from each rank.
size_t exchange_bytes(const ProcessGroup& group, Workspace workspace);

// An all-gather of raw bytes, in rank order. The result is valid until the next op.
const void* exchange(const ProcessGroup& group, const void* own, size_t bytes, Workspace workspace);

// out = the sum of [ranks, count] parts, from the first rank to the last.
void add_parts(const Act* parts, int ranks, int64_t count, Act* out);

// out = [ranks, rows, columns.part] parts, side by side.
void concat_parts(const float* parts, int ranks, int rows, Columns columns, float* out);

#ifdef TANDEM_CUDA
// Sums in an order that varies with `count`, so it is not for --deterministic.
void nccl_all_reduce(const ProcessGroup& group, Act* x, int64_t count);
#else
int64_t shared_bytes(int ranks);

// From now on every exchange throws, also those that are waiting.
void abort_group(const ProcessGroup& group);
#endif

}  // namespace tandem
