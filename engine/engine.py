"""A scheduler and a runner, stepped together."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tandem.core.fingerprint import Fingerprint
from tandem.core.messages import IngressSender, StepMessage
from tandem.core.output_tokens import Tokens
from tandem.core.stats import EngineStats
from tandem.engine.grammar_manager import GrammarManager
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.runner.model_runner import ModelRunner
from tandem.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.engine.sequence import Sequence, SequenceStatus

GeneratedTokens = list[tuple[Sequence, Tokens]]


@dataclass
class Engine:
    scheduler: Scheduler
    runner: ModelRunner
    pool: KVPool
    fingerprint: Fingerprint
    overlap: bool  # launch the next step before reading the last one
    grammar_manager: GrammarManager
    ranks: int = 1  # the runner and the pool are the first one's
    _launched: deque[Callable[[], ModelRunnerOutput]] = field(default_factory=deque)

    def step(self) -> GeneratedTokens | None:
        """Launches a step, reads one, or both. None means that there was nothing to do."""
        scheduler = self.scheduler
        scheduler.held = self.grammar_manager.unready(scheduler.guided)
        plan = scheduler.plan()
        if plan and plan.guided:
            made = self._launch_guided(plan)
            return made if self.overlap else self._complete()
        if plan:
            self._launched.append(self.runner.launch(self.pool, plan))
            if self.overlap and len(self._launched) == 1:
                return []
        if self._launched:
            return self._complete()
        if scheduler.held:
            self.grammar_manager.wait_a_little()
            return []
        return None

    def _launch_guided(self, plan: SchedulerOutput) -> GeneratedTokens:
        """Masks follow from the last step's tokens, so that step is read halfway through this."""
        began, drafts = time.monotonic(), self.runner.launch_to_logits(self.pool, plan)
        made = self._complete() if self._launched else []
        drafted, planned = drafts(), {e: self.scheduler.planned(e) for e in plan.guided}
        live = {e: s for e, s in planned.items() if s.status is not SequenceStatus.DONE}
        wanted = {sequence: drafted[entry] for entry, sequence in live.items()}
        masks = self.grammar_manager.masks(wanted, began, self.pool.device.is_busy)
        by_entry = {entry: masks[sequence] for entry, sequence in live.items()}
        self._launched.append(self.runner.launch_rest(self.pool, plan, by_entry))
        return made

    def _complete(self) -> GeneratedTokens:
        return self.scheduler.complete(self._launched.popleft()())

    @property
    def progress(self) -> int:
        """Rises during a long step too, on a device whose kernels run as they are called."""
        encoder = self.runner.encoder
        return self.runner.model.layers_run + (encoder.tower.layers_run if encoder else 0)

    def report(
        self, transfer_bytes: dict[str, int], transfer_seconds: dict[str, float] | None = None
    ) -> EngineStats:
        scheduler, watermark = self.scheduler, self.scheduler.watermark
        if watermark.headroom is None:
            kept = (1 - watermark.ratio) * scheduler.pool.total
        else:  # the exact figure would take a pass over the requests at every step
            kept = watermark.headroom * scheduler.admitted / scheduler.limits.block_size
        return EngineStats(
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
            headroom=watermark.headroom,
            transfer_seconds=dict(transfer_seconds or {}),
            lent_blocks=len(scheduler.free_list.blocks),
            kept_blocks=kept,
        )


def send_tokens(post: IngressSender, made: GeneratedTokens) -> None:
    """One message to each ingress, however many requests it has in the step."""
    by_ingress: defaultdict[str, list[Tokens]] = defaultdict(list)
    for sequence, tokens in made:
        by_ingress[sequence.request.ingress].append(tokens)
    for ingress, batch in by_ingress.items():
        post.to_ingress(ingress, StepMessage(tuple(batch)))
