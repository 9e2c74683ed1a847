"""The engine's step: schedule a batch, run it, and update the scheduler from its output."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from tandem.core.fingerprint import Fingerprint
from tandem.core.messages import IngressSender, StepMessage
from tandem.core.output_tokens import Tokens
from tandem.core.stats import AdapterStats, EngineStats, HostTierStats
from tandem.engine.adapter_manager import AdapterManager
from tandem.engine.distributed.group_steps import GroupStep, PeerLoad, Peers, with_shared_shape
from tandem.engine.expert_counter import ExpertCounter
from tandem.engine.grammar_manager import GrammarManager
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.runner.model_runner import ModelRunner
from tandem.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.engine.sequence import Sequence, SequenceStatus
from tandem.engine.step_timer import StepTimer
from tandem.engine.weight_updater import WeightUpdater
from tandem.models.expert_placement import ExpertTokens

GeneratedTokens = list[tuple[Sequence, Tokens]]


class _LaunchedStep(NamedTuple):
    wait: Callable[[], ModelRunnerOutput]
    is_idle: bool = False  # it has no rows, and runs only for the other attention groups


@dataclass
class Engine:
    scheduler: Scheduler
    runner: ModelRunner
    pool: KVPool
    fingerprint: Fingerprint
    overlap: bool  # launch the next step before reading the last one
    grammar_manager: GrammarManager
    adapters: AdapterManager
    weights: WeightUpdater
    ranks: int = 1  # of its attention group; the runner and the pool are those of the first
    warning: str | None = None  # for the user, at start
    expert_counter: ExpertCounter | None = None
    peers: Peers | None = None  # the actor's other attention groups
    slowest_peer: PeerLoad = field(default_factory=PeerLoad)  # in the steps that may still run
    timer: StepTimer = field(init=False)
    _launched: deque[_LaunchedStep] = field(default_factory=deque)
    _launch_rest: Callable[[], None] | None = None  # of a step that is launched up to its logits
    _last_load: PeerLoad = field(default_factory=PeerLoad)

    def __post_init__(self) -> None:
        self.timer = StepTimer(self.scheduler)

    def step(self) -> GeneratedTokens | None:
        """Launches a step, reads one, or both. None means that there was nothing to do."""
        scheduler, launched = self.scheduler, self._launched
        self._finish_launch()
        scheduler.awaiting_masks = self.grammar_manager.find_unready(scheduler.guided)
        step = own = scheduler.schedule()
        if self.peers and (own or self.peers.is_step_wanted):
            step = self._share_step(self.peers, own)
        elif step:
            self.timer.begin(step, time.monotonic())
        if step and (step.shared.has_grammars if step.shared else step.guided):
            generated = self._launch_to_logits(step, is_idle=not own)
            # Otherwise the caller deals with the tokens while the masks are computed.
            if self.peers or not self.overlap:
                self._finish_launch()
            return generated if self.overlap else self._read_oldest_step()
        if step:
            launched.append(_LaunchedStep(self.runner.launch(self.pool, step), is_idle=not own))
            if self.overlap and len(launched) == 1:
                return []
        # While it waited for an idle step, the other groups could not launch their next.
        if launched and (step or not launched[0].is_idle):
            return self._read_oldest_step()
        if scheduler.awaiting_masks:
            self.grammar_manager.wait_briefly()
            return []
        if (host := scheduler.kv_cache.host) and host.is_copying:
            host.wait_briefly()
            return []
        return None

    def _share_step(self, peers: Peers, own: SchedulerOutput | None) -> SchedulerOutput:
        """Waits until every attention group has scheduled this step."""
        scheduler, budget = self.scheduler, self.scheduler.step_budget
        steps = peers.share_step(GroupStep.of(own, scheduler.last_work) if own else GroupStep())
        step = with_shared_shape(own, steps)
        if own:
            scheduler.revise(step)
        scheduler.peers_decode = any(each.decodes for each in steps)
        load = PeerLoad.of(steps, budget.costs.seconds if budget else lambda _: 0)
        running = (self._last_load, load) if self._launched else (load,)
        self.slowest_peer = max(running, key=attrgetter("picture_tokens", "seconds", "tokens"))
        self._last_load = load
        self.timer.begin_shared(load, not own, time.monotonic())
        return step

    def _launch_to_logits(self, step: SchedulerOutput, is_idle: bool) -> GeneratedTokens:
        """Grammar masks depend on the previous step's tokens, so that step is read during this
        one's forward pass. Returns its tokens. `_finish_launch` does the rest."""
        began = time.monotonic()
        wait_for_drafts = self.runner.launch_to_logits(self.pool, step)
        generated = self._read_oldest_step() if self._launched else []
        drafts = wait_for_drafts()
        sequences = [] if is_idle else self.scheduler.last_scheduled
        live = [e for e in step.guided if sequences[e].status is not SequenceStatus.DONE]
        rows = [(sequences[e], e * step.width, drafts[e]) for e in live]
        table = self.runner.masks.lend_table()
        collect_masks = self.grammar_manager.request_masks(rows, table, began)

        def launch_rest() -> None:
            masks = dict(zip(live, collect_masks(self.pool.device.is_busy), strict=True))
            wait = self.runner.launch_rest(self.pool, step, masks)
            self._launched.append(_LaunchedStep(wait, is_idle))

        self._launch_rest = launch_rest
        return generated

    def _finish_launch(self) -> None:
        launch_rest, self._launch_rest = self._launch_rest, None
        if launch_rest:
            launch_rest()

    def _read_oldest_step(self) -> GeneratedTokens:
        wait, is_idle = self._launched.popleft()
        output = wait()
        self.timer.end(time.monotonic())
        return [] if is_idle else self.scheduler.update_from_output(output)

    def expert_tokens(self) -> ExpertTokens:
        """Those that this attention group has routed since it began to serve. For any thread."""
        return self.expert_counter.read() if self.expert_counter else {}

    @property
    def longest_request(self) -> int:
        """That the pool holds, in tokens."""
        return self.scheduler.kv_cache.groups.longest_request(self.pool.num_blocks)

    @property
    def progress(self) -> int:
        """Layers run so far. On a synchronous device it rises during a long step too."""
        encoder = self.runner.encoder
        return self.runner.model.layers_run + (encoder.tower.layers_run if encoder else 0)

    def report(
        self, transfer_bytes: dict[str, int], transfer_seconds: dict[str, float] | None = None
    ) -> EngineStats:
        scheduler, watermark = self.scheduler, self.scheduler.watermark
        size, slots = scheduler.limits.block_size, scheduler.waiting.slots
        kept = watermark.most_kept(scheduler.pool.total * size, scheduler.admitted) / size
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
            lent_blocks=len(scheduler.kv_cache.free_list.blocks),
            kept_blocks=kept,
            steps=replace(scheduler.step_totals),
            step_budget=scheduler.step_budget,
            decoding=scheduler.decoding,
            host_tier=host.stats() if (host := scheduler.kv_cache.host) else HostTierStats(),
            adapters=AdapterStats(slots.resident, slots.running, slots.awaited),
        )


def send_tokens(sender: IngressSender, generated: GeneratedTokens) -> None:
    """One message to each ingress, however many requests it has in the step."""
    by_ingress: defaultdict[str, list[Tokens]] = defaultdict(list)
    for sequence, tokens in generated:
        by_ingress[sequence.request.ingress].append(tokens)
    for ingress, batch in by_ingress.items():
        sender.to_ingress(ingress, StepMessage(tuple(batch)))
