// Ranks on one host exchange through shared memory: each writes its part, and waits for the others.
//
// Exchanges take turns in two trays. A rank that writes to one again has seen all the others arrive
// at the exchange in between, so they have finished reading it, and one wait an exchange is enough.
#include "../collectives.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <stdexcept>

#include "thread_pool.h"

namespace tandem {
namespace {

constexpr size_t kPartBytes = 2 << 20, kHeaderBytes = 64;
constexpr timespec kNap{0, 100'000'000};  // bounds the wait of one that `abandon` did not wake

// All zeros at first. The counts may wrap around.
struct Header {
  std::atomic<uint32_t> arrivals, exchanges, sleepers, is_abandoned;
};

void wake_all(Header& h) { syscall(SYS_futex, &h.exchanges, FUTEX_WAKE, INT_MAX, 0, 0, 0); }

void wait_for_all(Header& h, uint32_t ranks, uint32_t done) {
  if (++h.arrivals == ranks * (done + 1)) {
    ++h.exchanges;
    if (h.sleepers) wake_all(h);
  }
  const auto is_over = [&] { return h.exchanges != done || h.is_abandoned; };
  if (!spin_until(is_over)) {
    ++h.sleepers;
    while (!is_over()) syscall(SYS_futex, &h.exchanges, FUTEX_WAIT, done, &kNap, 0, 0);
    --h.sleepers;
  }
  if (h.is_abandoned) throw std::runtime_error("a rank is gone");
}

}  // namespace

int64_t shared_bytes(int ranks) { return kHeaderBytes + 2 * ranks * kPartBytes; }

size_t exchange_bytes(const Group&, Workspace) { return kPartBytes; }

const void* exchange(const Group& group, const void* own, size_t bytes, Workspace) {
  Header& header = *static_cast<Header*>(group.link);
  const uint32_t done = header.exchanges;  // it cannot rise before this rank arrives
  char* tray = static_cast<char*>(group.link) + kHeaderBytes + done % 2 * group.size * kPartBytes;
  std::memcpy(tray + group.rank * bytes, own, bytes);
  wait_for_all(header, group.size, done);
  return tray;
}

void abandon(const Group& group) {
  Header& header = *static_cast<Header*>(group.link);
  header.is_abandoned = 1;
  wake_all(header);
}

void add_parts(const float* parts, int ranks, int64_t count, float* out) {
  std::memcpy(out, parts, count * sizeof(float));
  for (int rank = 1; rank < ranks; ++rank) {
    for (int64_t i = 0; i < count; ++i) out[i] += parts[rank * count + i];
  }
}

void join_parts(const float* parts, int ranks, int rows, Columns columns, float* out) {
  for (int rank = ranks - 1; rank >= 0; --rank) {  // where parts overlap, the earlier rank's stands
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(out + row * columns.width + columns.first_of(rank),
                  parts + (rank * rows + row) * columns.part, columns.part * sizeof(float));
    }
  }
}

}  // namespace tandem
