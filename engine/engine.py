"""A scheduler and a runner, stepped together."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tandem.core.fingerprint import Fingerprint
from tandem.core.messages import ActorReport, Post, StepMessage, Tokens
from tandem.core.plan import StepOutput
from tandem.engine.kv_pool import KVPool
from tandem.engine.runner import Runner
from tandem.engine.scheduler import Scheduler
from tandem.engine.sequence import Sequence

Made = list[tuple[Sequence, Tokens]]


@dataclass
class Engine:
    scheduler: Scheduler
    runner: Runner
    pool: KVPool
    fingerprint: Fingerprint
    overlap: bool  # launch the next step before reading the last one
    _launched: deque[Callable[[], StepOutput]] = field(default_factory=deque)

    def step(self) -> Made | None:
        """Launches a step, reads one, or both. None means that there was nothing to do."""
        plan = self.scheduler.plan()
        if plan:
            self._launched.append(self.runner.launch(self.pool, plan))
            if self.overlap and len(self._launched) == 1:
                return []
        if not self._launched:
            return None
        return self.scheduler.complete(self._launched.popleft()())

    @property
    def progress(self) -> int:
        """Rises during a long step too, on a device whose kernels run as they are called."""
        return self.runner.model.layers_run

    def report(self, transfer_bytes: dict[str, int]) -> ActorReport:
        scheduler = self.scheduler
        return ActorReport(
            running=scheduler.admitted,
            waiting=len(scheduler.waiting),
            blocks=scheduler.block_counts(),
            counters=replace(scheduler.counters),
            transfer_bytes=dict(transfer_bytes),
            drafts=scheduler.drafts,
            queued_tokens=scheduler.queued_tokens,
            longest_output=max(
                (len(s.tokens) - s.request.prompt_length for s in scheduler.running), default=0
            ),
            headroom=scheduler.watermark.headroom,
        )


def send_tokens(post: Post, made: Made) -> None:
    """One message to each ingress, however many requests it has in the step."""
    by_ingress: defaultdict[str, list[Tokens]] = defaultdict(list)
    for sequence, tokens in made:
        by_ingress[sequence.request.ingress].append(tokens)
    for ingress, batch in by_ingress.items():
        post.to_ingress(ingress, StepMessage(tuple(batch)))
