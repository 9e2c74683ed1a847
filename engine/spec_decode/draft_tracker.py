"""Counts accepted drafts, for the metrics and to choose the next step's draft length."""

from tandem.core.stats import DraftCounts
from tandem.engine.spec_decode.draft_length import DraftLength


class DraftTracker:
    def __init__(self, max_drafts: int, policy: DraftLength | None) -> None:
        self.counts = DraftCounts(accepted_by_position=(0,) * max_drafts)
        self._max_drafts = max_drafts
        self._policy = policy  # without one, every step tries `max_drafts`

    def choose_length(self, rows: int) -> int:
        """The drafts for each of so many decoding rows."""
        return self._policy.choose(rows) if self._policy else self._max_drafts

    def record_step(self, reports: list[list[int]], width: int) -> None:
        """`reports` are the decoding rows' in a `ModelRunnerOutput`."""
        accepted, _, _, drafts = zip(*reports, strict=True)
        rows_by_tokens = [accepted.count(count + 1) for count in range(width)]
        self.counts = self.counts.after_step(drafts, rows_by_tokens)
        if self._policy:
            self._policy.observe(rows_by_tokens)
