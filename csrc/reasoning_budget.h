// The think op, written once for both back ends. `sample` applies it to each slot's token, so it
// needs no launch of its own, and the logprob is that of the token which stands.
#pragma once

#include "batch.h"

namespace tandem {

// The token for `position`, given the one drawn. It reads all it needs from the history, in which
// drafts count, so a request that resumes elsewhere has no state to bring.
template <class Team>
HOST_DEVICE int think(const Team& team, const Settings& settings, const int* history, int position,
                      int drawn) {
  const Reasoning& reasoning = settings.reasoning;
  if (reasoning.closing < 0) return drawn;
  int begin = settings.prompt_length;
  if (!reasoning.has_begun) {
    if (position == begin || history[begin] != reasoning.opening) return drawn;
    ++begin;
  }
  int closings = 0;
  for (int i = begin + team.rank; i < position; i += team.size) {
    closings += history[i] == reasoning.closing;
  }
  if (team.sum(closings) > 0) return drawn;
  const bool must_close = position - begin >= reasoning.max_tokens || settings.ends_at(drawn);
  return must_close ? reasoning.closing : drawn;
}

}  // namespace tandem
