"""The rules for when a running request must give up its blocks, and which one."""

from collections.abc import Collection, Iterable

from tandem.engine.kv_cache.kv_cache_manager import KVCacheManager
from tandem.engine.scheduler.output import SchedulerOutput
from tandem.engine.sequence import Sequence


def is_out_of_blocks(
    kv_cache: KVCacheManager, leaving: Collection[Sequence], in_flight: Iterable[SchedulerOutput]
) -> bool:
    """Whether a paused row would wait in vain: no block is available, about to be freed by a
    save or a sequence that has stopped, or on its way to the device."""
    has_blocks = kv_cache.pool.available or kv_cache.saving or leaving
    return not has_blocks and not any(step.refill for step in in_flight)


def choose_victim(running: Collection[Sequence], solo: Sequence | None) -> Sequence | None:
    """Of the sequences with the highest priority value, the one with the least work done. So the
    oldest of the most urgent requests always finishes.

    A lone sequence is never preempted. The other blocks are then reserved for hand-offs, which end.
    """
    if len(running) == 1:
        return None
    return min(
        running, key=lambda sequence: (sequence is solo, -sequence.priority, sequence.computed)
    )
