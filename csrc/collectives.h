// What the ranks of a tensor-parallel group do together. All make the same calls in the same order.
#pragma once

#include "kernels.h"

namespace tandem {

// Mirrors ops.collectives.Group.
struct Group {
  int64_t rank, size;
  void* link;                               // shared memory, or an NCCL communicator
  void *all_gather, *all_reduce, *explain;  // NCCL's functions, since we do not link to it
};

// The columns that a rank has of a matrix that is `width` wide. All ranks have `part` of them, so
// the last overlap where that is too many. Mirrors models.output.
struct Columns {
  int part, width;

  HOST_DEVICE int first_of(int rank) const { return least(rank * part, width - part); }
};

// The most that one `exchange` takes from each rank.
size_t exchange_bytes(const Group& group, Workspace workspace);

// Returns every rank's bytes, end to end. They last until the next op.
const void* exchange(const Group& group, const void* own, size_t bytes, Workspace workspace);

// out = the sum of [ranks, count] parts, from the first rank to the last.
void add_parts(const Act* parts, int ranks, int64_t count, Act* out);

// out = [ranks, rows, columns.part] parts, side by side.
void join_parts(const float* parts, int ranks, int rows, Columns columns, float* out);

#ifdef TANDEM_CUDA
// In an order that varies with `count`.
void all_reduce(const Group& group, Act* x, int64_t count);
#else
int64_t shared_bytes(int ranks);

// From now on every exchange throws, also those that are waiting.
void abandon(const Group& group);
#endif

}  // namespace tandem
