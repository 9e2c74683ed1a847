// Closes a request's reasoning at its budget or at an end token, for both back ends. `sample`
// applies this to each slot's token, so it needs no launch of its own, and the logprob is that of
// the final token.
#pragma once

#include "batch.h"

namespace tandem {

// The token for `position`, given the one drawn. It reads all it needs from the history, drafts
// included, so a request that resumes on another actor has no state to bring.
template <class ThreadGroup>
HOST_DEVICE int apply_reasoning_budget(const ThreadGroup& threads, const Settings& settings,
                                       const int* history, int position, int drawn) {
  const Reasoning& reasoning = settings.reasoning;
  if (reasoning.closing < 0) return drawn;
  int begin = settings.prompt_length;
  if (!reasoning.has_begun) {
    if (position == begin || history[begin] != reasoning.opening) return drawn;
    ++begin;
  }
  int closings = 0;
  for (int i = begin + threads.rank; i < position; i += threads.size) {
    closings += history[i] == reasoning.closing;
  }
  if (threads.sum(closings) > 0) return drawn;
  const bool must_close = position - begin >= reasoning.max_tokens || settings.ends_at(drawn);
  return must_close ? reasoning.closing : drawn;
}

}  // namespace tandem
