"""The running prompts: the order in which steps take their tokens, and the backlog."""

from collections.abc import Container, Iterable, Iterator
from typing import Generic, Protocol, TypeVar

_OLDEST_EVERY = 4  # steps
_MUCH_LONGER = 2  # times


class RunningPrompt(Protocol):
    unscheduled: int  # tokens that no step has been given yet

    @property
    def priority(self) -> int: ...


Item = TypeVar("Item", bound=RunningPrompt)


class PromptQueue(Generic[Item]):
    """The lowest priority goes first, and then the fewest tokens left. Every few steps the oldest
    goes first instead, so that no prompt starves."""

    def __init__(self) -> None:
        self.tokens = 0  # unscheduled, of all
        self._prompts: dict[Item, None] = {}  # the oldest first
        self._steps = 0

    def __len__(self) -> int:
        return len(self._prompts)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._prompts)

    def add(self, prompt: Item, tokens: int) -> None:
        prompt.unscheduled = tokens
        self.tokens += tokens
        self._prompts[prompt] = None

    def advance(self, prompt: Item, tokens: int) -> None:
        """A prompt leaves with its last token."""
        prompt.unscheduled -= tokens
        self.tokens -= tokens
        if not prompt.unscheduled:
            self._prompts.pop(prompt, None)

    def next_step(self, runnable: Iterable[Item]) -> list[Item]:
        """The order for one step, of those that can run. Give them oldest first."""
        prompts = list(runnable)
        self._steps += 1
        kept = self._steps % _OLDEST_EVERY == 0
        prompts[kept:] = sorted(prompts[kept:], key=lambda p: (p.priority, p.unscheduled))
        return prompts

    def tokens_ahead(
        self,
        priority: int,
        tokens: int,
        stalled: Container[Item] = (),
        coming: Iterable[tuple[int, int]] = (),  # priorities and tokens of some that start soon
    ) -> int:
        """The backlog that a new prompt must wait for, leaving out those that cannot run now.

        It may pass only prompts that are much longer. One of a like length may well have the same
        prefix, which the new one finds in the cache if it waits.
        """
        running = [(p.priority, p.unscheduled) for p in self._prompts if p not in stalled]
        limit = (priority, _MUCH_LONGER * tokens)
        return sum(each[1] for each in (*running, *coming) if each <= limit)
